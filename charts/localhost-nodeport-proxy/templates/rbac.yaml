apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "proxy.metadata" (list .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: localhost-nodeport-proxy
  labels: {{ include "proxy.labels" (list .) }}
rules:
- apiGroups: [""]
  resources: [services, nodes]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: localhost-nodeport-proxy
  labels: {{ include "proxy.labels" (list .) }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: localhost-nodeport-proxy
subjects:
- kind: ServiceAccount
  name: localhost-nodeport-proxy
  namespace: {{ include "proxy.namespace" . | toJson }}

{{- if .Values.handover.enabled }}
# The first pod fills this. It has no data here, so that an upgrade leaves the key alone.
apiVersion: v1
kind: Secret
metadata:
  {{- include "proxy.metadata" (list .) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "proxy.metadata" (list .) | nindent 2 }}
rules:
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [localhost-nodeport-proxy]
  verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "proxy.metadata" (list .) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: localhost-nodeport-proxy
subjects:
- kind: ServiceAccount
  name: localhost-nodeport-proxy
  namespace: {{ include "proxy.namespace" . | toJson }}
{{- end }}

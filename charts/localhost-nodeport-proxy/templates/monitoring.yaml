{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "proxy.metadata" (list . .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "proxy.label" . | nindent 6 }}
  podMetricsEndpoints:
  - interval: {{ .Values.podMonitor.interval }}
    # The pod declares no port, since the scheduler would then keep its successor off the node.
    relabelings:
    # An init container would be a second target.
    - sourceLabels: [__meta_kubernetes_pod_container_name]
      regex: proxy
      action: keep
    - sourceLabels: [__meta_kubernetes_pod_ip]
      regex: ([^:]+)
      targetLabel: __address__
      replacement: "${1}:{{ .Values.metrics.port }}"
    - sourceLabels: [__meta_kubernetes_pod_ip]
      regex: (.*:.*)
      targetLabel: __address__
      replacement: "[${1}]:{{ .Values.metrics.port }}"
    - sourceLabels: [__meta_kubernetes_pod_node_name]
      targetLabel: instance
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "proxy.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "proxy.metadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  localhost-nodeport-proxy.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}

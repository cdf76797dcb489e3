{{- if (.Values.resourceQuota).enabled }}
{{- if not .Values.priorityClassName }}
{{- fail "resourceQuota.enabled needs a priorityClassName" }}
{{- end }}
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "proxy.metadata" (list .) | nindent 2 }}
spec:
  hard:
    pods: {{ .Values.resourceQuota.pods | default 10000 | int | quote }}
  scopeSelector:
    matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values: [{{ toJson .Values.priorityClassName }}]
{{- end }}

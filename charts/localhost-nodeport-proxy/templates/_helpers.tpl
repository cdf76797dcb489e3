{{/* A cluster has one add-on, so the names do not follow the release's. */}}
{{- define "proxy.label" -}}
app.kubernetes.io/name: localhost-nodeport-proxy
{{- end }}

{{- define "proxy.namespace" -}}
{{ .Values.namespaceOverride | default .Release.Namespace }}
{{- end }}

{{/* This takes the root, and then maps of more labels. The first to set a label wins. */}}
{{- define "proxy.labels" -}}
{{- $labels := include "proxy.label" . | fromYaml }}
{{- range append (rest .) (first .).Values.commonLabels }}
{{- $labels = merge $labels (. | default dict) }}
{{- end }}
{{- toJson $labels }}
{{- end }}

{{/* This takes what proxy.labels does. */}}
{{- define "proxy.metadata" -}}
name: localhost-nodeport-proxy
namespace: {{ include "proxy.namespace" (first .) | toJson }}
labels: {{ include "proxy.labels" . }}
{{- end }}

{{- define "proxy.capabilities" -}}
{{- $low := .Values.lowPorts }}
{{- range .Values.publish }}
{{- $low = or $low (lt (regexFind "[0-9]+=" . | trimSuffix "=" | atoi) 1024) }}
{{- end }}
{{- concat (ternary (list "NET_BIND_SERVICE") list $low) (ternary (list "BPF" "NET_ADMIN") list .Values.kernelRedirect.enabled) | join ", " }}
{{- end }}

{{- define "proxy.image" -}}
{{- $image := .Values.image }}
{{- /* --set gives a number as an int64, and only if that keeps its digits. */}}
{{- if kindIs "float64" $image.tag }}
{{- fail "image.tag was read as a number, which turns 2.0 into 2 and 0123456 into 42798. Put it in quotes, as in tag: \"2.0\"" }}
{{- end }}
{{- $image.repository }}:{{ kindIs "int64" $image.tag | ternary $image.tag ($image.tag | default .Chart.AppVersion) }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* The defaults below are not in values.yaml, since "helm upgrade --reuse-values" would miss them there. */}}
{{- define "proxy.updateStrategy" -}}
{{- $given := .Values.updateStrategy | default dict }}
{{- if eq ($given.type | default "") "OnDelete" }}
{{- toJson (dict "type" "OnDelete") }}
{{- else }}
{{- $rolling := $given.rollingUpdate | default dict }}
{{- $unavailable := $rolling.maxUnavailable | default 0 }}
{{- /* Kubernetes takes only one of the two. */}}
{{- $surge := dig "maxSurge" (has (toString $unavailable) (list "0" "0%") | ternary 1 0) $rolling }}
{{- toJson (dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" $surge "maxUnavailable" $unavailable)) }}
{{- end }}
{{- end }}

{{- define "proxy.podSecurityContext" -}}
{{- $root := not (empty .Values.rootless.stateDir) }}
{{- $id := ternary 0 65532 $root }}
{{- $context := dict "runAsNonRoot" (not $root) "runAsUser" $id "runAsGroup" $id "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range $field, $value := .Values.podSecurityContext }}
{{- $_ := set $context $field $value }}
{{- end }}
{{- toJson $context }}
{{- end }}

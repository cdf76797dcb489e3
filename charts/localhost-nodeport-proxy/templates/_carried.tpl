{{/* These are for a program that "kubectl localhost-nodeport install" carries in ConfigMaps. */}}

{{- define "carried.image" -}}
image: {{ toJson .Values.carried.baseImage }}
{{- /* A pull of such a name would trust whatever listens on the node's port 80 or 443. */}}
imagePullPolicy: {{ hasPrefix "localhost/" .Values.carried.baseImage | ternary "Never" "IfNotPresent" }}
{{- end }}

{{/* This takes the root and an entry of carried.programs. internal/loader explains the command. */}}
{{- define "carried.initContainer" -}}
{{- $root := first . }}
{{- $program := last . }}
{{- $capabilities := include "proxy.capabilities" $root -}}
name: unpack
{{ include "carried.image" $root }}
workingDir: /run/parts
command:
- /run/parts/{{ $program.join }}
- /run/program/unpack
{{- range $program.unpack }}
- {{ . }}
{{- end }}
- --
- -digest={{ $program.digest }}
- -output=/run/program/localhost-nodeport-proxy
{{- if $capabilities }}
- -capabilities
{{- end }}
{{- range $program.layer }}
- {{ . }}
{{- end }}
resources: {{ toJson $root.Values.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  {{- /* The proxy is not root, so it gets a capability only through its file. Only root can mark that. */}}
  {{- if $capabilities }}
    add: [SETFCAP]
  runAsNonRoot: false
  runAsUser: 0
  {{- end }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
- {name: parts, mountPath: /run/parts, readOnly: true}
- {name: program, mountPath: /run/program}
{{- end }}

{{/* This takes an entry of carried.programs. */}}
{{- define "carried.volumes" -}}
- {name: program, emptyDir: {}}
- name: parts
  projected:
    defaultMode: 365 # r-xr-xr-x
    sources:
    {{- range concat (list .join) .unpack .layer | uniq }}
    - configMap: {name: {{ . }}, items: [{key: part, path: {{ . }}}]}
    {{- end }}
{{- end }}

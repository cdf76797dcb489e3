{{- /* deploy/base/daemonset.yaml gives the reasons, and a test holds the two equal. */ -}}
{{- if and .Values.podMonitor.enabled (not .Values.metrics.enabled) }}
{{- fail "podMonitor.enabled needs metrics.enabled" }}
{{- end }}
{{- /*
A pod's command cannot depend on its node, so a carried program takes a DaemonSet for each
architecture. The first has the usual name and selector, and so can take an image's place.
*/}}
{{- range $index, $program := (.Values.carried).programs | default (list dict) }}
{{- with $ }}
{{- $selector := include "proxy.label" . | fromYaml }}
{{- $nodeSelector := .Values.nodeSelector }}
{{- $annotations := .Values.podAnnotations }}
{{- $path := "/localhost-nodeport-proxy" }}
{{- if $program }}
{{- $nodeSelector = merge (dict "kubernetes.io/arch" $program.arch) ($nodeSelector | default dict) }}
{{- $annotations = merge (dict "kubectl.kubernetes.io/default-container" "proxy") ($annotations | default dict) }}
{{- $path = "/run/program/localhost-nodeport-proxy" }}
{{- end }}
{{- if $index }}
{{- $_ := set $selector "app.kubernetes.io/component" $program.arch }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: localhost-nodeport-proxy{{ if $index }}-{{ $program.arch }}{{ end }}
  namespace: {{ include "proxy.namespace" . | toJson }}
  labels: {{ include "proxy.labels" (list .) }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  updateStrategy: {{ include "proxy.updateStrategy" . }}
  {{- if $program }}
  {{- /* The ConfigMaps of older revisions are deleted. */}}
  revisionHistoryLimit: 1
  {{- end }}
  template:
    metadata:
      labels: {{ include "proxy.labels" (list . $selector .Values.podLabels) }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: localhost-nodeport-proxy
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: {{ toJson .Values.priorityClassName }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson $nodeSelector }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      {{- with concat (.Values.imagePullSecrets | default list) (.Values.image.pullSecrets | default list) }}
      imagePullSecrets:
      {{- range . }}
      - {{ kindIs "string" . | ternary (dict "name" .) . | toJson }}
      {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainTimeoutSeconds 15 }}
      securityContext: {{ include "proxy.podSecurityContext" . }}
      {{- if $program }}
      initContainers:
      - {{ include "carried.initContainer" (list . $program) | indent 8 | trim }}
      {{- end }}
      containers:
      - name: proxy
        {{- if $program }}
        {{- include "carried.image" . | nindent 8 }}
        command: [{{ $path }}]
        {{- else }}
        image: {{ include "proxy.image" . | toJson }}
        imagePullPolicy: {{ .Values.image.pullPolicy }}
        {{- end }}
        args:
        - --hostname-override=$(NODE_NAME)
        - --probe-socket=/run/probe/socket
        - --drain-timeout={{ int .Values.drainTimeoutSeconds }}s
        {{- if .Values.handover.enabled }}
        - --handover-secret={{ include "proxy.namespace" . }}/localhost-nodeport-proxy
        {{- end }}
        {{- if ne (join "," .Values.nodePortAddresses) "localhost" }}
        - {{ print "--nodeport-addresses=" (join "," .Values.nodePortAddresses) | toJson }}
        {{- end }}
        {{- if .Values.udp }}
        - --feature-gates=LocalhostNodePortUDPProxy=true
        {{- end }}
        {{- range .Values.publish }}
        - {{ print "--publish=" . | toJson }}
        {{- end }}
        {{- if .Values.rootless.stateDir }}
        - --rootlesskit-socket=/run/rootlesskit/api.sock
        {{- end }}
        {{- if .Values.kernelRedirect.enabled }}
        - --kernel-redirect
        - --cgroup-root=/run/cgroup
        {{- end }}
        {{- if not .Values.metrics.enabled }}
        - --metrics-bind-address=
        {{- else if .Values.podMonitor.enabled }}
        - --metrics-bind-address=[$(NODE_IP)]:{{ .Values.metrics.port }}
        {{- else if ne (int .Values.metrics.port) 10349 }}
        - --metrics-bind-address=127.0.0.1:{{ .Values.metrics.port }}
        {{- end }}
        {{- with .Values.logging.verbosity }}
        - -v={{ . }}
        {{- end }}
        {{- if ne .Values.logging.format "text" }}
        - --logging-format={{ .Values.logging.format }}
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ toJson . }}
        {{- end }}
        env:
        - name: NODE_NAME
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        {{- if .Values.podMonitor.enabled }}
        - name: NODE_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        {{- end }}
        {{- if $program }}
        {{- /* This lets "kubectl exec" find the program by its name. */}}
        - {name: PATH, value: /run/program}
        {{- end }}
        {{- range .Values.env }}
        - {{ toJson . }}
        {{- end }}
        startupProbe:
          exec:
            command: [{{ $path }}, --probe=started, --probe-socket=/run/probe/socket]
          periodSeconds: 2
          timeoutSeconds: 90
          failureThreshold: 2147483647
        resources: {{ toJson .Values.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop: [ALL]
            {{- with include "proxy.capabilities" . }}
            add: [{{ . }}]
            {{- end }}
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: probe
          mountPath: /run/probe
        {{- if $program }}
        - {name: program, mountPath: /run/program, readOnly: true}
        {{- end }}
        {{- if .Values.rootless.stateDir }}
        - {name: rootlesskit, mountPath: /run/rootlesskit}
        {{- end }}
        {{- if .Values.kernelRedirect.enabled }}
        - {name: cgroup, mountPath: /run/cgroup, readOnly: true}
        {{- end }}
      volumes:
      - name: probe
        emptyDir: {}
      {{- with $program }}
      {{- include "carried.volumes" . | nindent 6 }}
      {{- end }}
      {{- with .Values.rootless.stateDir }}
      - {name: rootlesskit, hostPath: {path: {{ toJson . }}, type: Directory}}
      {{- end }}
      {{- if .Values.kernelRedirect.enabled }}
      - {name: cgroup, hostPath: {path: {{ toJson .Values.kernelRedirect.cgroupRoot }}, type: Directory}}
      {{- end }}
{{- end }}
{{- end }}

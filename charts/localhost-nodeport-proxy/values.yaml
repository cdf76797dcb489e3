image:
  repository: localhost/localhost-nodeport-proxy
  # Empty means the chart's own version.
  tag: ""
  # Keep Never for an image named localhost/...: a pull would trust whatever listens on
  # the node's port 80 or 443. For a registry's, use IfNotPresent.
  pullPolicy: Never
  # Names of Secrets.
  pullSecrets: []

# The loopback addresses that serve NodePorts: CIDRs, localhost or all.
nodePortAddresses: [localhost]
# Serve UDP too (alpha).
udp: false
# Service ports to serve at other ports of each node, such as localhost:5000=registry/mirror:5000.
publish: []
# Grant CAP_NET_BIND_SERVICE, for NodePorts below 1024. A low port in publish grants it too.
lowPorts: false

rootless:
  # RootlessKit's --state-dir, as the node sees it. If it is set, the pod runs as the
  # namespace's root, and publishes each loopback port on the real host.
  stateDir: ""

handover:
  # Pass open connections to the next pod in a rollout.
  enabled: true
# How long open connections may go on where they cannot be handed over.
drainTimeoutSeconds: 60

kernelRedirect:
  # Send TCP clients straight to the cluster IP. It takes CAP_BPF, CAP_NET_ADMIN and a mount of cgroupRoot.
  enabled: false
  # Where the nodes mount cgroup v2.
  cgroupRoot: /sys/fs/cgroup

logging:
  verbosity: 0
  # text or json.
  format: text

# A CPU limit would throttle every connection. Ask for 250m where the nodes' CPUs are all taken.
# Streams may hold half of the memory limit.
resources:
  requests:
    cpu: 100m
    memory: 64Mi
  limits:
    memory: 512Mi

# Any node may have to pull through loopback, even to become ready.
priorityClassName: system-node-critical
tolerations:
- operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podAnnotations: {}
# More environment variables, such as KUBERNETES_SERVICE_HOST.
env: []

metrics:
  enabled: true
  port: 10349

# These two take the Prometheus Operator's CRDs. labels are for its selectors.
podMonitor:
  # This also moves /metrics from 127.0.0.1 to the node's IP, with no authentication.
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

dashboard:
  # A ConfigMap for Grafana's sidecar.
  enabled: false
  labels:
    grafana_dashboard: "1"

# "kubectl localhost-nodeport install --archive" runs the archive's program in place of this image.
image:
  repository: localhost/localhost-nodeport-proxy
  # Empty means the chart's own version. Put one that looks like a number in quotes.
  tag: ""
  # Such as sha256:0123... It decides what is pulled, whatever the tag.
  digest: ""
  # Keep Never for an image named localhost/...: a pull would trust whatever listens on
  # the node's port 80 or 443. For a registry's, use IfNotPresent.
  pullPolicy: Never
  # Names of Secrets, beside those of imagePullSecrets.
  pullSecrets: []
# As in a pod's spec, or just the names.
imagePullSecrets: []

# The namespace, where it is not the release's.
namespaceOverride: ""
# Labels for every object, the pods included.
commonLabels: {}

# The loopback addresses that serve NodePorts: CIDRs, localhost or all.
nodePortAddresses: [localhost]
# Serve UDP too (alpha).
udp: false
# Service ports to serve at other ports of each node, such as localhost:5000=registry/mirror:5000.
# On a node address, outside clients reach a pod on that node past NetworkPolicy and a mesh's
# policy, because the pod sees the node as their source. Restrict them with the node's firewall.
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

# Any node may have to pull through loopback, even to become ready. On a full node,
# this class lets the second pod of a rollout evict another pod.
priorityClassName: system-node-critical
resourceQuota:
  # Outside kube-system, GKE admits that class only where a quota names it.
  enabled: false
  # Allow two for each node, for rollouts.
  pods: 10000
tolerations:
- operator: Exists
nodeSelector:
  kubernetes.io/os: linux
# Fargate's nodes and virtual kubelets run no DaemonSet's pod. Terms of your own replace this one.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
      - matchExpressions:
        - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate]}
        - {key: type, operator: NotIn, values: [virtual-kubelet]}
podAnnotations: {}
podLabels: {}
# Each field replaces the chart's own: runAsNonRoot, user and group 65532, and the runtime's seccomp profile.
podSecurityContext: {}
# By default one node rolls at a time. For more, give {rollingUpdate: {maxSurge: 10%}}. With maxUnavailable
# or OnDelete, the old pod goes before the new one starts, so clients are refused and streams are cut.
updateStrategy: {}
# More arguments for the add-on. They come last.
extraArgs: []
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

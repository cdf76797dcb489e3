groups:
- name: localhost-nodeports
  rules:
  # The first part takes kube-state-metrics, and also sees a pod that was never made.
  - alert: LocalhostNodePortAddonDown
    expr: >-
      kube_daemonset_status_number_unavailable{daemonset=~"localhost-nodeport-proxy(-.+)?"} > 0
      or max by (instance) (up{pod=~"localhost-nodeport-proxy-.+"}) == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: A node has no working add-on, so its loopback NodePorts are closed. kubectl localhost-nodeport status names it.
  - alert: LocalhostNodePortNotSynced
    expr: kubeproxy_localhost_nodeport_synced == 0
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: The add-on at {{ $labels.instance }} serves nothing, because it has never synced. Its log names the cause.
  - alert: LocalhostNodePortIntercepted
    expr: kubeproxy_localhost_nodeport_unserved_ports{reason="intercepted"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: Another program's rules keep clients from the add-on at {{ $labels.instance }}. Its command status gives the fix.
  - alert: LocalhostNodePortTaken
    expr: kubeproxy_localhost_nodeport_unserved_ports{reason="bind_failed"} > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: A localhost port cannot be bound at {{ $labels.instance }}. The log names it.
  - alert: LocalhostNodePortServiceDown
    expr: kubeproxy_localhost_nodeport_unserved_ports{reason="endpoints_failing"} > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: No endpoint of a Service answers the proxy at {{ $labels.instance }}, so its port turns clients away. The log names it.
  - alert: LocalhostNodePortClientsTurnedAway
    expr: rate(kubeproxy_localhost_nodeport_connections_total{result!="connected"}[5m]) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Localhost clients are turned away at {{ $labels.instance }}. The log names the Service.
  - alert: LocalhostNodePortEndpointsFailing
    expr: rate(kubeproxy_localhost_nodeport_dial_failures_total[10m]) > 0
    for: 30m
    labels: {severity: warning}
    annotations:
      summary: Some endpoints do not answer the proxy at {{ $labels.instance }}. Verbosity 4 names them.
  - alert: LocalhostNodePortDatagramsDropped
    expr: rate(kubeproxy_localhost_nodeport_dropped_datagrams_total[5m]) > 1
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Localhost datagrams are dropped at {{ $labels.instance }}. The label reason says why.

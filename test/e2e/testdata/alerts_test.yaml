# For "promtool test rules". Each fault lasts on the node "sick". On "well" it is brief or
# slight, and other series move.
rule_files: [alerts.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'kube_daemonset_status_number_unavailable{daemonset="localhost-nodeport-proxy-arm64", instance="no pod"}', values: '1x60'}
  - {series: 'kube_daemonset_status_number_unavailable{daemonset="localhost-nodeport-proxy", instance="well"}', values: '1 1 0x58'}
  - {series: 'kube_daemonset_status_number_unavailable{daemonset="other", instance="well"}', values: '1x60'}
  - {series: 'up{pod="localhost-nodeport-proxy-a", instance="sick"}', values: '0x60'}
  - {series: 'up{pod="localhost-nodeport-proxy-old", instance="well"}', values: '1x60'}
  - {series: 'up{pod="localhost-nodeport-proxy-new", instance="well"}', values: '0x60'}
  - {series: 'kubeproxy_localhost_nodeport_synced{instance="sick"}', values: '0x60'}
  - {series: 'kubeproxy_localhost_nodeport_synced{instance="well"}', values: '0 0 0 1x57'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="intercepted", instance="sick"}', values: '1x60'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="intercepted", instance="well"}', values: '1 1 0x58'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="bind_failed", instance="sick"}', values: '1x60'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="bind_failed", instance="well"}', values: '1 1 0x58'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="endpoints_failing", instance="sick"}', values: '1x60'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="endpoints_failing", instance="well"}', values: '1 1 0x58'}
  - {series: 'kubeproxy_localhost_nodeport_connections_total{result="over_limit", instance="sick"}', values: '0+1x60'}
  - {series: 'kubeproxy_localhost_nodeport_connections_total{result="over_limit", instance="well"}', values: '0 1x59'}
  - {series: 'kubeproxy_localhost_nodeport_dial_failures_total{reason="refused", instance="sick"}', values: '0+1x60'}
  - {series: 'kubeproxy_localhost_nodeport_dial_failures_total{reason="refused", instance="well"}', values: '0 1x59'}
  - {series: 'kubeproxy_localhost_nodeport_dropped_datagrams_total{reason="queue_full", instance="sick"}', values: '0+120x60'}
  - {series: 'kubeproxy_localhost_nodeport_dropped_datagrams_total{reason="queue_full", instance="well"}', values: '0+30x60'}
  - {series: 'kubeproxy_localhost_nodeport_unserved_ports{reason="no_endpoints", instance="well"}', values: '1x60'}
  - {series: 'kubeproxy_localhost_nodeport_connections_total{result="connected", instance="well"}', values: '0+100x60'}
  promql_expr_test:
  - expr: count by (alertname, instance) (max_over_time(ALERTS{alertstate="firing"}[1h]))
    eval_time: 55m
    exp_samples:
    - {labels: '{alertname="LocalhostNodePortAddonDown", instance="no pod"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortAddonDown", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortNotSynced", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortIntercepted", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortTaken", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortServiceDown", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortClientsTurnedAway", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortEndpointsFailing", instance="sick"}', value: 1}
    - {labels: '{alertname="LocalhostNodePortDatagramsDropped", instance="sick"}', value: 1}

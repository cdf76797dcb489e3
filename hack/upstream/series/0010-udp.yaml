subject: "kube-proxy: serve UDP NodePorts on localhost too"
body: |
  Behind the alpha gate LocalhostNodePortUDPProxy, DNS, syslog and statsd
  work at localhost, as they do through iptables mode's kernel path. Without
  the gate, that mode says once that they no longer do.
adds:
  - ports/udp_linux.go
  - localhostproxy/report_udp_linux.go
  - localhostproxy/*udp_linux_test.go
  - localhostproxy/flow_linux_test.go
  - localhosthook/conntrack*
tests: [withUDP, withMaxFlows, replacesKernelUDP, TestClientsNeverWaitForAChange]
parts:
  - path: ports/options_linux.go
    edits:
      - {in: Options, at: UDP}
      - {in: DefaultOptions, at: UDP}
  - path: ports/options_linux_test.go
    edits:
      - {in: TestDefaultLimitsAreThoseThatUsersAreTold, at: 'wantLimit(t, "the cap on UDP flows'}
      - {in: TestDefaultLimitsAreThoseThatUsersAreTold, at: 'wantLimit(t, "the cap on UDP source'}
  - path: ports/port_linux.go
    edits:
      - {in: port, at: stopAwaiting}
      - {in: refuse, at: if errors.Is}
      - {in: withdraw, at: p.stopAwaitingAddress}
  - path: ports/table_linux.go
    edits:
      - {in: Observers, at: UDP}
      - {in: Table, at: udp}
      - {in: New, at: t.udp}
      - {in: serverOf, at: if}
      - {in: Pause, at: t.udp}
      - {in: Resume, at: t.udp}
      - {in: Stop, at: t.udp}
  - path: ports/table_linux_test.go
    edits:
      - {in: Dropped}
      - {do: reword, span: [", UDP:", "{}"], text: ""}
      - {do: reword, span: [", link.U", "DP"], text: ""}
  - path: localhostproxy/doc.go
    edits:
      - {do: reword, span: [", and an idle UDP", "holds a buffer or a pipe."], text: ", and\n//     no buffer or pipe."}
      - {do: reword, span: [", and no UDP reply", "another client."], text: "."}
  - path: localhostproxy/config.go
    edits:
      - {in: Config, at: UDP}
      - {in: Config, at: replacesKernelUDP}
      - {in: serves, at: if}
  - path: localhostproxy/addresses.go
    edits:
      - {in: configFor, at: replacesKernelUDP}
  - path: localhostproxy/metrics.go
    edits:
      - {in: registerMetrics, at: legacyregistry.MustRegister(droppedDatagrams}
      - {in: droppedDatagrams, at: droppedDatagrams}
      - {in: evictedFlows, at: evictedFlows}
  - path: localhostproxy/plan.go
    edits:
      - {in: applyPlan, at: p.warnIfUDPIsLost}
      - {in: warnIfUDPIsLost}
  - path: localhostproxy/proxy.go
    edits:
      - {in: Proxy, at: warnedAboutUDP}
  - path: localhostproxy/start_linux.go
    edits:
      - {in: startTable, at: if p.config.UDP}
  - path: localhostproxy/fixture_linux_test.go
    edits:
      - {in: ownRegistry, at: registry.MustRegister(droppedDatagrams}
  - path: localhostproxy/reconcile_linux_test.go
    edits:
      - {in: TestSocketsMatchTheClusterAfterAnyChanges, at: s.Config.UDP}
      - {do: reword, span: ["&& !f.config.", UDP], text: ""}
  - path: localhosthook/proxies.go
    edits:
      - {do: reword, span: [', "udp"', config.UDP], text: ""}
  - path: localhosthook/hook.go
    edits:
      - {in: udpGate, at: udpGate}
      - {in: maxDumps}
      - {in: Set, at: udp}
      - {in: NewSet, at: udp}
      - {in: Start, at: config.UDP}
      - {in: Start, at: hook.sockets}
      - {in: Start, at: if s.udp}
      - {in: Hook, at: sockets}
      - {in: Hook, at: dumpsLeft}
files:
  - path: pkg/features/kube_features.go
    edits:
      - in: LocalhostNodePortUserspaceProxy
        at: LocalhostNodePortUserspaceProxy
        do: before
        text: |
          // kep: https://kep.k8s.io/6032
          //
          // Makes kube-proxy's userspace proxy for loopback NodePorts serve UDP too.
          LocalhostNodePortUDPProxy featuregate.Feature = "LocalhostNodePortUDPProxy"
      - in: defaultVersionedKubernetesFeatureGates
        at: "LocalhostNodePortUserspaceProxy:"
        do: before
        text: |
          LocalhostNodePortUDPProxy: {
            {Version: version.MustParse("1.37"), Default: false, PreRelease: featuregate.Alpha},
          },
      - in: defaultKubernetesFeatureGateDependencies
        at: "LocalhostNodePortUserspaceProxy:"
        do: before
        text: "LocalhostNodePortUDPProxy: {LocalhostNodePortUserspaceProxy},"

  - path: pkg/proxy/apis/config/types.go
    edits: &configComment
      - in: KubeProxyConfiguration
        at: NodePortAddresses
        do: reword
        span: &span [every Linux mode, serves TCP]
        text: &text |
          every Linux mode serves TCP (and UDP, with
          LocalhostNodePortUDPProxy)
  - path: staging/src/k8s.io/kube-proxy/config/v1alpha1/types.go
    edits: *configComment
  - path: cmd/kube-proxy/app/options.go
    edits:
      - {in: AddFlags, at: fs.StringSliceVar(&o.config.NodePortAddresses, do: reword, span: *span, text: *text}

  - path: pkg/proxy/iptables/proxier.go
    edits: &clearFlows
      - in: syncProxyRules
        at: if endpointUpdateResult.ConntrackCleanupRequired
        do: before
        text: proxier.localhost.ClearKernelFlows(proxier.conntrack)
  - path: pkg/proxy/ipvs/proxier.go
    edits: *clearFlows
  - path: pkg/proxy/nftables/proxier.go
    edits: *clearFlows

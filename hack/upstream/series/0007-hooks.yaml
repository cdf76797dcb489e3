subject: "kube-proxy: serve localhost NodePorts in every Linux mode"
body: |
  With the alpha gate LocalhostNodePortUserspaceProxy, TCP NodePorts answer
  on loopback in the iptables, ipvs and nftables modes, in both IP families,
  and kube-proxy never sets route_localnet. For example:

    --nodeport-addresses=primary,127.0.0.1/32

  An unset list serves 127.0.0.1 and ::1. Which other addresses serve
  NodePorts does not change, and KubeProxyNFTablesLocalhostNodePorts is not
  used. In iptables mode a rule keeps clients from any other program that
  has bound such a port.

  kube-proxy gives open localhost connections up to 10 seconds to end
  before it exits, and writes its log from a queue, so that a full stderr
  holds up no client. The feature is usable from this patch on.
adds: [localhosthook, _files/cmd]
files:
  - path: pkg/features/kube_features.go
    edits:
      - in: LocalStorageCapacityIsolationFSQuotaMonitoring
        at: LocalStorageCapacityIsolationFSQuotaMonitoring
        do: after
        text: |
          // kep: https://kep.k8s.io/6032
          //
          // Makes kube-proxy serve TCP NodePorts on loopback from userspace, in every
          // Linux mode and without route_localnet. Overrides
          // KubeProxyNFTablesLocalhostNodePorts.
          LocalhostNodePortUserspaceProxy featuregate.Feature = "LocalhostNodePortUserspaceProxy"
      - in: defaultVersionedKubernetesFeatureGates
        at: "LocalStorageCapacityIsolationFSQuotaMonitoring:"
        do: after
        text: |
          LocalhostNodePortUserspaceProxy: {
            {Version: version.MustParse("1.37"), Default: false, PreRelease: featuregate.Alpha},
          },
      - in: defaultKubernetesFeatureGateDependencies
        at: "LocalStorageCapacityIsolationFSQuotaMonitoring:"
        do: after
        text: |
          LocalhostNodePortUserspaceProxy: {},

  - path: pkg/proxy/apis/config/types.go
    edits: &configComments
      - in: KubeProxyIPTablesConfiguration
        at: LocalhostNodePorts
        do: reword
        span: &scopeSpan ["(Applies only", "IPv6.)"]
        text: &scopeText |
          (Only iptables mode
          reads this. Without the LocalhostNodePortUserspaceProxy feature gate it concerns
          IPv4 alone. With the gate it concerns both IP families, and a loopback entry
          among the NodePort addresses overrides it.)
      - in: KubeProxyConfiguration
        at: NodePortAddresses
        do: reword
        span: &loopbackSpan ["Serving NodePorts", "'localhost')."]
        text: &loopbackText |
          Feature gates decide what answers on loopback. With
          LocalhostNodePortUserspaceProxy, every Linux mode serves TCP
          on the loopback IPs that the list covers, or on
          127.0.0.1 and ::1 if there is no list. Without it, iptables mode serves IPv4
          loopback unless told not to, and nftables mode serves TCP if
          KubeProxyNFTablesLocalhostNodePorts is on and the list names loopback.

  - path: staging/src/k8s.io/kube-proxy/config/v1alpha1/types.go
    edits: *configComments

  - path: cmd/kube-proxy/app/options.go
    imports: [k8s.io/kubernetes/pkg/features]
    edits:
      - {in: AddFlags, at: fs.BoolVar(o.config.IPTables.LocalhostNodePorts, do: reword, span: *scopeSpan, text: *scopeText}
      - {in: AddFlags, at: fs.StringSliceVar(&o.config.NodePortAddresses, do: reword, span: *loopbackSpan, text: *loopbackText}
      - in: Complete
        at: o.platformApplyDefaults
        do: before
        text: givenNodePortAddresses := o.config.NodePortAddresses
      - in: Complete
        at: metricsfeatures.ApplyFeatureGates
        do: after
        text: |
          // With this gate an unset list serves loopback and "primary" does not, so
          // nftables' default must not reach --write-config-to or /configz.
          // setUpLocalhostProxies applies it later.
          if utilfeature.DefaultFeatureGate.Enabled(features.LocalhostNodePortUserspaceProxy) {
            o.config.NodePortAddresses = givenNodePortAddresses
          }
      - in: Run
        at: o.proxyServer =
        do: after
        text: |
          if proxyServer.localhostProxies != nil {
            return o.runLoopAndDrain(ctx, proxyServer.localhostProxies)
          }

  - path: cmd/kube-proxy/app/server.go
    imports: &hookImport [k8s.io/kubernetes/pkg/proxy/localhosthook]
    edits:
      - in: ProxyServer
        at: Proxier
        do: after
        text: |
          // localhostProxies is nil without LocalhostNodePortUserspaceProxy.
          localhostProxies *localhosthook.Set
      - in: newProxyServer
        at: config.NodePortAddresses =
        do: before
        text: s.setUpLocalhostProxies(logger)
      - in: NewProxyCommand
        at: if err := logsapi.ValidateAndApplyAsField
        do: reword
        span: [logsapi.ValidateAndApplyAsField, '(']
        text: applyLogging(

  - path: cmd/kube-proxy/proxy.go
    imports: *hookImport
    edits:
      - {in: main, at: os.Exit, do: before, text: localhosthook.FlushLog()}

  - path: cmd/kube-proxy/app/server_linux.go
    edits:
      - {in: createProxier, at: iptables.NewDualStackProxier, do: argument, text: s.localhostProxies}
      - {in: createProxier, at: iptables.NewProxier, do: argument, text: s.localhostProxies}
      - {in: createProxier, at: ipvs.NewDualStackProxier, do: argument, text: s.localhostProxies}
      - {in: createProxier, at: ipvs.NewProxier, do: argument, text: s.localhostProxies}
      - {in: createProxier, at: nftables.NewDualStackProxier, do: argument, text: s.localhostProxies}
      - {in: createProxier, at: nftables.NewProxier, do: argument, text: s.localhostProxies}

  # All three proxiers share these edits, except the last.
  - path: pkg/proxy/ipvs/proxier.go
    imports: *hookImport
    edits:
      - &dualStackParameter {in: NewDualStackProxier, do: parameter, text: localhostProxies *localhosthook.Set}
      - &dualStackArgument {in: NewDualStackProxier, at: NewProxier, do: argument, text: localhostProxies}
      - &parameter {in: NewProxier, do: parameter, text: localhostProxies *localhosthook.Set}
      - &field
        in: Proxier
        at: logger
        do: before
        text: |
          // localhost serves loopback NodePorts from userspace. It is nil without
          // LocalhostNodePortUserspaceProxy.
          localhost *localhosthook.Hook
      - &start
        in: NewProxier
        at: proxier :=
        do: after
        text: |
          if proxier.localhost, err = localhostProxies.Start(ctx, ipFamily, nodeName, recorder); err != nil {
            return nil, err
          }
      - &sync
        in: syncProxyRules
        at: endpointUpdateResult :=
        do: after
        text: |
          // Ahead of the rules, so that a failure to write them does not hold loopback back.
          proxier.localhost.Sync(proxier.svcPortMap, proxier.endpointsMap, proxier.topologyLabels, serviceUpdateResult, endpointUpdateResult)
      - {in: syncProxyRules, at: _ = proxier.svcPortMap.Update, do: reword, span: [_, "="], text: "serviceUpdateResult :="}

  - path: pkg/proxy/nftables/proxier.go
    imports: *hookImport
    edits:
      - *dualStackParameter
      - *dualStackArgument
      - *parameter
      - *field
      - *start
      - *sync
      - in: NewProxier
        at: &alphaCheck if utilfeature.DefaultFeatureGate.Enabled(features.KubeProxyNFTablesLocalhostNodePorts)
        do: condition
        text: "&& proxier.localhost == nil"

  - path: pkg/proxy/metrics/metrics.go
    edits:
      - in: RegisterMetrics
        at: *alphaCheck
        do: condition
        text: |
          &&
          // With this gate the listeners and counters that these describe do not exist.
          !utilfeature.DefaultFeatureGate.Enabled(features.LocalhostNodePortUserspaceProxy)

  - path: pkg/proxy/iptables/proxier.go
    imports: *hookImport
    edits:
      - *dualStackParameter
      - *dualStackArgument
      - *parameter
      - *field
      - *start
      - *sync
      - in: Proxier
        at: localhostNodePorts
        do: reword
        span: [via, localhost.]
        text: via localhost by DNAT in the kernel.
      - in: NewProxier
        at: if !nodePortAddresses.ContainsIPv4Loopback
        do: condition
        text: "|| localhostProxies != nil"
      - in: syncProxyRules
        at: isIPv6 :=
        do: before
        text: proxier.localhost.WriteExemptions(proxier.filterRules)
      - in: syncProxyRules
        at: if !proxier.conntrackTCPLiberal
        do: before
        text: proxier.localhost.WriteGuard(proxier.filterRules, proxier.localhost.TCPNodePorts(proxier.svcPortMap))
      - in: syncProxyRules
        at: if !isIPv6 &&
        do: condition
        text: "|| proxier.localhost.NeedsLocalnetGuard(utilsysctl.New())"
      - in: syncProxyRules
        at: if ip.IsLoopback
        do: before
        text: |
          if proxier.localhost != nil && ip.IsLoopback() {
            continue
          }

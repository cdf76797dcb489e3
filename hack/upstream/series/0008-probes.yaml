subject: "kube-proxy: refuse localhost clients of a dead Service at connect"
body: |
  So far the node's kernel completes a client's handshake before any pod
  has answered. A client that writes and closes loses its data, a TCP health
  check passes on a dead Service, and "localhost" does not fall back from
  ::1.

  A port now refuses while all its endpoints refuse, and holds SYNs back
  while they are silent. It learns that from dials and from probes, which
  complete no handshake with a pod. It accepts again within two seconds of
  a pod's return.
adds:
  - internal/probe
  - pool/outage*
  - ports/mirror*
  - sock/hold_linux.go
  - sock/probe_linux.go
  - localhostproxy/truth_linux_test.go
tests: [awaitProbes, failingPorts, ProbePatience]
parts:
  - path: sock/port_linux.go
    edits:
      - {in: Port, at: hasHeld}
      - {in: Accept, at: p.unhold}
  - path: pool/pool.go
    edits:
      - {in: Pool, at: proven}
      - {in: Pool, at: epoch}
      - {in: Pool, at: outage}
      - {in: Pool, at: changed}
      - {in: Update, at: p.keepToMembers}
  - path: pool/health.go
    edits:
      - {in: Fail, at: defer p.tellIfChanged}
      - {in: Recover, at: defer p.tellIfChanged}
      - {in: Recover, at: p.endOutage}
  - path: pool/pick.go
    edits:
      - {in: size}
  - path: dial/client_linux.go
    edits:
      - {in: Client, at: epoch}
      - {in: newClient, at: c.epoch}
      - {in: Pool}
      - {in: wait, at: if now.Sub(c.began)}
      - {in: wait, at: c.pool.Doubt}
      - {in: giveUp, at: if !sock.IsLocal}
  - path: dial/failover_linux.go
    edits:
      - {in: noteFailure, at: if !os.IsTimeout}
  - path: tcp/client_linux.go
    edits:
      - {in: connect, at: s.awaitRefusal}
      - {in: awaitRefusal}
  - path: tcp/server_linux.go
    edits:
      - {in: Owner, at: ReviewSoon}
  - path: tcp/tcp_linux_test.go
    edits:
      - {in: ReviewSoon}
  - path: ports/options_linux.go
    edits:
      - {in: Options, at: ProbePatience}
      - {in: DefaultOptions, at: ProbePatience}
  - path: ports/options_linux_test.go
    edits:
      - {in: TestDefaultLimitsAreThoseThatUsersAreTold, at: 'wantLimit(t, "the silence before'}
  - path: ports/plan.go
    edits:
      - {do: reword, span: ["accept, refuse", "SYNs back."], text: "accept\n// or refuse."}
  - path: ports/port_linux.go
    edits:
      - {in: String, at: Refusing}
      - {in: String, at: Holding}
      - {in: Refusing, at: Refusing}
      - {in: Holding, at: Holding}
      - {do: reword, span: [" One that holds", "its queue."], text: ""}
      - {do: reword, span: ["s == Holding", "||"], text: ""}
      - {do: reword, span: ["Unbound, Refusing", "Holding."], text: "Unbound."}
      - {in: port, at: holding}
      - {in: retarget, at: t.stopMirroring}
      - {in: retarget, at: t.startMirroring}
      - {in: adopt, at: p.holding}
      - {in: adopt, at: t.startMirroring}
      - {in: wanted, at: switch}
      - {in: setSocket, at: "if err := p.hold"}
      - {in: unbind, at: t.stopMirroring}
  - path: ports/table_linux.go
    edits:
      - {in: Table, at: prober}
      - {in: Table, at: background}
      - {in: Table, at: mirrors}
      - {in: New, at: t.mirrors}
      - {in: New, at: t.prober}
      - {in: Apply, at: t.startProbes}
      - {in: Stop, at: defer t.background}
  - path: ports/retry_linux.go
    edits:
      - {in: retryBinds, at: t.startProbes}
  - path: localhostproxy/doc.go
    edits:
      - {do: reword, span: ["A TCP port refuses while", "- A client is"], text: A client is}
  - path: localhostproxy/metrics.go
    edits:
      - {in: reasonEndpointsFailing, at: reasonEndpointsFailing}
  - path: localhostproxy/report_ports_linux.go
    edits:
      - {in: unservedReasons, at: ports.Refusing}
      - {in: unservedReasons, at: ports.Holding}
      - {in: outageEffects}
      - {in: StateChanged, at: r.logOutage}
      - {in: logOutage}
  - path: localhostproxy/proxy.go
    edits:
      - {in: dataPath, at: Review}
      - {in: sync, at: if len(run.reviewed)}
      - {in: sync, at: p.path.Review(emptied)}
  - path: localhostproxy/target.go
    edits:
      - {in: syncRun, at: reviewed}
      - {in: keep, at: run.reviewed}
  - path: localhostproxy/fixture_linux_test.go
    edits:
      - {in: withoutParallelDials, at: neverHolding}
  - path: localhostproxy/limits_linux_test.go
    edits:
      - {in: TestFailingAcceptBacksOff, at: f.awaitProbes}
  - path: localhostproxy/isolation_tcp_linux_test.go
    edits:
      - {in: TestQueuedClientNeverReachesThePortsNextService, at: f.awaitProbes}
  - path: localhostproxy/relay_linux_test.go
    edits:
      - {in: TestIdleConnectionHoldsTwoDescriptorsAndNoBuffer, at: f.awaitProbes}

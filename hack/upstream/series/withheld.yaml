# What only the add-on and the drop-in kube-proxy need. It has no subject, and so becomes no patch.
adds: [addon*, internal/snapshot, localhosthook/outside.go]
parts:
  - path: link/filter.go
    edits:
      - {in: Filter, at: AdmitConnection}
      - {in: Filter, at: AdmitDatagram}
  - path: link/link.go
    edits:
      - {in: Link, at: Tag}
  - path: sock/port_linux.go
    edits:
      - {in: Port, at: Accepted}
      - {in: Accept, at: p.Accepted}
  - path: sock/udp_linux.go
    edits:
      - {in: Datagram, at: Control}
      - {in: Datagram, at: control}
      - {in: Receive, at: d.Control}
      - {do: reword, span: [", and for what", "with it"], text: ""}
      - {do: reword, span: ["size, controlSize", "d.control[:], 0)"], text: "size, from, err := syscall.Recvfrom(c.FD, d.payload[:], 0)"}
  - path: pool/pool.go
    edits:
      - {in: Pool, at: failure}
      - {in: Pool, at: failedAt}
      - {in: Update, at: if known == nil}
  - path: pool/health.go
    edits:
      - {in: Recover, at: p.failure}
  - path: tcp/accept_linux.go
    edits:
      - {in: admit, at: "way, admitted"}
      - {in: admit, at: case !admitted}
  - path: udp/forward_linux.go
    edits:
      - {in: fromClient, at: "l, admitted"}
      - {in: fromClient, at: if !admitted}
      - {in: noteRejection, at: p.pool.GiveUp}
  - path: udp/open_linux.go
    edits:
      - {in: openAny, at: p.pool.GiveUp}
  - path: udp/flow_linux.go
    edits:
      - {in: client, at: tag}
      - {in: clientOf, at: tag}
      - {in: touch, at: f.port.lastUsed}
  - path: udp/server_linux.go
    edits:
      - {in: port, at: lastUsed}
  - path: ports/port_linux.go
    edits:
      - {in: port, at: changes}
      - {in: setState, at: p.changes}
  - path: localhostproxy/config.go
    edits:
      - {in: Config, at: BindGrace}
  - path: localhostproxy/proxy.go
    edits:
      - {in: Proxy, at: changed}
      - {in: Proxy, at: knownFix}
      - {in: Proxy, at: further}
      - {in: newProxy, at: changed}
      - {in: sync, at: if p.further}
      - {in: sync, at: p.changed}
  - path: localhostproxy/plan.go
    edits:
      - {in: claims, at: if p.further}
  - path: localhostproxy/start_linux.go
    edits:
      - {in: startTable, at: if p.config.BindGrace}
      - {in: startTable, at: portReporter.changed}
  - path: localhostproxy/report_ports_linux.go
    edits:
      - {in: portReporter, at: changed}
      - {in: portReporter, at: knownFix}
      - {in: Overdue, at: if r.knownFix}
      - {in: newPortReporter, at: changed}
      - {in: StateChanged, at: r.changed}

subject: "kube-proxy: relay UDP flows for localhost clients"
body: |
  A client's datagrams keep their boundaries and their endpoint, and move to
  another when that stops serving or refuses. A flow ends after conntrack's
  timeouts, as it would on the kernel path. Flows have a cap and cannot
  starve TCP, and a late reply never reaches another client.

  The next patch gives them ports.
adds: [internal/udp, sock/udp_linux.go]
tests: ['link\.UDP', Keeps, Unstick]
parts:
  - path: link/link.go
    edits:
      - {in: UDP, at: UDP}
  - path: sock/port_linux.go
    edits:
      - {in: bind, at: if p.Protocol == link.UDP}
      - {in: configure, at: if p.Protocol == link.UDP}
      - {in: Refuse, at: if p.Protocol == link.UDP}
      - {in: Reopen, at: if p.Protocol == link.UDP}
  - path: pool/pool.go
    edits:
      - {in: Keeps}
  - path: pool/affinity.go
    edits:
      - {in: Unstick}
  - path: sock/sock_linux_test.go
    edits:
      - {do: reword, span: [", link.UDP:", '"udp"'], text: ""}

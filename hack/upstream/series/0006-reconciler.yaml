subject: "kube-proxy: reconcile localhost ports with a proxier's maps"
body: |
  Proxy.Sync takes the Service and endpoint maps that every proxier already
  holds, and serves their TCP NodePorts on loopback. Readiness, topology
  and traffic policies follow CategorizeEndpoints, so a node-local daemon
  can be reached at localhost. A sync's cost follows what has changed.

  Shutdown lets open connections end. The tests run the whole proxy on real
  sockets, in a network namespace.
adds:
  - localhostproxy/proxy*
  - localhostproxy/plan.go
  - localhostproxy/route.go
  - localhostproxy/target.go
  - localhostproxy/start_*
  - localhostproxy/mark_*
  - localhostproxy/shutdown*
  - localhostproxy/[^ar]*_test.go
  - localhostproxy/as*_test.go
  - localhostproxy/re[cl]*_test.go
  - localhostproxy/report_linux_test.go

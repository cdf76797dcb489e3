subject: "kube-proxy: keep loopback ports bound, and take their clients"
body: |
  A table keeps one socket for each port of a plan, and leads its clients
  to a dial and then to the relay. A port without endpoints refuses, and
  one that another program holds works within a second of its release.
  A burst waits in the accept queue, and open connections outlive their
  Service.
adds: [internal/tcp, internal/ports]

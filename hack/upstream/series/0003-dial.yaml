subject: "kube-proxy: choose and dial an endpoint for a localhost client"
body: |
  A client is served as long as one pod works. Endpoints take turns, and
  ClientIP affinity survives a restart. One that refuses is skipped at
  once, one that is silent gets a parallel dial, and later clients are
  spared both until a back-off ends.
adds: [internal/pool, internal/dial]

subject: "e2e: test localhost NodePorts through the userspace proxy"
body: |
  From a node's loopback, reach a pod on that node and one on another, and
  hold ClientIP affinity.

  The tests have a feature label of their own, because they need a listening
  socket and a fallback to other nodes that the other ways of serving
  localhost NodePorts do not all give.
adds: [_files/test]
files:
  - path: test/e2e/feature/feature.go
    edits:
      - in: LocalhostNodePorts
        at: LocalhostNodePorts
        do: before
        text: |
          // Owner: sig-network
          // Marks tests that need a Linux kube-proxy with the LocalhostNodePortUserspaceProxy
          // feature gate, and with nodePortAddresses unset or covering loopback.
          LocalhostNodePortUserspaceProxy = framework.WithFeature(framework.ValidFeatures.Add("LocalhostNodePortUserspaceProxy"))

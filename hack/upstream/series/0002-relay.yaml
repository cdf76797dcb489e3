subject: "kube-proxy: relay a TCP connection truthfully"
body: |
  A client sees a stream end as it would on the kernel path. A half-close
  is passed on, a clean close delivers every byte, and a failure arrives as
  a reset, so a cut download is never taken for a whole one. Urgent data
  keeps its place.

  Bulk streams are spliced, an idle connection holds no buffer, and stalled
  ones stay within the memory budget. A model test compares random endings
  with those of a direct connection.
adds: [internal/relay]

subject: "kube-proxy: add the localhost proxy's settings, metrics and Events"
body: |
  An operator can see why a port does not work: a metric counts it by
  reason, and a log line and an Event name the Service and the fix. No
  metric has a label for a Service, and repeated faults are logged once a
  minute.

  ConfigFor says which loopback addresses nodePortAddresses selects.
adds:
  - localhostproxy/doc.go
  - localhostproxy/config.go
  - localhostproxy/addresses*
  - localhostproxy/metrics.go
  - localhostproxy/events.go
  - localhostproxy/faults*
  - localhostproxy/report_*_linux.go
  - localhostproxy/reporters_linux_test.go
  - localhostproxy/memory.go

subject: "kube-proxy: add the sockets and limits of a localhost proxy"
body: |
  Container runtimes trust a registry on localhost without TLS, so
  air-gapped installers and mirrors pull from 127.0.0.1:<NodePort>. This
  series serves those ports from userspace in every mode.

  It begins with what keeps a node safe while it does so. A port can
  refuse clients and stay bound, so no other program takes its traffic. A
  socket that is closed by accident resets its peer. Descriptors and memory
  are shared out by Service, so that one cannot starve the rest, or the
  rules' sync.
adds: [localhostproxy/OWNERS, sockaddr, internal/link, internal/sock, internal/share, internal/nettest]

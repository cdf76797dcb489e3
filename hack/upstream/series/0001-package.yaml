subject: "kube-proxy: add a userspace proxy for localhost NodePorts"
body: |
  Container runtimes trust a registry on localhost without TLS, so
  air-gapped installers and mirrors pull from 127.0.0.1:<NodePort>. The
  kernel can serve that only in iptables mode, for IPv4, and at the price
  of route_localnet.

  Package localhostproxy serves those ports from userspace, given the maps
  that every proxier already holds. Nothing calls it yet.
copies:
  - from: pkg/proxy/localhostproxy
    to: pkg/proxy/localhostproxy
    except: [addon, snapshot]

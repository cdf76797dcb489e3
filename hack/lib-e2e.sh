# Builds and runs the e2e suite. Source it after lib.sh.
# shellcheck shell=bash

# What the suite needs beyond the cluster itself.
E2E_PACKAGES=(conntrack curl docker-registry containerd dnsmasq-base bind9-dnsutils)
E2E_BINARIES=(kube-proxy kube-proxy-stock localhost-nodeport-proxy)

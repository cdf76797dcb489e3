#!/usr/bin/env bash
# Measures the localhost proxy beside the kernel path and other proxies. ARGS and
# the script's arguments go to test/bench; ARGS=-h lists its flags.

source "$(dirname "$0")/lib.sh"

need_packages haproxy nginx-light libnginx-mod-stream || die "the benchmark measures beside HAProxy and nginx"
need_packages containerd || die "the benchmark times a pull with containerd"
need_cluster
build_binaries kube-proxy kube-proxy-stock localhost-nodeport-proxy ./test/bench
build_released kube-proxy || die "$RELEASED_NEEDS"
# The scale part runs Go benchmarks from where no module can be downloaded.
go list -deps -test ./pkg/proxy/localhostproxy ./hack/upstream >/dev/null

read -ra args <<<"${ARGS:-}"
exec "$BIN/bench" -output "$OUTPUT/bench" "${args[@]}" "$@"

#!/usr/bin/env bash
# Shows what loopback gives with the gate off and on. MODE picks the proxy mode.
# Arguments go to test/demo.

source "$(dirname "$0")/lib.sh"
source hack/lib-guest.sh

MODE=${MODE:-nftables}
check_mode "$MODE"
need_packages curl
[[ $MODE != ipvs ]] || need_ipvs || die "$GUEST_NEEDS"
need_cluster
build_binaries kube-proxy ./test/demo

[[ $MODE == ipvs ]] || exec demo -mode "$MODE" "$@"
with_ipvs demo -mode "$MODE" "$@"

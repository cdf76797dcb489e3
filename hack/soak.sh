#!/usr/bin/env bash
# Sends verified traffic through our kube-proxy for SOAK_DURATION while the
# cluster churns. Arguments go to test/soak; -h lists them.

source "$(dirname "$0")/lib.sh"

need_cluster
build_binaries kube-proxy ./test/soak
exec "$BIN/soak" -duration "${SOAK_DURATION:-2m}" "$@"

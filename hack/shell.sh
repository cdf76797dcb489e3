#!/usr/bin/env bash
# Opens a shell inside a node of a throwaway cluster. MODE picks the proxy mode.

source "$(dirname "$0")/lib.sh"

check_mode "${MODE:-nftables}"
build_binaries kubectl
exec hack/demo.sh -shell

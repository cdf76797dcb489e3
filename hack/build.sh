#!/usr/bin/env bash
# Builds the named binaries, or both products, into _output/bin.

source "$(dirname "$0")/lib.sh"

(($#)) || set -- kube-proxy localhost-nodeport-proxy
build_binaries "$@"
say "Up to date in _output/bin: $*"

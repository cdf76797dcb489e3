#!/usr/bin/env bash
# Runs a command that uses test/cluster, with what the cluster needs on PATH.
#
#   hack/run.sh [-b BINARY]... [-p DEBIAN_PACKAGE]... COMMAND...
#   hack/run.sh -b kube-proxy-stock go test ./test/cluster

source "$(dirname "$0")/lib.sh"

usage="usage: hack/run.sh [-b BINARY]... [-p DEBIAN_PACKAGE]... COMMAND..."
binaries=() packages=()
while getopts b:p: option; do
  case $option in
    b) binaries+=("$OPTARG") ;;
    p) packages+=("$OPTARG") ;;
    *) die "$usage" ;;
  esac
done
shift $((OPTIND - 1))
(($#)) || die "$usage"

need_packages "${packages[@]}"
need_cluster
build_binaries "${binaries[@]}"
exec "$@"

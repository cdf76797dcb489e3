#!/usr/bin/env bash
# Runs every test. A stage that fails does not stop the others.
#
#   hack/test.sh [unit|core|cluster|e2e|node|soak]...

source "$(dirname "$0")/lib.sh"
source hack/lib-e2e.sh
source hack/lib-node.sh

# Prints each package that has tests, and after it all that they import.
tested_packages() {
  go list -f '{{if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}} {{join .Deps " "}} {{join .TestImports " "}} {{join .XTestImports " "}} {{end}}' ./...
}

# These tests start no goroutine, and import much that the race detector would compile anew.
SEQUENTIAL='/(internal/kubeproxy|test/docs)$'

stage_unit() {
  local packages status=0 test=(env CGO_ENABLED=1 go test -race)
  packages=$(tested_packages | awk '!/\/test\/cluster / { print $1 }')
  if ! command -v "$(go env CC)" >/dev/null; then
    skip "the race detector needs a C compiler; install gcc and libc6-dev"
    test=(go test)
  fi
  grep -Ev "$SEQUENTIAL" <<<"$packages" | xargs "${test[@]}" || status=1
  grep -E "$SEQUENTIAL" <<<"$packages" | xargs go test || status=1
  return "$status"
}

# Our packages as each prefix of the patch series has them. Those tests mostly
# wait, so the prefixes run side by side. One test is left to the unit stage: several
# of it at once would run the machine short of memory for sockets.
stage_core() {
  local overlay overlays=$OUTPUT/overlays job jobs=() status=0
  go run ./hack/upstream -overlays "$overlays"
  # Each would otherwise compile what they all import.
  go test -exec true ./pkg/proxy/localhostproxy ./pkg/proxy/localhosthook >/dev/null
  for overlay in "$overlays"/*.json; do
    go test -overlay "$overlay" -skip TestTwoThousandStalledStreams ./pkg/proxy/localhostproxy/... ./pkg/proxy/localhosthook/... 2>&1 |
      sed -u "/matched no packages/d; /no test files/d; s/^/$(basename "$overlay" .json): /" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do
    wait "$job" || status=1
  done
  return "$status"
}

# The tests that start a cluster, other than the two suites.
stage_cluster() {
  local packages
  packages=$(tested_packages | awk '/\/test\/cluster / && $1 !~ /\/test\/(e2e|node)$/ { print $1 }')
  need_e2e
  build_binaries kube-controller-manager kube-scheduler kubectl kubectl-localhost_nodeport
  # Go's test cache cannot see that a binary on PATH has changed.
  # shellcheck disable=SC2086
  go test -count=1 -ldflags=-w $packages
}

stage_e2e() {
  need_e2e
  # The specs that try the packages would otherwise compile while others run.
  (VERSION=v0.0.0-test && source hack/lib-release.sh && build_static "$(go env GOHOSTARCH)" kube-proxy localhost-nodeport-proxy kubectl-localhost_nodeport)
  run_e2e "${MODES[*]}"
}

stage_node() {
  need_node || { skip "$NODE_NEEDS" && return; }
  run_node_suite
}

stage_soak() { SOAK_DURATION=15s hack/soak.sh; }

(($#)) || set -- unit core cluster e2e node soak
for stage in "$@"; do
  declare -F "stage_$stage" >/dev/null || die "unknown stage '$stage'; the stages are: unit core cluster e2e node soak"
done
run_stages stage_ "$@"

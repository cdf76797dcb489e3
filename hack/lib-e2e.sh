# Builds and runs the e2e suite. Source it after lib.sh.
# shellcheck shell=bash

# What the suite needs beyond the cluster itself.
E2E_PACKAGES=(conntrack curl docker-registry containerd dnsmasq-base bind9-dnsutils runc uidmap git skopeo prometheus)
E2E_BINARIES=(kube-proxy kube-proxy-stock localhost-nodeport-proxy rootlesskit image-builder kustomize helm)

# shellcheck source=hack/lib-guest.sh
source hack/lib-guest.sh

need_e2e() {
  need_cluster
  # The specs that need a missing program say so themselves.
  need_packages "${E2E_PACKAGES[@]}" || skip "the specs that need those packages"
  build_binaries "${E2E_BINARIES[@]}"
  build_released localhost-nodeport-proxy || skip "$RELEASED_NEEDS"
  build_suite e2e
}

# run_e2e "MODE..." [FLAG]...: runs the modes side by side, each on a cluster of
# its own, and fails if any of them does. The flags go to the suite.
run_e2e() {
  local mode modes=() failed=()
  local -A jobs
  for mode in $1; do
    rm -f "$JUNIT/$mode.xml"
    if [[ $mode != ipvs ]] || need_ipvs; then
      modes+=("$mode")
    else
      skip "$GUEST_NEEDS"
    fi
  done
  shift
  ((${#modes[@]})) || die "no mode can run here"
  mkdir -p "$JUNIT"
  say "Running the e2e suite: ${modes[*]}"
  for mode in "${modes[@]}"; do
    run_e2e_mode "$mode" "$@" &
    jobs[$mode]=$!
  done
  for mode in "${modes[@]}"; do
    wait "${jobs[$mode]}" || failed+=("$mode")
  done
  say "JUnit reports are in ${JUNIT#"$ROOT"/}"
  ((${#failed[@]} == 0)) || { say "The e2e suite failed in: ${failed[*]}" && return 1; }
}

# The kernel redirect takes the machine's real root, cgroup v2 and Linux 5.14.
can_attach_bpf() {
  [[ $(xargs </proc/self/uid_map) == "0 0 4294967295" && -w $(findmnt -fnt cgroup2 -o TARGET) ]] && ((EUID == 0)) &&
    printf '5.14\n%s\n' "$(uname -r)" | sort -CV
}

run_e2e_mode() (
  local mode=$1 filter=$1
  shift
  # The guest then runs those specs of every mode.
  if ! can_attach_bpf; then
    [[ $mode == ipvs ]] && filter+=" || BPF" || filter+=" && !BPF"
  fi
  local command=(
    "$BIN/e2e.test" -ginkgo.label-filter="$filter" -ginkgo.junit-report="$JUNIT/$mode.xml"
    -ginkgo.fail-on-empty -ginkgo.timeout=30m -ginkgo.no-color "$@"
  )
  [[ $mode != ipvs ]] || command=(with_ipvs "${command[@]}")
  cd test/e2e
  "${command[@]}" </dev/null 2>&1 | sed -u "s/^/[$mode] /"
)

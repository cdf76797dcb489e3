#!/usr/bin/env bash
# Runs the e2e suite on any kube-proxy.
#
#   KUBE_PROXY   a path, kube-proxy-stock or kube-proxy-next; ours if unset
#   ARGS         its arguments, in place of our feature gates
#   NEIGHBOUR    a path, or kube-proxy-next: runs only the add-on's specs, beside that
#   MODE         one or more of nftables, iptables and ipvs; all if unset
#   FOCUS        a regular expression that picks specs by name
#   GINKGO_ARGS  more flags for the suite, such as -ginkgo.v

# lib.sh changes directory, so relative paths are resolved first.
[[ ${KUBE_PROXY:-} != */* ]] || KUBE_PROXY=$(realpath -m "$KUBE_PROXY")
[[ ${NEIGHBOUR:-} != */* ]] || NEIGHBOUR=$(realpath -m "$NEIGHBOUR")

source "$(dirname "$0")/lib.sh"
source hack/lib-e2e.sh
source hack/lib-next.sh

# need_kube_proxy VARIABLE: makes sure that the suite will find the program that it names.
need_kube_proxy() {
  local program=${!1}
  if [[ $program == kube-proxy-next ]]; then
    build_next_kube_proxy
  elif [[ " ${E2E_BINARIES[*]} " != *" $program "* ]]; then
    command -v "$program" >/dev/null || die "$1 '$program' is not an executable file"
  fi
}

MODE=${MODE:-${MODES[*]}}
for mode in $MODE; do
  check_mode "$mode"
done

read -ra flags <<<"${GINKGO_ARGS:-}"
[[ -z ${FOCUS:-} ]] || flags+=(-ginkgo.focus="$FOCUS")
[[ ! -v ARGS ]] || flags+=(-kube-proxy-args="$ARGS")
if [[ -n ${KUBE_PROXY:-} ]]; then
  need_kube_proxy KUBE_PROXY
  flags+=(-kube-proxy="$KUBE_PROXY")
fi
if [[ -n ${NEIGHBOUR:-} ]]; then
  [[ ! -v ARGS ]] || die "ARGS leaves out the add-on's specs, and NEIGHBOUR all others; give one of them"
  need_kube_proxy NEIGHBOUR
  flags+=(-neighbour="$NEIGHBOUR")
fi

need_e2e
run_e2e "$MODE" "${flags[@]}"

#!/usr/bin/env bash
# Runs the e2e suite on any kube-proxy.
#
#   KUBE_PROXY   a path, or kube-proxy-stock; ours if unset
#   ARGS         its arguments, in place of our feature gates
#   MODE         one or more of nftables, iptables and ipvs; all if unset
#   FOCUS        a regular expression that picks specs by name
#   GINKGO_ARGS  more flags for the suite, such as -ginkgo.v

# lib.sh changes directory, so a relative path is resolved first.
[[ ${KUBE_PROXY:-} != */* ]] || KUBE_PROXY=$(realpath -m "$KUBE_PROXY")

source "$(dirname "$0")/lib.sh"
source hack/lib-e2e.sh

MODE=${MODE:-${MODES[*]}}
for mode in $MODE; do
  check_mode "$mode"
done

read -ra flags <<<"${GINKGO_ARGS:-}"
[[ -z ${FOCUS:-} ]] || flags+=(-ginkgo.focus="$FOCUS")
[[ ! -v ARGS ]] || flags+=(-kube-proxy-args="$ARGS")
if [[ -n ${KUBE_PROXY:-} ]]; then
  [[ " ${E2E_BINARIES[*]} " == *" $KUBE_PROXY "* ]] || command -v "$KUBE_PROXY" >/dev/null ||
    die "KUBE_PROXY '$KUBE_PROXY' is not an executable file"
  flags+=(-kube-proxy="$KUBE_PROXY")
fi

need_e2e
run_e2e "$MODE" "${flags[@]}"

# Builds kube-proxy of the next Kubernetes release. Source it after lib.sh.
# shellcheck shell=bash

# build_next_kube_proxy: brings $BIN/kube-proxy-next up to date. Go fetches the
# toolchain that hack/next/go.mod names, and shares no build cache with it, so
# neither "make test" nor "make verify" may come here.
build_next_kube_proxy() {
  mkdir -p "$BIN" "$OUTPUT/locks"
  [[ -e $BIN/kube-proxy-next ]] || say "Building kube-proxy-next (minutes, the first time)"
  flock "$OUTPUT/locks/kube-proxy-next" env GOWORK=off GOTOOLCHAIN=auto go -C hack/next build \
    -ldflags "-w $(ROOT=$ROOT/hack/next version_ldflags)" -o "$BIN/kube-proxy-next" "$(package_of kube-proxy-stock)"
}

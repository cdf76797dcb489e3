# Sourced by every script in hack/. Moves to the root of the checkout, and puts
# what build_binaries and need_packages provide on PATH.
# shellcheck shell=bash

set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
OUTPUT=$ROOT/_output
BIN=$OUTPUT/bin
cd "$ROOT"

say() { echo "==> $*" >&2; }

die() {
  echo "error: $*" >&2
  exit 1
}

# skip REASON: says loudly that something did not run. In CI that is a failure.
skip() {
  [[ ${CI:-} != true ]] || die "$*"
  printf '\n!!! SKIPPED: %s\n\n' "$*" >&2
}

# The core's tests go into Kubernetes, whose own jobs set CI too, and may have no
# user namespaces. So they have a switch of their own.
[[ ${CI:-} != true ]] || export LOCALHOSTPROXY_TEST_REQUIRE_NAMESPACE=1

command -v go >/dev/null || die "Go is not on PATH; see https://go.dev/doc/install"

# Each set of flags compiles Kubernetes anew, which takes minutes. So tests, linters
# and releases share this one, and only the race detector has another. No binary
# keeps DWARF, and vet runs in golangci-lint.
BUILD_FLAGS="-trimpath -gcflags=all=-dwarf=false -vet=off"
GOFLAGS=$(go env GOFLAGS)
[[ $GOFLAGS == *"$BUILD_FLAGS"* ]] || GOFLAGS+=" $BUILD_FLAGS"
export GOFLAGS CGO_ENABLED=0

# shellcheck source=hack/lib-packages.sh
source hack/lib-packages.sh
export PATH=$BIN:$PATH

# Prints the linker flags without which Kubernetes' code calls itself v0.0.0.
version_ldflags() {
  local version major minor package
  version=$(awk '$1 == "k8s.io/kubernetes" { print $2 }' "$ROOT/go.mod")
  IFS=. read -r major minor _ <<<"${version#v}"
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    printf -- '-X %s ' "$package.gitVersion=$version" "$package.gitMajor=$major" "$package.gitMinor=$minor"
  done
}

package_of() {
  case $1 in
    kube-proxy | localhost-nodeport-proxy | kubectl-localhost_nodeport) echo "./cmd/$1" ;;
    kube-proxy-stock) echo k8s.io/kubernetes/cmd/kube-proxy ;;
    kube-apiserver | kube-controller-manager | kube-scheduler | kubelet | kubectl) echo "k8s.io/kubernetes/cmd/$1" ;;
    kustomize) echo sigs.k8s.io/kustomize/kustomize/v5 ;;
    rootlesskit) echo github.com/rootless-containers/rootlesskit/v3/cmd/rootlesskit ;;
    helm) echo helm.sh/helm/v4/cmd/helm ;;
    image-builder) echo ./image ;;
    control-plane) echo ./test/cluster/controlplane ;;
    */*) echo "$1" ;;
    *) die "unknown binary '$1': give a name from package_of in hack/lib.sh, or a Go package" ;;
  esac
}

# build_binaries NAME...: brings each up to date in $BIN. A Go package in place
# of a name gives a binary named for its last element.
build_binaries() {
  local name package go
  mkdir -p "$BIN" "$OUTPUT/locks"
  for name in "$@"; do
    package=$(package_of "$name")
    name=${name##*/}
    [[ -e $BIN/$name ]] || say "Building $name (minutes, if Go has yet to compile Kubernetes; later runs reuse it)"
    # Leaving out DWARF halves the time to link.
    go=(go)
    [[ $name != @(rootlesskit|image-builder) ]] || go=(env GOWORK=off go -C hack/tools)
    flock "$OUTPUT/locks/$name" "${go[@]}" build -ldflags "-w $(version_ldflags)" -o "$BIN/$name" "$package"
  done
}

# The last release. Ours must take over from it, hand back to it, and keep up with its speed.
RELEASED_COMMIT=6ac49cf
RELEASED_NEEDS="the last release is built from commit $RELEASED_COMMIT, which this checkout lacks; use a full clone"

# build_released NAME...: builds each program of that commit, from this repository's
# history, as $BIN/NAME-released. It returns 1 if the checkout lacks the commit.
build_released() {
  local name source=$OUTPUT/released/$RELEASED_COMMIT
  git cat-file -e "$RELEASED_COMMIT^{commit}" 2>/dev/null || return 1
  mkdir -p "$source" "$BIN" "$OUTPUT/locks"
  git archive "$RELEASED_COMMIT" go.mod go.sum cmd internal pkg | tar --extract --directory "$source" || exit
  for name in "$@"; do
    [[ -e $BIN/$name-released ]] || say "Building $name of commit $RELEASED_COMMIT (minutes, the first time)"
    flock "$OUTPUT/locks/$name-released" env GOWORK=off go -C "$source" build -buildvcs=false \
      -ldflags "-w $(ROOT=$source version_ldflags)" -o "$BIN/$name-released" "./cmd/$name" || exit
  done
}

# build_suite NAME: brings test/NAME up to date as $BIN/NAME.test.
build_suite() {
  say "Building the $1 suite"
  flock "$OUTPUT/locks/$1.test" go test -c -ldflags "-w $(version_ldflags)" -o "$BIN/$1.test" "./test/$1"
}

# Provides what test/cluster itself runs, apart from a kube-proxy.
need_cluster() {
  [[ $(uname -s) == Linux ]] || die "the test cluster is made of Linux namespaces; run this on Linux"
  need_packages nftables iptables ipset iproute2 || die "the test cluster cannot run without those packages"
  build_binaries control-plane kube-apiserver
}

MODES=(nftables iptables ipvs)

check_mode() {
  [[ $1 != *" "* && " ${MODES[*]} " == *" $1 "* ]] || die "unknown MODE '$1'; the modes are: ${MODES[*]}"
}

# run_stages PREFIX NAME...: runs the command PREFIX+NAME for each name, even
# after one fails, then lists the failed tests and the results, and exits.
run_stages() {
  local prefix=$1 name started result results=() status=0 log
  shift
  log=$(mktemp)
  # shellcheck disable=SC2064
  trap "rm -f '$log'" EXIT
  trap 'exit 130' INT
  for name in "$@"; do
    say "$name"
    started=$SECONDS
    # Inside an "if" or before "||", the stage would run without errexit.
    set +e
    (set -e && "$prefix$name") 2>&1 | tee -ia "$log"
    case $? in
      0) result=ok ;;
      *) result=FAILED status=1 ;;
    esac
    set -e
    results+=("$(printf '%-7s %4d s  %s' "$result" $((SECONDS - started)) "$name")")
  done
  echo
  # The end of a long log is what gets read, and often all that gets kept.
  grep -aE -- '--- FAIL: |^(\[[a-z]+\] )?(panic|error|fatal error): ' "$log" || true
  printf '%s\n' "${results[@]}"
  exit "$status"
}

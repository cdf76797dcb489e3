#!/usr/bin/env bash
# Installs both binaries, as they are released, in $PREFIX/bin. Without PREFIX
# they go where "go install" would put them.

source "$(dirname "$0")/lib.sh"
source hack/lib-release.sh

directory=${PREFIX:+$PREFIX/bin}
directory=${directory:-$(go env GOBIN)}
directory=${directory:-$(go env GOPATH | cut -d: -f1)/bin}
install -d "$directory" && [[ -w $directory ]] || die "cannot write to $directory; choose another place with PREFIX"

arch=$(go env GOHOSTARCH)
build_static "$arch" kube-proxy localhost-nodeport-proxy
install "$STATIC/$arch"/{kube-proxy,localhost-nodeport-proxy} "$directory"
say "Installed kube-proxy and localhost-nodeport-proxy in $directory"

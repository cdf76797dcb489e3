#!/usr/bin/env bash
# Installs both binaries, as they are released, in $PREFIX/bin. Without PREFIX
# they go where "go install" would put them.

source "$(dirname "$0")/lib.sh"
source hack/lib-release.sh

directory=$(install_directory)
arch=$(go env GOHOSTARCH)
build_static "$arch" kube-proxy localhost-nodeport-proxy
install "$STATIC/$arch"/{kube-proxy,localhost-nodeport-proxy} "$directory"
say "Installed kube-proxy and localhost-nodeport-proxy in $directory"

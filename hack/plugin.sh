#!/usr/bin/env bash
# Installs the kubectl plugin, as it is released, in $PREFIX/bin. Without PREFIX
# it goes where "go install" would put it.

source "$(dirname "$0")/lib.sh"
source hack/lib-release.sh

directory=$(install_directory)
plugin=$(build_plugin "$(go env GOHOSTOS)" "$(go env GOHOSTARCH)")
install "$plugin" "$directory"
say "Installed $PLUGIN in $directory"
[[ :$PATH: == *":$directory:"* ]] || say "kubectl finds it only on PATH: export PATH=\$PATH:$directory"

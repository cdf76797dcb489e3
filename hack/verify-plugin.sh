#!/usr/bin/env bash
# Checks that the kubectl plugin imports no package that is only for Linux, or that needs
# a C compiler. To compile it for the other systems takes minutes, so only "make release" does.

source "$(dirname "$0")/lib.sh"

for system in darwin windows; do
  GOOS=$system go list -deps ./cmd/kubectl-localhost_nodeport >/dev/null
done

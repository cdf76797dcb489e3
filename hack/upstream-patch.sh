#!/usr/bin/env bash
# Writes the patch series for kubernetes/kubernetes to _output/upstream.
# KUBE_ROOT names a checkout to read instead of the pinned version.

# lib.sh changes directory, so a relative KUBE_ROOT is resolved first.
args=(-out _output/upstream)
if [[ -n "${KUBE_ROOT:-}" ]]; then
  [[ "${KUBE_ROOT}" == /* ]] || KUBE_ROOT="${PWD}/${KUBE_ROOT}"
  args+=(-kube-root "${KUBE_ROOT}")
fi
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

# Whoever submits the series answers for it, so it carries their name.
if name=$(git config user.name 2>/dev/null) && email=$(git config user.email); then
  args+=(-author "${name} <${email}>")
fi
go run ./hack/upstream "${args[@]}"

#!/usr/bin/env bash
# Applies the patch series to the pinned Kubernetes and type-checks it, both in
# memory. Then passes traffic through the code that the hooks call.
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

go run ./hack/upstream -check
go test ./hack/upstream/...

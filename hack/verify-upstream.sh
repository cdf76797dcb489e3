#!/usr/bin/env bash
# Applies the patch series to the pinned Kubernetes and type-checks it, both in
# memory. Then passes traffic through the code that the hooks call.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

go run ./hack/upstream -check
go test ./hack/upstream/...

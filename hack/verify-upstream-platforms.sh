#!/usr/bin/env bash
# Compiles the packages that go into Kubernetes for its other platforms, or for
# those named as arguments, such as windows/amd64.
# shellcheck source=hack/lib.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib.sh"

(($# > 0)) || set -- linux/arm64 windows/amd64 darwin/arm64
for platform; do
  # These are the release's settings, so the two share a build cache.
  GOOS="${platform%/*}" GOARCH="${platform#*/}" CGO_ENABLED=0 \
    go build -trimpath ./pkg/proxy/localhostproxy/... ./hack/upstream/localhosthook
  echo "${platform} compiles"
done

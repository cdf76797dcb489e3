#!/usr/bin/env bash
# Packs the add-on's image, for all architectures, as one OCI archive. The
# settings are in lib-release.sh.

source "$(dirname "$0")/lib.sh"
source hack/lib-release.sh

programs=()
for arch in $ARCHES; do
  build_static "$arch" localhost-nodeport-proxy
  programs+=("$arch=$STATIC/$arch/localhost-nodeport-proxy")
done
build_binaries image-builder
image-builder -layout="$STAGE" -version="$VERSION" -created="$SOURCE_DATE_EPOCH" "${programs[@]}"

mkdir -p "$RELEASE"
pack "$STAGE" oci-layout index.json blobs >"$RELEASE/localhost-nodeport-proxy_${VERSION}_oci.tar"
write_checksums

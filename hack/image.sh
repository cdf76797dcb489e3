#!/usr/bin/env bash
# Packs the add-on's image, for all architectures, and writes the manifest that
# names it. The settings are in lib-release.sh, but for:
#
#   KUBE_PROXY_BASE  an archive of the stock kube-proxy image. With it, our
#                    kube-proxy's image is packed too: for ARCHES if that is set,
#                    and else for those that the archive has.

# lib.sh changes directory, so a relative path is resolved first. Not every shell
# expands a tilde in an argument of make.
[[ -z ${KUBE_PROXY_BASE:-} ]] || KUBE_PROXY_BASE=$(realpath -m "${KUBE_PROXY_BASE/#\~\//$HOME/}")
arches_given=${ARCHES:-}

source "$(dirname "$0")/lib.sh"
source hack/lib-release.sh

# pack_image NAME "ARCH..." FILE FLAG...: the flags are image-builder's.
pack_image() {
  local name=$1 arches=$2 file=$3 arch programs=()
  shift 3
  for arch in $arches; do
    build_static "$arch" "$name"
    programs+=("$arch=$STATIC/$arch/$name")
  done
  image-builder "$name" -layout="$STAGE/$file" -version="$VERSION" -created="$SOURCE_DATE_EPOCH" "$@" "${programs[@]}"
  pack "$STAGE/$file" oci-layout index.json blobs >"$RELEASE/$file"
}

build_binaries image-builder

# A bad base is refused before anything takes minutes.
if [[ -n ${KUBE_PROXY_BASE:-} ]]; then
  mkdir "$STAGE/base"
  tar --extract --no-same-owner --file "$KUBE_PROXY_BASE" --directory "$STAGE/base" ||
    die "KUBE_PROXY_BASE '$KUBE_PROXY_BASE' cannot be read as a tar archive"
  # shellcheck disable=SC2086
  base_arches=$(image-builder check-base -base="$STAGE/base" ${arches_given:+-all} $ARCHES) ||
    die "KUBE_PROXY_BASE '$KUBE_PROXY_BASE' will not do; docs/kube-proxy.md says how to save the stock image"
fi

mkdir -p "$RELEASE"
for arch in $ARCHES; do
  build_loader "$arch"
done
pack_image localhost-nodeport-proxy "$ARCHES" "localhost-nodeport-proxy_${VERSION}_oci.tar" -latest
# podman and skopeo take an archive only if it has a single name.
pack_image localhost-nodeport-proxy "$ARCHES" "localhost-nodeport-proxy_${VERSION}_podman.tar"
write_manifests "$STAGE"
cp "$STAGE/$MANIFEST" "$RELEASE"

if [[ -n ${KUBE_PROXY_BASE:-} ]]; then
  pack_image kube-proxy "$base_arches" "kube-proxy_${VERSION}_oci.tar" -base="$STAGE/base"
  say "kube-proxy's image is for: $base_arches. Import it on each node, or push it to a registry that is not at a localhost NodePort."
fi
write_checksums

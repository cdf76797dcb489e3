#!/usr/bin/env bash
# Packs both binaries and the manifests, in a tarball for each architecture, the kubectl
# plugin for each system, and the chart. The settings are in lib-release.sh.

source "$(dirname "$0")/lib.sh"
source hack/lib-release.sh

mkdir -p "$RELEASE"
for arch in $ARCHES; do
  name=localhostproxy_${VERSION}_linux_$arch
  build_static "$arch" kube-proxy localhost-nodeport-proxy
  mkdir "$STAGE/$name"
  cp -R "$STATIC/$arch"/{kube-proxy,localhost-nodeport-proxy} LICENSE "$STAGE/$name"
  write_manifests "$STAGE/$name"
  pack "$STAGE" "$name" | gzip --no-name >"$RELEASE/$name.tar.gz"

  for system in $SYSTEMS; do
    plugin=$(build_plugin "$system" "$arch")
    cp "$plugin" LICENSE "$STAGE"
    pack "$STAGE" "${plugin##*/}" LICENSE | gzip --no-name >"$RELEASE/${PLUGIN}_${VERSION}_${system}_$arch.tar.gz"
  done
done
pack_chart
write_checksums

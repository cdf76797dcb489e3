# Builds what is shipped. Source it after lib.sh.
#
#   VERSION  the name of the release; from git if unset
#   ARCHES   one or both of amd64 and arm64; both if unset
#   RELEASE  where the packages go; _output/release if unset
# shellcheck shell=bash

VERSION=${VERSION:-$(git describe --tags --always --dirty 2>/dev/null || echo devel)}
# It must do as an image tag, and as the build metadata of a semantic version.
[[ $VERSION =~ ^[0-9A-Za-z][0-9A-Za-z-]*(\.[0-9A-Za-z-]+)*$ ]] ||
  die "VERSION '$VERSION' must be letters, digits, hyphens and single dots, such as v1.2.3"

ARCHES=${ARCHES:-amd64 arm64}
for arch in $ARCHES; do
  [[ $arch == amd64 || $arch == arm64 ]] || die "unknown architecture '$arch' in ARCHES; the choices are: amd64 arm64"
done

RELEASE=${RELEASE:-$OUTPUT/release}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 0)}
STATIC=$OUTPUT/static

STAGE=$(mktemp -d)
trap 'rm -rf "$STAGE"' EXIT

# build_static ARCH NAME...: brings each up to date in $STATIC/ARCH. Every
# package is built here, because other flags would compile Kubernetes again.
build_static() {
  local arch=$1 name
  shift
  for name in "$@"; do
    say "Building $name $VERSION for linux/$arch (minutes, the first time)"
    CGO_ENABLED=0 GOOS=linux GOARCH=$arch go build -trimpath -buildvcs=false \
      -ldflags "-s -w -X $(go list -m)/internal/buildinfo.version=$VERSION $(version_ldflags)" \
      -o "$STATIC/$arch/$name" "./cmd/$name"
  done
}

# pack DIRECTORY NAME...: prints a tar archive that depends on the files' names
# and contents alone.
pack() {
  tar --create --format=ustar --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
    --mode=u=rwX,go=rX,a-s --directory "$@"
}

# Lists every package of this version, whichever script made it.
write_checksums() (
  cd "$RELEASE"
  sha256sum -- *_"$VERSION"_*.tar* >"SHA256SUMS_$VERSION"
  say "In ${RELEASE#"$ROOT"/}, with their sums in SHA256SUMS_$VERSION:"
  awk '{ print $2 }' "SHA256SUMS_$VERSION"
)

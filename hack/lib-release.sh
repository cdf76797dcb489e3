# Builds what is shipped. Source it after lib.sh.
#
#   VERSION  the name of the release; from git if unset
#   ARCHES   one or both of amd64 and arm64; both if unset
#   SYSTEMS  those of linux, darwin and windows that get the kubectl plugin; all if unset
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

SYSTEMS=${SYSTEMS:-linux darwin windows}
for system in $SYSTEMS; do
  [[ $system == @(linux|darwin|windows) ]] || die "unknown system '$system' in SYSTEMS; the choices are: linux darwin windows"
done

PLUGIN=kubectl-localhost_nodeport
RELEASE=${RELEASE:-$OUTPUT/release}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 0)}
STATIC=$OUTPUT/static
MANIFEST=localhost-nodeport-proxy_$VERSION.yaml

STAGE=$(mktemp -d)
trap 'rm -rf "$STAGE"' EXIT

# build_command SYSTEM ARCH NAME FILE
build_command() {
  say "Building $3 $VERSION for $1/$2 (minutes, the first time)"
  GOOS=$1 GOARCH=$2 go build -buildvcs=false \
    -ldflags "-s -w -X $(go list -m)/internal/buildinfo.version=$VERSION $(version_ldflags)" -o "$4" "./cmd/$3"
}

# build_static ARCH NAME...: brings each up to date in $STATIC/ARCH.
build_static() {
  local arch=$1 name
  shift
  for name in "$@"; do
    build_command linux "$arch" "$name" "$STATIC/$arch/$name"
  done
}

# build_loader ARCH: brings the two stages of internal/loader up to date in $STATIC/ARCH.
build_loader() {
  GOOS=linux GOARCH=$1 go build -buildvcs=false -ldflags "-s -w -E main.start" -o "$STATIC/$1/join" ./internal/loader/join
  GOOS=linux GOARCH=$1 go build -buildvcs=false -ldflags "-s -w" -o "$STATIC/$1/unpack" ./internal/loader/unpack
}

# build_plugin SYSTEM ARCH: brings the kubectl plugin up to date, and prints its path.
build_plugin() {
  local file
  file=$STATIC/$1-$2/$PLUGIN$(GOOS=$1 go env GOEXE)
  build_command "$1" "$2" "$PLUGIN" "$file" && echo "$file"
}

# Prints where "make install" and "make plugin" put programs.
install_directory() {
  local directory=${PREFIX:+$PREFIX/bin}
  directory=${directory:-$(go env GOBIN)}
  directory=${directory:-$(go env GOPATH | cut -d: -f1)/bin}
  install -d "$directory" && [[ -w $directory ]] || die "cannot write to $directory; choose another place with PREFIX"
  echo "$directory"
}

# write_manifests DIRECTORY: copies deploy/ there, naming this version's image, and
# renders it as the one file $MANIFEST beside the copy.
write_manifests() {
  build_binaries kustomize
  cp -R deploy "$1"
  sed -i "/ image: /s/:latest$/:$VERSION/" "$1/deploy/base/daemonset.yaml"
  kustomize build "$1/deploy" >"$1/$MANIFEST"
}

# Packs the chart as "helm package" would, naming this version's image. A chart's own
# version must be a semantic one.
pack_chart() {
  local name=localhost-nodeport-proxy version=0.0.0+$VERSION number='(0|[1-9][0-9]*)'
  [[ ! $VERSION =~ ^v?$number\.$number\.$number(-.+)?$ ]] || version=${VERSION#v}
  cp -R "charts/$name" "$STAGE"
  sed -i -e '/^#/d' -e "s/^version: .*/version: $version/" -e "s/^appVersion: .*/appVersion: \"$VERSION\"/" "$STAGE/$name/Chart.yaml"
  pack "$STAGE" "$name" | gzip --no-name >"$RELEASE/$name-$VERSION.tgz"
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
  shopt -s nullglob
  sha256sum -- *_"$VERSION"_*.tar* *_"$VERSION".yaml *-"$VERSION".tgz >"SHA256SUMS_$VERSION"
  say "In ${RELEASE#"$ROOT"/}, with their sums in SHA256SUMS_$VERSION:"
  awk '{ print $2 }' "SHA256SUMS_$VERSION"
)

# Builds and runs the suite that has a real node: a kubelet and containerd in a
# QEMU guest. Source it after lib-guest.sh.
# shellcheck shell=bash

NODE_PACKAGES=(containerd runc containernetworking-plugins docker-registry e2fsprogs skopeo)
NODE_NEEDS="the real node needs apt on amd64, with Debian's qemu-system-x86, linux-image-amd64, busybox-static, kmod and: ${NODE_PACKAGES[*]}"
NODE_FILES=$ROOT/test/node/guest

# need_node: prepares for run_node_suite, or returns 1.
need_node() {
  need_guest && need_packages "${NODE_PACKAGES[@]}" || return
  need_cluster || exit
  build_binaries kube-proxy-stock kube-controller-manager kube-scheduler kubelet kubectl kubectl-localhost_nodeport image-builder kustomize helm ./test/node/staller || exit
  build_suite node || exit
}

# run_node_suite: GINKGO_ARGS has more flags for the suite.
run_node_suite() (
  local flags
  read -ra flags <<<"${GINKGO_ARGS:-}"
  # The suite builds releases where no module can be downloaded.
  go list -deps ./cmd/... >/dev/null
  layers=$(mktemp -d "$GUEST/layers.XXXXXX")
  trap 'rm -rf "$layers"' EXIT
  write_layers "$layers"
  mkdir -p "$JUNIT"
  cd test/node
  node.test -layers="$layers" -ginkgo.junit-report="$JUNIT/node.xml" -ginkgo.timeout=30m -ginkgo.no-color -ginkgo.v "${flags[@]}" </dev/null
)

# copy_programs ROOT DIRECTORY PROGRAM...: copies each to ROOT/DIRECTORY, and its
# libraries to where the loader looks under ROOT.
copy_programs() {
  local root=$1 directory=$2 program file
  shift 2
  for program; do
    file=$(command -v "$program")
    install -D "$file" "$root/$directory/${program##*/}"
    libraries_of "$file" | while read -r file; do
      case $file in
        */ld-linux*) install -D "$file" "$root/$file" ;;
        *) install -D -t "$root/usr/lib/x86_64-linux-gnu" "$file" ;;
      esac
    done
  done
}

# write_layers DIRECTORY: the one layer of each image that the suite makes.
write_layers() (
  cd "$1"
  copy_programs busybox bin busybox
  copy_programs registry bin docker-registry
  install -D -m 644 "$NODE_FILES/registry.yaml" registry/etc/registry.yaml
  # What the nftables and iptables modes use of the stock image, in the same places.
  copy_programs kube-proxy usr/sbin nft xtables-nft-multi
  for name in iptables{,-save,-restore}; do
    ln -s xtables-nft-multi "kube-proxy/usr/sbin/$name"
  done
  cp -R "${XTABLES_LIBDIR:-/usr/lib/x86_64-linux-gnu/xtables}" kube-proxy/usr/lib/x86_64-linux-gnu/
  install -D -m 644 "$NODE_FILES/protocols" kube-proxy/etc/protocols
  install -D "$BIN/kube-proxy-stock" kube-proxy/usr/local/bin/kube-proxy
  for name in *; do
    tar --create --owner=0 --group=0 --file "$name.tar" --directory "$name" .
  done
)

# write_node_disk DIRECTORY KUBECONFIG: makes DIRECTORY/disk. runc cannot pivot out
# of an initramfs, nor overlayfs write to 9p, so the node's root is ext4.
write_node_disk() {
  local root=$1/root plugins=$DEBIAN_ROOT/usr/lib/cni
  [[ -d $plugins ]] || plugins=/usr/lib/cni
  cp -R "$NODE_FILES/root" "$root"
  mkdir -p "$root"/{dev,proc,sys,run,tmp,machine,lib/modules,var/log}
  copy_programs "$root" bin busybox
  copy_programs "$root" sbin modprobe
  copy_programs "$root" usr/bin kubelet containerd containerd-shim-runc-v2 ctr runc
  copy_programs "$root" opt/cni/bin "$plugins"/{bridge,host-local,loopback}
  cp "$2" "$root/etc/kubelet/kubeconfig"
  mke2fs -q -t ext4 -O ^has_journal -d "$root" "$1/disk" 4G
  rm -rf "$root"
}

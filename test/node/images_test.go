//go:build linux

package node

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	imagev1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"
)

const (
	releaseDir = checkout + "/_output/release"
	// pauseImage is in guest/root/etc/containerd/config.toml.
	pauseImage = "test.invalid/pause:1"
)

// imageOf returns an image of one layer from hack/lib-node.sh. The layer is not
// compressed, which spares the emulator.
func imageOf(layer string, command ...string) imagev1.Image {
	GinkgoHelper()
	image := must(mutate.ConfigFile(empty.Image, &imagev1.ConfigFile{
		OS: "linux", Architecture: "amd64", RootFS: imagev1.RootFS{Type: "layers"}, Config: imagev1.Config{Cmd: command},
	}))
	content := must(os.ReadFile(filepath.Join(*layers, layer+".tar")))
	return must(mutate.AppendLayers(image, static.NewLayer(content, types.DockerUncompressedLayer)))
}

// save writes an archive as "docker save" would, and returns its path.
func save(image imagev1.Image, tag string) string {
	GinkgoHelper()
	path := filepath.Join(must(os.MkdirTemp("", "image")), "image.tar")
	Expect(tarball.WriteToFile(path, must(name.NewTag(tag)), image)).To(Succeed())
	return path
}

func importImage(ctx context.Context, archive string) {
	GinkgoHelper()
	onNode(ctx, "ctr -n k8s.io images import "+inGuest(archive))
}

func importPause(ctx context.Context) {
	GinkgoHelper()
	importImage(ctx, save(imageOf("busybox", "/bin/busybox", "sleep", "1d"), pauseImage))
}

func imagesOnNode(ctx context.Context) []string {
	GinkgoHelper()
	return strings.Fields(onNode(ctx, "ctr -n k8s.io images list --quiet"))
}

// collectImages fills the disk until the kubelet has deleted those images, with all others that are unused.
func collectImages(ctx context.Context, images ...string) {
	GinkgoHelper()
	onNode(ctx, "fallocate -l $(df -k / | awk 'END { print int($4 - $2 / 10) }')K /filler")
	Eventually(imagesOnNode).WithArguments(ctx).ShouldNot(ContainElement(BeElementOf(images)))
	onNode(ctx, "rm /filler")
}

// awaitDiskSpace returns once the node takes ordinary pods again.
func awaitDiskSpace(ctx context.Context) {
	GinkgoHelper()
	here(ctx, "kubectl wait --for=condition=DiskPressure=false node/node --timeout=3m")
}

// prepareReleases lets the specs run make as the README has it. What that writes
// covers the checkout's own releases in this process's mount namespace alone.
func prepareReleases() {
	GinkgoHelper()
	Expect(os.MkdirAll(releaseDir, 0o755)).To(Succeed())
	Expect(unix.Mount("tmpfs", releaseDir, "tmpfs", 0, "")).To(Succeed())
	for variable, value := range map[string]string{"ARCHES": "amd64", "GOPROXY": "off", "RELEASE": "", "KUBE_PROXY_BASE": "", "MAKEFLAGS": ""} {
		GinkgoT().Setenv(variable, value)
	}
	prefix := GinkgoT().TempDir()
	GinkgoT().Setenv("PREFIX", prefix)
	GinkgoT().Setenv("PATH", prefix+"/bin:"+os.Getenv("PATH"))
}

// released returns the path of a file that "make image" has written.
func released(file string) string {
	GinkgoHelper()
	return must(filepath.Abs(filepath.Join(releaseDir, file)))
}

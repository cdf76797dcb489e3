//go:build linux

package e2e

import (
	"archive/tar"
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	imagev1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	imagetypes "github.com/google/go-containerregistry/pkg/v1/types"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	registryNodePort = 31999
	imageName        = "/test/noise:1"
)

func registrySpecs(f *fixture) {
	Context("with a registry behind NodePort 31999", Ordered, func() {
		var (
			image imagev1.Image
			r     *registry
		)
		size := 100 * mebibyte
		if f.mode == ipvs {
			// Under emulation the whole size takes a minute for each pull.
			size = 8 * mebibyte
		}
		BeforeAll(func(ctx context.Context) {
			needProgram("containerd", "containerd")
			image = testImage(int64(size))
			r = f.startRegistry(ctx, image)
		})

		for _, loopback := range f.loopbacks() {
			if f.mode == ipvs {
				// A pull is slow under emulation, and the spec below makes one in each family.
				break
			}
			It("lets containerd pull 100 MiB through "+loopback.String(), func(ctx context.Context) {
				s := f.addServiceFor(ctx, r.pod, atNodePort(registryNodePort))
				f.settle(ctx)
				f.awaitRegistry(ctx, s.at(loopback))
				f.startContainerd(ctx).pull(s.at(loopback), image)(ctx)
			})
		}

		It("keeps a pull going while the registry's readiness flaps", func(ctx context.Context) {
			s := f.addServiceFor(ctx, r.pod, atNodePort(registryNodePort))
			// Until then, the answer may be that of the last Service with this port.
			f.settle(ctx)
			for _, addr := range f.comparableAddrs(s) {
				f.awaitRegistry(ctx, addr)
				config, layer := must(image.ConfigName()), must(image.Manifest()).Layers[0].Digest
				configGets, layerGets := r.downloads(config), r.downloads(layer)

				stalled, resume := r.stallAfter(ctx, size/10)
				finish := f.startContainerd(ctx).pull(addr, image)
				Eventually(stalled).Should(BeTrue())
				Eventually(r.downloads).WithArguments(config).Should(BeNumerically(">", configGets))
				s.setEndpoints(ctx, r.pod.endpoint().unready())
				f.expectRefused(ctx, "tcp", addr)
				s.setEndpoints(ctx, r.pod.endpoint())
				f.awaitRegistry(ctx, addr)
				resume(ctx)

				finish(ctx)
				// containerd would hide a cut stream by asking for the rest.
				Eventually(r.downloads).WithArguments(layer).Should(Equal(layerGets+1), "requests for the layer")
			}
		})
	})
}

// testImage returns an image with one layer, which holds a file of noise.
func testImage(size int64) imagev1.Image {
	GinkgoHelper()
	var archive bytes.Buffer
	archive.Grow(int(size) + 4096)
	writer := tar.NewWriter(&archive)
	Expect(writer.WriteHeader(&tar.Header{Name: "noise", Mode: 0o644, Size: size})).To(Succeed())
	must(io.Copy(writer, noise(size)))
	Expect(writer.Close()).To(Succeed())

	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, imagetypes.OCIManifestSchema1), imagetypes.OCIConfigJSON)
	base = must(mutate.ConfigFile(base, &imagev1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH, RootFS: imagev1.RootFS{Type: "layers"}}))
	return must(mutate.AppendLayers(base, static.NewLayer(archive.Bytes(), imagetypes.OCIUncompressedLayer)))
}

// registry is docker-registry in a pod, at backendPort.
type registry struct {
	pod     *backend
	process *cluster.Process
}

// startRegistry starts a registry on the remote node that holds image as imageName.
func (f *fixture) startRegistry(ctx context.Context, image imagev1.Image) *registry {
	GinkgoHelper()
	needProgram("docker-registry", "docker-registry")
	dir := GinkgoT().TempDir()
	config := writeFile(dir, "config.yaml", fmt.Sprintf(
		"{version: 0.1, log: {level: error}, storage: {filesystem: {rootdirectory: %q}}, http: {addr: ':%d'}}", dir, backendPort))
	r := &registry{pod: f.addPod(ctx, f.remote)}
	r.process = f.track(must(r.pod.Start(cluster.Command{Path: "docker-registry", Args: []string{"serve", config}})))

	addr := netip.AddrPortFrom(loopback4, backendPort).String()
	Eventually(getPage).WithArguments(ctx, r.pod.Host, "http://"+addr+"/v2/").Should(HaveField("Status", http.StatusOK))
	tag := must(name.NewTag(addr+imageName, name.Insecure))
	Expect(remote.Write(tag, image, remote.WithContext(ctx), remote.WithTransport(r.pod.HTTPClient().Transport))).To(Succeed())
	return r
}

func (f *fixture) awaitRegistry(ctx context.Context, addr netip.AddrPort) {
	GinkgoHelper()
	Eventually(getPage).WithArguments(ctx, f.local.Host, "http://"+addr.String()+"/v2/").Should(HaveField("Status", http.StatusOK))
}

// downloads counts the requests for a blob that have ended.
func (r *registry) downloads(digest imagev1.Hash) int {
	return len(logLines(r.process, `"GET /v2/test/noise/blobs/`+digest.String()))
}

// stallAfter has the pod drop its large packets once it has sent so many bytes
// in them. That holds a download at its middle for as long as a spec needs.
func (r *registry) stallAfter(ctx context.Context, size int) (stalled func() bool, resume func(context.Context)) {
	GinkgoHelper()
	must(r.pod.Run(ctx, "nft", fmt.Sprintf(
		"table inet stall { chain out { type filter hook output priority 0; meta length > 1200 quota over %d bytes counter drop; }; }", size)))
	var once sync.Once
	resume = func(ctx context.Context) {
		once.Do(func() { must(r.pod.Run(ctx, "nft", "delete table inet stall")) })
	}
	DeferCleanup(resume)
	return func() bool {
		return !strings.Contains(must(r.pod.Run(ctx, "nft", "list table inet stall")), "counter packets 0 ")
	}, resume
}

// containerd is a daemon on the local node, with an empty store and no
// settings for TLS or registries.
type containerd struct {
	fixture *fixture
	socket  string
}

func (f *fixture) startContainerd(ctx context.Context) containerd {
	GinkgoHelper()
	needProgram("containerd", "containerd")
	dir := GinkgoT().TempDir()
	c := containerd{f, filepath.Join(dir, "containerd.sock")}
	// The plugins that are off would write outside dir.
	config := writeFile(dir, "config.toml", fmt.Sprintf(`version = 2
root = "%[1]s/root"
state = "%[1]s/state"
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[grpc]
address = %[2]q
`, dir, c.socket))
	process := f.track(must(f.local.Start(cluster.Command{Path: "containerd", Args: []string{"--config", config, "--log-level=warn"}})))
	DeferCleanup(process.Kill)
	Expect(process.Await(ctx, func(context.Context) error {
		_, err := os.Stat(c.socket)
		return err
	})).To(Succeed())
	return c
}

// pull begins to pull imageName. finish waits until the image is unpacked and
// has the digest that was pushed.
func (c containerd) pull(from netip.AddrPort, image imagev1.Image) (finish func(context.Context)) {
	GinkgoHelper()
	process := c.fixture.track(must(c.fixture.local.Start(cluster.Command{
		Path: "ctr", Args: []string{"--address", c.socket, "images", "pull", "--snapshotter=native", from.String() + imageName},
	})))
	DeferCleanup(process.Kill)
	return func(ctx context.Context) {
		GinkgoHelper()
		Eventually(process.Done()).WithTimeout(3 * *patience).Should(BeClosed())
		Expect(exitStatus(ctx, process)).To(BeZero(), "the status of ctr")
		Expect(c.fixture.run(ctx, "ctr", "--address", c.socket, "images", "check", "--snapshotter=native")).To(
			MatchRegexp(`%s +complete \(2/2\) .* true`, must(image.Digest())))
	}
}

func writeFile(dir, name, content string) string {
	GinkgoHelper()
	path := filepath.Join(dir, name)
	Expect(os.WriteFile(path, []byte(content), 0o644)).To(Succeed())
	return path
}

//go:build linux

package node

import (
	"context"
	"regexp"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	kubeproxyconfig "k8s.io/kube-proxy/config/v1alpha1"

	"github.com/localhostproxy/localhostproxy/test/docs"
)

const (
	readme     = checkout + "/README.md"
	operations = checkout + "/docs/operations.md"
)

var versionInOutput = regexp.MustCompile(`([Vv]ersion) [\w.+-]+`)

// expectOutput runs an example of the docs until it prints what they show, whatever the version.
func expectOutput(ctx context.Context, file string, phrases ...string) {
	GinkgoHelper()
	example := must(docs.Find(file, phrases...))
	anyVersion := func(output string) string { return versionInOutput.ReplaceAllString(strings.TrimSpace(output), "$1") }
	Eventually(func() string {
		out, _ := tryHere(ctx, example.Commands)
		return anyVersion(out)
	}).Should(Equal(anyVersion(example.Output)))
}

// readmeSpecs do what a new user does, in each of the two modes that the README sets apart.
func readmeSpecs() {
	It("cannot pull from loopback", func(ctx context.Context) {
		Eventually(warningsAbout).WithArguments(ctx, startPull(ctx)).Should(ContainSubstring("dial tcp %s: connect: connection refused", registryAtLoopback))
	})

	It("pulls once the README's commands have installed the add-on", func(ctx context.Context) {
		GinkgoWriter.Println(here(ctx, must(docs.Find(readme, docs.Install)).Commands))
		oldVersion = here(ctx, "git describe --tags --always --dirty")
		Expect(imagesOnNode(ctx)).NotTo(ContainElement(ContainSubstring(addon)))
		Expect(addonCredentials(ctx)).To(Equal("Uid: 65532 CapPrm: 0000000000000000 NoNewPrivs: 1"))
		expectOutput(ctx, readme, docs.Check)
		expectOutput(ctx, checkout+"/docs/registries.md", "status --port")
		expectOutput(ctx, operations, statusCommand)

		expectPull(ctx)
		expectServing(ctx, oldVersion)
		// The kubelet waits only a second for each ConfigMap, and then tries again.
		Expect(warningsAbout(ctx, onlyPod(ctx).Name)).To(MatchRegexp(`^(MountVolume.SetUp failed for volume "parts" : failed to sync configmap cache: timed out waiting for the condition ?)*$`))
	})

	It("is intercepted beside kubeadm's default mode, and serves after the README's commands for it", func(ctx context.Context) {
		restartKubeProxy(ctx, kubeproxyconfig.KubeProxyConfiguration{})
		expectOutput(ctx, operations, docs.Check)

		here(ctx, must(docs.Find(readme, docs.TurnIPTablesOff)).Commands)
		expectOutput(ctx, readme, docs.Check)
		onNode(ctx, "sysctl -w net.ipv4.conf.all.route_localnet=0")
		Expect(askRegistry(ctx, registryAtLoopback)).To(Succeed())

		restartKubeProxy(ctx, nftablesMode(nil))
		go func() {
			_, err := tryHere(context.WithoutCancel(ctx), "make image VERSION="+newVersion+" KUBE_PROXY_BASE="+stockArchive)
			newVersionBuilt <- err
		}()
	})
}

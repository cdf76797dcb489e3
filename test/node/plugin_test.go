//go:build linux

package node

import (
	"context"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const plugin = "kubectl localhost-nodeport "

func installCommand(version string) string { return plugin + "install --archive " + archiveOf(version) }

// carriedSpecs start from the README's install, and import nothing of the add-on.
func carriedSpecs() {
	It("finishes a slow pull while the plugin upgrades it to the redirect and a low port, neither as root", func(ctx context.Context) {
		Eventually(newVersionBuilt).Should(Receive(Succeed()))
		duringSlowPull(ctx, func() {
			here(ctx, installCommand(newVersion)+" --set kernelRedirect.enabled=true --set publish={localhost:81=default/registry:5000}")
			Expect(addonPods(ctx)).To(HaveLen(1))
			expectHandedOver(ctx)
		})
		expectServing(ctx, newVersion)
		Expect(askRegistry(ctx, "127.0.0.1:81")).To(Succeed())
		Eventually(statusOutput).WithArguments(ctx).Should(MatchRegexp(registryAtLoopback + `.* serving, redirected`))
		Expect(addonCredentials(ctx)).To(Equal("Uid: 65532 CapPrm: 0000008000001400 NoNewPrivs: 1"))
	})

	It("keeps the image that it starts in through a collection, and comes back from a kill", func(ctx context.Context) {
		const unused = "test.invalid/unused:1"
		importImage(ctx, save(imageOf("busybox", "unused"), unused))
		collectImages(ctx, unused)
		Expect(imagesOnNode(ctx)).To(ContainElement(pauseImage))
		killAddon(ctx)
		Eventually(askRegistry).WithArguments(ctx, registryAtLoopback).Should(Succeed())
	})

	It("serves by itself when it is wiped and joins again", func(ctx context.Context) {
		replaceNode(ctx)
		Eventually(tryHere).WithArguments(ctx, plugin+"status --port "+registryPort).Should(HavePrefix("ok      node: version " + newVersion))
		Expect(imagesOnNode(ctx)).NotTo(ContainElement(ContainSubstring(addon)))
		expectPull(ctx)
	})

	It("does not start a version with a changed byte, and says why", func(ctx context.Context) {
		// No pod uses the version that is kept for a rollback, so the kubelet has no copy.
		inUse := here(ctx, "kubectl get -o yaml "+addonDaemonSet)
		configMaps := testCluster.Client.CoreV1().ConfigMaps(metav1.NamespaceSystem)
		var damaged string
		for _, part := range must(configMaps.List(ctx, metav1.ListOptions{LabelSelector: addonLabel})).Items {
			if damaged == "" && !strings.Contains(inUse, part.Name) {
				damaged = part.Name
				part.BinaryData["part"][0]++
				part.ResourceVersion = ""
				Expect(configMaps.Delete(ctx, part.Name, metav1.DeleteOptions{})).To(Succeed())
				must(configMaps.Create(ctx, &part, metav1.CreateOptions{}))
			}
		}
		Expect(damaged).NotTo(BeEmpty())

		serving := onlyPod(ctx)
		here(ctx, "kubectl rollout undo "+addonDaemonSet)
		Eventually(tryHere).WithArguments(ctx, plugin+"status").Should(ContainSubstring("the ConfigMap %s does not match its checksum", damaged))
		Expect(addonPods(ctx)).To(ConsistOf(serving, HaveField("Running", false)))
	})
}

// movingSpecs start from that damaged version, and end with the imported image of the old one.
func movingSpecs() {
	It("finishes a slow pull while it moves to an imported image, and back to a repaired install", func(ctx context.Context) {
		const images = "kubectl get " + addonDaemonSet + " -o jsonpath='{..image}'"
		importImage(ctx, archiveOf(oldVersion))
		duringSlowPull(ctx, func() {
			here(ctx, "kubectl apply -f "+manifestOf(oldVersion)+"; kubectl rollout status "+addonDaemonSet)
			Expect(here(ctx, images)).To(Equal(addonImage + ":" + oldVersion))
			expectHandedOver(ctx)

			Expect(here(ctx, installCommand(oldVersion)+" --reset-values")).To(ContainSubstring("is damaged, and will not be used"))
			Expect(here(ctx, images)).To(Equal(pauseImage + " " + pauseImage))
			expectHandedOver(ctx)
		})
	})

	It("is left with nothing by the plugin's uninstall, and then takes the release's manifest", func(ctx context.Context) {
		here(ctx, plugin+"uninstall")
		Expect(addonPods(ctx)).To(BeEmpty())
		expectNothingLeft(ctx)
		Eventually(onNode).WithArguments(ctx, "find /var/lib/kubelet -name '"+addon+"*'").Should(BeEmpty())
		_, err := tryHere(ctx, plugin+"status")
		Expect(err).To(MatchError(ContainSubstring("node: the add-on is not installed")))

		here(ctx, "kubectl apply -f "+manifestOf(oldVersion))
		expectServing(ctx, oldVersion)
		Expect(warningsAbout(ctx, onlyPod(ctx).Name)).To(BeEmpty())
	})
}

func expectNothingLeft(ctx context.Context) {
	GinkgoHelper()
	const kinds = "all,configmaps,controllerrevisions,secrets,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
	Eventually(here).WithArguments(ctx, "kubectl get -A -o name "+kinds).ShouldNot(ContainSubstring(addon))
	Expect(askRegistry(ctx, registryAtLoopback)).To(MatchError(ContainSubstring("Connection refused")))
}

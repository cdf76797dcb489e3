//go:build linux

package node

import (
	"context"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const (
	helmRelease = " --namespace kube-system " + addon + " "
	// statusCommand is as the docs give it.
	statusCommand = "kubectl -n kube-system exec ds/localhost-nodeport-proxy -- localhost-nodeport-proxy status"
)

// statusOutput ignores the exit status.
func statusOutput(ctx context.Context) string {
	out, _ := tryHere(ctx, statusCommand)
	return out
}

func chartSpecs() {
	upgrade := func(ctx context.Context, version, flags string) {
		GinkgoHelper()
		here(ctx, "helm upgrade --install"+helmRelease+"charts/"+addon+" "+flags)
		expectServing(ctx, version)
	}

	It("is adopted by Helm with no uninstall, and shows its status", func(ctx context.Context) {
		// Having pulled that image, the kubelet no longer admits it under its imported name.
		upgrade(ctx, oldVersion, "--take-ownership --force-conflicts --set podLabels.adopted=yes,image.repository=registry.invalid/"+addon+",image.tag=latest,image.pullPolicy=IfNotPresent")
		expectHandedOver(ctx)
		Expect(here(ctx, statusCommand)).To(MatchRegexp(registryAtLoopback + ` +TCP +default/registry +serving +1 `))
		Eventually(tryHere).WithArguments(ctx, plugin+"status --port "+registryPort).Should(HavePrefix("ok      node: version " + oldVersion))
	})

	It("reports that the alpha's gate rejects its clients, where kubectl describe shows it", func(ctx context.Context) {
		restartKubeProxy(ctx, nftablesMode(map[string]bool{"KubeProxyNFTablesLocalhostNodePorts": true}))
		Eventually(here).WithArguments(ctx, "kubectl describe service registry").Should(ContainSubstring("turn that gate off"))
		out, err := tryHere(ctx, statusCommand)
		Expect(out).To(ContainSubstring("intercepted"))
		Expect(err).To(HaveOccurred())
		Expect(askRegistry(ctx, registryAtLoopback)).To(MatchError(ContainSubstring("Connection refused")))

		By("seeing that the plugin would have told beforehand")
		_, err = tryHere(ctx, installCommand(oldVersion)+" --reset-values")
		Expect(err).To(MatchError(ContainSubstring("set KubeProxyNFTablesLocalhostNodePorts: false under featureGates in config.conf")))
	})

	It("pulls beside those rules once Helm has upgraded it to the kernel redirect", func(ctx context.Context) {
		upgrade(ctx, newVersion, "--force-conflicts --set image.tag="+newVersion+",kernelRedirect.enabled=true --set publish={localhost:8000=default/missing:80}")
		expectHandedOver(ctx)
		Expect(statusOutput(ctx)).To(MatchRegexp(registryAtLoopback + `.* serving, redirected`))
		expectPull(ctx)
		Expect(here(ctx, "kubectl describe node")).To(ContainSubstring("PublishedPortUnavailable"))

		By("asking from pods")
		Expect(askFromPod(ctx, "on-host", `--overrides='{"spec":{"hostNetwork":true}}'`)).To(Equal("{}"))
		Expect(askFromPod(ctx, "plain", "")).To(ContainSubstring("Connection refused"))
	})

	It("does not take its container's own cgroup for the node's", func(ctx context.Context) {
		here(ctx, `kubectl patch `+addonDaemonSet+` --type=json -p '[{"op":"add","path":"/spec/template/spec/containers/0/args/-","value":"--cgroup-root=/sys/fs/cgroup"}]'
			kubectl rollout status `+addonDaemonSet)
		onlyPod(ctx)
		Expect(statusOutput(ctx)).To(ContainSubstring("this container's own cgroup"))
	})

	It("is rolled back and uninstalled by Helm, and leaves nothing", func(ctx context.Context) {
		// The conflict is with the patch above.
		here(ctx, "helm rollback --force-conflicts"+helmRelease+"1; kubectl rollout status "+addonDaemonSet)
		onlyPod(ctx)
		Expect(statusOutput(ctx)).To(And(ContainSubstring("Version %s ", oldVersion), Not(ContainSubstring("redirected"))))
		here(ctx, "helm uninstall --wait"+helmRelease)
		Eventually(addonPods).WithArguments(ctx).Should(BeEmpty())
		expectNothingLeft(ctx)
	})
}

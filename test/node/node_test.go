//go:build linux

package node

import (
	"context"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// newVersion is the release that the specs upgrade to.
const newVersion = "v0.0.0-new"

// oldVersion is the one that the README's commands install.
var oldVersion string

// newVersionBuilt gets the result of that build, which runs while the spec of an idle pod waits.
var newVersionBuilt = make(chan error, 1)

var _ = Describe("A node with stock kube-proxy in nftables mode", Ordered, func() {
	readmeSpecs()
	idleSpecs()
	stalledSpecs()
	carriedSpecs()
	movingSpecs()
	unsyncedSpecs()
	upgradeSpecs()
	rolloutSpecs()
	chartSpecs()
	kubeProxySpecs()
})

func idleSpecs() {
	It("starts no process in an idle pod, and restarts none that stood still as a whole", func(ctx context.Context) {
		pod, commands := onlyPod(ctx), commandsRun(ctx)
		pid, cgroup := addonProcess(ctx)
		By("freezing the container for longer than any probe would wait")
		onNode(ctx, "echo 1 >"+cgroup+"/cgroup.freeze; sleep 35; echo 0 >"+cgroup+"/cgroup.freeze")
		Consistently(askRegistry).WithArguments(ctx, registryAtLoopback).Within(3 * time.Second).Should(Succeed())
		Expect(onNode(ctx, "pidof "+addon)).To(Equal(pid))
		Expect(addonPods(ctx)).To(ConsistOf(pod))
		Expect(commandsRun(ctx)).To(Equal(commands))
	})
}

func unsyncedSpecs() {
	It("keeps the old pod while a new one cannot sync, says why, and restarts neither", func(ctx context.Context) {
		old := onlyPod(ctx)
		here(ctx, "kubectl set env "+addonDaemonSet+" KUBERNETES_SERVICE_HOST=127.0.0.1 KUBERNETES_SERVICE_PORT=1")
		var next addonPod
		Eventually(addonPods).WithArguments(ctx).Should(ContainElement(And(Not(Equal(old)), HaveField("Running", true)), &next))
		Eventually(warningsAbout).WithArguments(ctx, next.Name).Should(ContainSubstring("cannot reach the API server at https://127.0.0.1:1"))
		Expect(addonPods(ctx)).To(ConsistOf(old, addonPod{Name: next.Name, Running: true}))

		here(ctx, "kubectl rollout undo "+addonDaemonSet)
		Eventually(addonPods).WithArguments(ctx).Should(ConsistOf(old))
	})
}

// upgradeSpecs are for an imported image.
func upgradeSpecs() {
	It("comes back from a kill after the next version was imported and then collected", func(ctx context.Context) {
		importImage(ctx, archiveOf(newVersion))
		Expect(imagesOnNode(ctx)).To(ContainElements(addonImage+":"+newVersion, addonImage+":latest"))

		collectImages(ctx, addonImage+":"+newVersion, addonImage+":latest")
		killAddon(ctx)
		expectServing(ctx, oldVersion)
		awaitDiskSpace(ctx)
		// Debian's containerd pins nothing, not even the image that each new pod needs.
		importPause(ctx)
		expectPull(ctx)
	})

	It("keeps the old pod serving, and asks nobody, when an upgrade's image is missing", func(ctx context.Context) {
		onNode(ctx, "touch /run/asked; for port in 80 443; do nc -ll -p $port -e sh -c 'echo asked >>/run/asked' >/dev/null 2>&1 & done")
		old := onlyPod(ctx)
		here(ctx, "kubectl apply -f "+manifestOf(newVersion))
		Eventually(addonPods).WithArguments(ctx).Should(ConsistOf(old, HaveField("Waiting", "ErrImageNeverPull")))
		expectPull(ctx)
		Expect(addonPods(ctx)).To(ContainElement(old))
		Expect(onNode(ctx, "cat /run/asked")).To(BeEmpty())

		By("seeing that a pull of that name would have been heard")
		here(ctx, "kubectl run missing --image-pull-policy=IfNotPresent --image="+addonImage+":"+newVersion)
		Eventually(onNode).WithArguments(ctx, "cat /run/asked").ShouldNot(BeEmpty())
		here(ctx, "kubectl delete pod --now missing")
	})

	It("finishes that upgrade once the image is there, and runs the old version after an undo", func(ctx context.Context) {
		importImage(ctx, archiveOf(newVersion))
		expectServing(ctx, newVersion)
		here(ctx, "kubectl rollout undo "+addonDaemonSet)
		expectServing(ctx, oldVersion)
	})

	It("runs the last image imported under kubectl apply -k deploy", func(ctx context.Context) {
		here(ctx, "kubectl apply -k deploy")
		expectServing(ctx, newVersion)
	})

	It("pulls the add-on under the registry overlay, from where skopeo has copied it", func(ctx context.Context) {
		here(ctx, "skopeo --insecure-policy --tmpdir=$TMPDIR copy --dest-tls-verify=false oci-archive:"+released(addon+"_"+oldVersion+"_podman.tar")+
			" docker://"+registryAtNodeIP+"/"+addon+":latest")
		here(ctx, "kubectl apply -k deploy/registry")
		expectServing(ctx, oldVersion)
	})
}

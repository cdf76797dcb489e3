//go:build linux

package node

import (
	"context"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	addon          = "localhost-nodeport-proxy"
	addonLabel     = "app.kubernetes.io/name=" + addon
	addonImage     = "localhost/" + addon
	addonDaemonSet = "-n kube-system daemonset/" + addon
)

func manifestOf(version string) string { return released(addon + "_" + version + ".yaml") }
func archiveOf(version string) string  { return released(addon + "_" + version + "_oci.tar") }

// addonPod is what the kubelet says of one of the add-on's pods.
type addonPod struct {
	Name     string
	Ready    bool
	Running  bool
	Restarts int
	// Waiting is why the container has not started.
	Waiting string
}

func addonPods(ctx context.Context) []addonPod {
	GinkgoHelper()
	var pods []addonPod
	for _, pod := range must(testCluster.Client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: addonLabel})).Items {
		var status v1.ContainerStatus
		if len(pod.Status.ContainerStatuses) > 0 {
			status = pod.Status.ContainerStatuses[0]
		}
		p := addonPod{Name: pod.Name, Ready: status.Ready, Running: status.State.Running != nil, Restarts: int(status.RestartCount)}
		if waiting := status.State.Waiting; waiting != nil {
			p.Waiting = waiting.Reason
		}
		pods = append(pods, p)
	}
	return pods
}

// onlyPod waits until the add-on has one pod, and that is ready.
func onlyPod(ctx context.Context) addonPod {
	GinkgoHelper()
	Eventually(addonPods).WithArguments(ctx).Should(ConsistOf(HaveField("Ready", true)))
	return addonPods(ctx)[0]
}

// expectServing waits for a rollout to end, and asks the pod's own program for its version.
func expectServing(ctx context.Context, version string) {
	GinkgoHelper()
	here(ctx, "kubectl rollout status "+addonDaemonSet)
	Expect(here(ctx, "kubectl -n kube-system exec "+onlyPod(ctx).Name+" -- "+addon+" --version")).To(Equal(addon + " " + version))
	Eventually(askRegistry).WithArguments(ctx, registryAtLoopback).Should(Succeed())
}

// addonProcess returns the ID of the add-on's one process, and the directory of its cgroup.
func addonProcess(ctx context.Context) (pid, cgroup string) {
	GinkgoHelper()
	pid = onNode(ctx, "pidof "+addon)
	Expect(pid).To(MatchRegexp(`^\d+$`))
	return pid, "/sys/fs/cgroup" + strings.TrimPrefix(onNode(ctx, "cat /proc/"+pid+"/cgroup"), "0::")
}

// addonCredentials returns its user, and what it may do beyond that.
func addonCredentials(ctx context.Context) string {
	GinkgoHelper()
	pid, _ := addonProcess(ctx)
	return onNode(ctx, `awk '/^(Uid|CapPrm|NoNewPrivs):/ { print $1, $2 }' /proc/`+pid+"/status | xargs")
}

// killAddon returns once the kubelet has started it again, in the same pod.
func killAddon(ctx context.Context) {
	GinkgoHelper()
	pod := onlyPod(ctx)
	pid, _ := addonProcess(ctx)
	onNode(ctx, "kill -9 "+pid)
	Eventually(addonPods).WithArguments(ctx).Should(ConsistOf(And(HaveField("Ready", true), HaveField("Restarts", pod.Restarts+1))))
}

// commandsRun returns the kubelet's count of the commands that it has run in
// containers. Only the add-on has a probe.
func commandsRun(ctx context.Context) string {
	GinkgoHelper()
	return here(ctx, `kubectl get --raw /api/v1/nodes/node/proxy/metrics | grep -F 'kubelet_runtime_operations_total{operation_type="exec_sync"}'`)
}

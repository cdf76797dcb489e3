//go:build linux

package node

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

const (
	registryPort  = "31999"
	registryImage = "test.invalid/registry:1"
	// The suite pushes to the node's own address, which kube-proxy's rules serve.
	registryAtNodeIP   = nodeIP + ":" + registryPort
	registryAtLoopback = "127.0.0.1:" + registryPort
)

const registryManifest = `
apiVersion: v1
kind: Pod
metadata:
  name: registry
  labels: {app: registry}
spec:
  # A full disk must not evict it.
  priorityClassName: system-cluster-critical
  containers:
  - {name: registry, image: "` + registryImage + `"}
---
apiVersion: v1
kind: Service
metadata:
  name: registry
spec:
  type: NodePort
  selector: {app: registry}
  ports:
  - {port: 5000, nodePort: ` + registryPort + `}
`

func startRegistry(ctx context.Context) {
	GinkgoHelper()
	importImage(ctx, save(imageOf("registry", "/bin/docker-registry", "serve", "/etc/registry.yaml"), registryImage))
	// A pod is refused until the controller manager has made its ServiceAccount.
	Eventually(testCluster.Apply).WithArguments(ctx, []byte(registryManifest)).Should(Succeed())
	Eventually(askRegistry).WithArguments(ctx, registryAtNodeIP).Should(Succeed())
}

// askRegistry asks from the node, as containerd would.
func askRegistry(ctx context.Context, address string) error {
	_, err := tryOnNode(ctx, "timeout 10 wget -qO- http://"+address+"/v2/")
	return err
}

// askFromPod returns what a new pod gets from the registry's port on its own loopback, or its error.
// It reads the pod's log, because kubectl run --attach loses what is printed while it attaches.
func askFromPod(ctx context.Context, pod, flags string) string {
	GinkgoHelper()
	ask := "/bin/busybox wget -qO- http://" + registryAtLoopback + "/v2/"
	here(ctx, fmt.Sprintf("kubectl run %s %s --restart=Never --image=test.invalid/pause:1 --command -- %s", pod, flags, ask))
	DeferCleanup(here, "kubectl delete pod --now "+pod)
	Eventually(here).WithArguments(ctx, "kubectl get pod -o jsonpath={.status.phase} "+pod).Should(BeElementOf("Succeeded", "Failed"))
	return here(ctx, "kubectl logs "+pod)
}

// startPull pushes an image that the node has never seen, and makes a pod of it.
// The pod prints its own name.
func startPull(ctx context.Context) (pod string) {
	GinkgoHelper()
	pod = "pull-" + strings.ToLower(rand.Text()[:8])
	tag := must(name.NewTag(registryAtNodeIP+"/"+pod, name.Insecure))
	Expect(remote.Write(tag, imageOf("busybox", "/bin/busybox", "echo", pod), remote.WithContext(ctx))).To(Succeed())
	here(ctx, fmt.Sprintf("kubectl run %[1]s --restart=Never --image=%[2]s/%[1]s", pod, registryAtLoopback))
	DeferCleanup(here, "kubectl delete pod --now "+pod)
	return pod
}

// expectPull has the kubelet pull from loopback, at its first try.
func expectPull(ctx context.Context) {
	GinkgoHelper()
	pod := startPull(ctx)
	Eventually(here).WithArguments(ctx, "kubectl get pod --no-headers "+pod).Should(MatchRegexp("Completed|Err"))
	Expect(warningsAbout(ctx, pod)).NotTo(ContainSubstring("pull image"))
	Expect(here(ctx, "kubectl logs "+pod)).To(Equal(pod))
}

func warningsAbout(ctx context.Context, pod string) string {
	GinkgoHelper()
	return here(ctx, "kubectl get events -A -o jsonpath='{.items[*].message}' --field-selector type=Warning,involvedObject.name="+pod)
}

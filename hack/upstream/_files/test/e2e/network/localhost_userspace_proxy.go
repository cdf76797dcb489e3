package network

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/test/e2e/feature"
	"k8s.io/kubernetes/test/e2e/framework"
	e2eendpointslice "k8s.io/kubernetes/test/e2e/framework/endpointslice"
	e2enode "k8s.io/kubernetes/test/e2e/framework/node"
	e2epod "k8s.io/kubernetes/test/e2e/framework/pod"
	e2eoutput "k8s.io/kubernetes/test/e2e/framework/pod/output"
	e2eservice "k8s.io/kubernetes/test/e2e/framework/service"
	e2eskipper "k8s.io/kubernetes/test/e2e/framework/skipper"
	"k8s.io/kubernetes/test/e2e/network/common"
	admissionapi "k8s.io/pod-security-admission/api"
)

var _ = common.SIGDescribe("Userspace localhost NodePorts", feature.LocalhostNodePortUserspaceProxy, framework.WithFeatureGate(features.LocalhostNodePortUserspaceProxy), func() {
	f := framework.NewDefaultFramework("localhost-userspace")
	// The client shares its node's network.
	f.NamespacePodSecurityLevel = admissionapi.LevelPrivileged

	ginkgo.It("should reach a pod on the same node", func(ctx context.Context) {
		node := pickLoopbackTestNodes(ctx, f, 1)[0]
		service := newLoopbackService(ctx, f, node, map[string]string{"near": node})
		service.eventuallyAnswers(ctx, gomega.ConsistOf("near"))
	})

	ginkgo.It("should reach a pod on another node, under either external traffic policy", func(ctx context.Context) {
		nodes := pickLoopbackTestNodes(ctx, f, 2)
		service := newLoopbackService(ctx, f, nodes[0], map[string]string{"far": nodes[1]})
		service.eventuallyAnswers(ctx, gomega.ConsistOf("far"))

		ginkgo.By("making the external policy Local, which leaves the client's node without an endpoint")
		service.update(ctx, func(svc *v1.Service) { svc.Spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal })
		service.keepsAnswering(ctx, "far")
	})

	ginkgo.It("should keep a client on one pod under ClientIP affinity", func(ctx context.Context) {
		node := pickLoopbackTestNodes(ctx, f, 1)[0]
		service := newLoopbackService(ctx, f, node, map[string]string{"one": node, "two": node})

		ginkgo.By("seeing both pods answer without affinity")
		service.eventuallyAnswers(ctx, gomega.ConsistOf("one", "two"))

		ginkgo.By("turning affinity on")
		service.update(ctx, func(svc *v1.Service) { svc.Spec.SessionAffinity = v1.ServiceAffinityClientIP })
		chosen := service.eventuallyAnswers(ctx, gomega.HaveLen(1))[0]
		service.keepsAnswering(ctx, chosen)
	})
})

func pickLoopbackTestNodes(ctx context.Context, f *framework.Framework, count int) []string {
	nodes, err := e2enode.GetBoundedReadySchedulableNodes(ctx, f.ClientSet, count)
	framework.ExpectNoError(err, "listing nodes")
	if len(nodes.Items) < count {
		e2eskipper.Skipf("needs %d schedulable nodes, found %d", count, len(nodes.Items))
	}
	var names []string
	for _, node := range nodes.Items {
		names = append(names, node.Name)
	}
	return names
}

// loopbackService is a NodePort Service as one node sees it on its loopback.
type loopbackService struct {
	jig     *e2eservice.TestJig
	client  *v1.Pod
	address string
}

// newLoopbackService starts a pod that answers with its name for each entry of
// podNodes, and returns when clientNode listens for the Service.
func newLoopbackService(ctx context.Context, f *framework.Framework, clientNode string, podNodes map[string]string) *loopbackService {
	const podPort = 8080
	namespace := f.Namespace.Name
	jig := e2eservice.NewTestJig(f.ClientSet, namespace, "loopback")

	var pods []*v1.Pod
	for name, node := range podNodes {
		pod := e2epod.NewAgnhostPod(namespace, name, nil, nil, nil, "netexec", fmt.Sprintf("--http-port=%d", podPort))
		pod.Labels = jig.Labels
		e2epod.SetNodeAffinity(&pod.Spec, node)
		pods = append(pods, pod)
	}
	client := e2epod.NewExecPodSpec(namespace, "client", true)
	e2epod.SetNodeAffinity(&client.Spec, clientNode)
	e2epod.NewPodClient(f).CreateBatch(ctx, append(pods, client))

	svc, err := jig.CreateTCPService(ctx, func(svc *v1.Service) {
		svc.Spec.Type = v1.ServiceTypeNodePort
		svc.Spec.Ports[0].TargetPort = intstr.FromInt32(podPort)
	})
	framework.ExpectNoError(err, "creating the Service")
	framework.ExpectNoError(e2eendpointslice.WaitForEndpointCount(ctx, f.ClientSet, namespace, svc.Name, len(podNodes)))

	host := "127.0.0.1"
	if svc.Spec.IPFamilies[0] == v1.IPv6Protocol {
		host = "::1"
	}
	s := &loopbackService{jig: jig, client: client, address: net.JoinHostPort(host, strconv.Itoa(int(svc.Spec.Ports[0].NodePort)))}

	// Without this, iptables mode would pass through the kernel with the gate off.
	ginkgo.By("waiting for a socket that listens on " + s.address)
	gomega.Eventually(ctx, func() (string, error) { return s.run("ss -ltn") }).
		WithTimeout(e2eservice.KubeProxyLagTimeout).WithPolling(time.Second).Should(gomega.ContainSubstring(s.address))
	return s
}

func (s *loopbackService) run(command string) (string, error) {
	return e2eoutput.RunHostCmd(s.client.Namespace, s.client.Name, command)
}

func (s *loopbackService) update(ctx context.Context, change func(*v1.Service)) {
	_, err := s.jig.UpdateService(ctx, change)
	framework.ExpectNoError(err, "updating the Service")
}

// answers returns the pods that answered 20 new connections, and an error if any
// of those failed.
func (s *loopbackService) answers() ([]string, error) {
	out, err := s.run(fmt.Sprintf("for i in $(seq 20); do curl -gfsS --max-time 5 'http://%s/hostname' || exit 1; echo; done", s.address))
	return sets.List(sets.New(strings.Fields(out)...)), err
}

func (s *loopbackService) eventuallyAnswers(ctx context.Context, want gomega.OmegaMatcher) (pods []string) {
	ginkgo.GinkgoHelper()
	gomega.Eventually(ctx, func() ([]string, error) {
		var err error
		pods, err = s.answers()
		return pods, err
	}).WithTimeout(e2eservice.KubeProxyLagTimeout).WithPolling(time.Second).Should(want)
	return pods
}

// keepsAnswering watches for much longer than kube-proxy usually takes to see a change.
func (s *loopbackService) keepsAnswering(ctx context.Context, pod string) {
	ginkgo.GinkgoHelper()
	gomega.Consistently(ctx, s.answers).WithTimeout(30 * time.Second).WithPolling(2 * time.Second).Should(gomega.ConsistOf(pod))
}

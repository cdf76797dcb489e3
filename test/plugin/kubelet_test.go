//go:build linux

package plugin

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	utilexec "k8s.io/utils/exec"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/status"
)

// node is how a stand-in behaves.
type node struct {
	arch   string
	labels map[string]string
	images []string
	// report is each pod's answer to "status". Nil means a healthy one.
	report *status.Report
	// later, if it is set, takes the place of report after one answer.
	later *status.Report
	// stuck keeps new pods from starting.
	stuck bool
	// keepsPods never ends one that is deleted.
	keepsPods bool
	// hangs leaves requests unanswered.
	hangs bool
}

// kubelets start and end pods at once, and answer the API server's exec requests.
type kubelets struct {
	server *httptest.Server

	mu    sync.Mutex
	nodes map[string]node
	// gaps has the nodes whose last ready pod was deleted.
	gaps []string
}

func startKubelets(t *testing.T) *kubelets {
	k := &kubelets{nodes: map[string]node{}}
	ctx, cancel := context.WithCancel(context.Background())
	k.server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { k.serveExec(ctx, w, r) }))
	check(k.server.Listener.Close())
	k.server.Listener = must(net.Listen("tcp", testCluster.Gateway().IPv4().String()+":0"))
	k.server.StartTLS()
	var syncing sync.WaitGroup
	syncing.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
			k.syncPods(ctx)
		}
	})
	syncing.Go(func() { k.renewLeases(ctx) })
	t.Cleanup(func() {
		cancel()
		syncing.Wait()
		k.server.Close()
	})
	return k
}

// add registers a node. By default it is amd64, and has the pause image.
func (k *kubelets) add(name string, n node) {
	address := netip.MustParseAddrPort(k.server.Listener.Addr().String())
	object := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{v1.LabelOSStable: "linux", v1.LabelArchStable: "amd64"}},
		Status: v1.NodeStatus{
			Conditions:      []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue, LastHeartbeatTime: metav1.Now()}},
			Addresses:       []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: address.Addr().String()}},
			DaemonEndpoints: v1.NodeDaemonEndpoints{KubeletEndpoint: v1.DaemonEndpoint{Port: int32(address.Port())}},
		},
	}
	check(json.Unmarshal([]byte(`{"cpu": "4", "memory": "8Gi", "pods": "110"}`), &object.Status.Capacity))
	if n.arch != "" {
		object.Labels[v1.LabelArchStable] = n.arch
	}
	for key, value := range n.labels {
		object.Labels[key] = value
	}
	if n.images == nil {
		n.images = []string{pause}
	}
	for _, image := range n.images {
		object.Status.Images = append(object.Status.Images, v1.ContainerImage{Names: []string{image}})
	}
	k.set(name, n)
	must(testCluster.Client.CoreV1().Nodes().Create(context.Background(), object, metav1.CreateOptions{}))
}

// set changes how a node behaves.
func (k *kubelets) set(name string, n node) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.nodes[name] = n
}

// silence stops a node's kubelet, and reports that as the controller would after a minute.
func (k *kubelets) silence(f *fixture, name string) {
	k.mu.Lock()
	delete(k.nodes, name)
	k.mu.Unlock()
	f.run("kubectl patch node " + name + ` --subresource=status -p '{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}'`)
}

func (k *kubelets) get(name string) (node, bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	n, found := k.nodes[name]
	return n, found
}

func (k *kubelets) nodesLeftWithoutPod() []string {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.gaps
}

// renewLeases keeps the nodes ready in a test that is slow.
func (k *kubelets) renewLeases(ctx context.Context) {
	leases := testCluster.Client.CoordinationV1().Leases(v1.NamespaceNodeLease)
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(10 * time.Second):
		}
		for _, object := range must(testCluster.Client.CoreV1().Nodes().List(context.Background(), metav1.ListOptions{})).Items {
			lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: object.Name}, Spec: coordinationv1.LeaseSpec{RenewTime: new(metav1.NowMicro())}}
			_ = leases.Delete(ctx, lease.Name, metav1.DeleteOptions{})
			_, _ = leases.Create(ctx, lease, metav1.CreateOptions{})
		}
	}
}

// syncPods leaves what fails to the next round.
func (k *kubelets) syncPods(ctx context.Context) {
	list, err := testCluster.Client.CoreV1().Pods("").List(ctx, fleet.Ours)
	if err != nil {
		return
	}
	served := map[string]bool{}
	for _, pod := range list.Items {
		served[pod.Spec.NodeName] = served[pod.Spec.NodeName] || fleet.Ready(pod)
	}
	for _, pod := range list.Items {
		pods := testCluster.Client.CoreV1().Pods(pod.Namespace)
		switch n, found := k.get(pod.Spec.NodeName); {
		case !found:
		case pod.DeletionTimestamp != nil && n.keepsPods:
		case pod.DeletionTimestamp != nil:
			if pod.Status.Phase == v1.PodRunning && !served[pod.Spec.NodeName] {
				k.mu.Lock()
				k.gaps = append(k.gaps, pod.Spec.NodeName)
				k.mu.Unlock()
			}
			_ = pods.Delete(ctx, pod.Name, *metav1.NewDeleteOptions(0))
		case pod.Status.Phase != v1.PodRunning:
			pod.Status = podStatus(n.stuck)
			_, _ = pods.UpdateStatus(ctx, &pod, metav1.UpdateOptions{})
		}
	}
}

func podStatus(stuck bool) v1.PodStatus {
	if stuck {
		waiting := &v1.ContainerStateWaiting{Reason: "CreateContainerError", Message: "no space left\n\x1b[2Jon device"}
		return v1.PodStatus{Phase: v1.PodPending, ContainerStatuses: []v1.ContainerStatus{{Name: "proxy", State: v1.ContainerState{Waiting: waiting}}}}
	}
	return v1.PodStatus{
		Phase:             v1.PodRunning,
		Conditions:        []v1.PodCondition{{Type: v1.PodReady, Status: v1.ConditionTrue, LastTransitionTime: metav1.Now()}},
		ContainerStatuses: []v1.ContainerStatus{{Name: "proxy", Ready: true, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}},
	}
}

// serveExec serves /exec/NAMESPACE/POD/CONTAINER.
func (k *kubelets) serveExec(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	path := strings.Split(r.URL.Path, "/")
	pod, err := testCluster.Client.CoreV1().Pods(path[2]).Get(ctx, path[3], metav1.GetOptions{})
	if err != nil {
		http.Error(w, err.Error(), http.StatusNotFound)
		return
	}
	n, _ := k.get(pod.Spec.NodeName)
	if n.hangs {
		<-ctx.Done()
		return
	}
	if n.later != nil {
		next := n
		next.report, next.later = n.later, nil
		k.set(pod.Spec.NodeName, next)
	}
	remotecommand.ServeExec(w, r, n, pod.Name, "", path[4], nil, must(remotecommand.NewOptions(r)), time.Minute, time.Minute, remotecommand.SupportedStreamingProtocols)
}

// ExecInContainer answers as the add-on's "status -o json" does.
func (n node) ExecInContainer(_ context.Context, _, _, _ string, _ []string, _ io.Reader, out, _ io.WriteCloser, _ bool, _ <-chan remotecommand.TerminalSize, _ time.Duration) error {
	report := reportOf()
	if n.report != nil {
		report = n.report
	}
	if err := json.NewEncoder(out).Encode(report); err != nil {
		return err
	}
	if err := report.Verdict(); err != nil {
		return utilexec.CodeExitError{Err: err, Code: 1}
	}
	return nil
}

// reportOf has a registry that serves, beside the ports given.
func reportOf(ports ...status.Port) *status.Report {
	registry := status.Port{Address: netip.MustParseAddrPort("127.0.0.1:31999"), Protocol: v1.ProtocolTCP, Service: "zarf/registry", State: "serving"}
	return &status.Report{Version: "v1", Synced: true, Ports: append(ports, registry)}
}

//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const daemonManifest = "../../deploy/examples/node-local-daemon.yaml"

var _ = describeModes("the example of a node-local daemon", nativeModes, func(mode string) {
	It("takes each node's StatsD packets to that node's daemon only", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		Expect(testCluster.Apply(ctx, must(os.ReadFile(daemonManifest)))).To(Succeed())
		daemonSets := testCluster.Client.AppsV1().DaemonSets(metav1.NamespaceDefault)
		DeferCleanup(daemonSets.Delete, "statsd", metav1.DeleteOptions{})
		s := &service{Service: must(services().Get(ctx, "statsd", metav1.GetOptions{})), fixture: f}
		DeferCleanup(s.delete)
		template := must(daemonSets.Get(ctx, "statsd", metav1.GetOptions{})).Spec.Template

		nodes := []*cluster.Node{f.local, f.remote}
		daemons := map[*cluster.Node]net.PacketConn{}
		for _, node := range nodes {
			daemons[node] = f.addDaemon(ctx, node, template)
		}
		f.startOnBothNodes(ctx, f.underTest(), f.underTest())

		for _, node := range nodes {
			Eventually(func() (string, error) {
				sendMetric(ctx, node, s, "hello")
				return receive(daemons[node], slowness*100*time.Millisecond)
			}).Should(Equal("hello:1|c"))
		}
		for i := range 20 {
			for _, node := range nodes {
				name := fmt.Sprint(node.Name, ".", i)
				sendMetric(ctx, node, s, name)
				// A greeting may have come late.
				Eventually(receive).WithArguments(daemons[node], attemptTimeout()).Should(Equal(name + ":1|c"))
			}
		}
	})
})

// addDaemon does a DaemonSet's part on one node, and returns the pod's socket.
func (f *fixture) addDaemon(ctx context.Context, node *cluster.Node, template v1.PodTemplateSpec) net.PacketConn {
	GinkgoHelper()
	ports := template.Spec.Containers[0].Ports
	pod := f.addPod(ctx, node, labelled(template.Labels), func(config *cluster.PodConfig) { config.Ports = ports })
	return closeLater(must(pod.ListenPacket("udp", fmt.Sprint(":", ports[0].ContainerPort))))
}

// sendMetric sends one counter from a new socket, and expects no reply.
func sendMetric(ctx context.Context, from *cluster.Node, s *service, name string) {
	GinkgoHelper()
	conn := must(from.Dial(ctx, "udp", s.addr().String()))
	must(fmt.Fprintf(conn, "%s:1|c", name))
	Expect(conn.Close()).To(Succeed())
}

func receive(conn net.PacketConn, timeout time.Duration) (string, error) {
	if err := conn.SetReadDeadline(time.Now().Add(timeout)); err != nil {
		return "", err
	}
	buffer := make([]byte, 256)
	n, _, err := conn.ReadFrom(buffer)
	return string(buffer[:n]), err
}

//go:build linux

package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("add-on's kernel redirect in a rollout", []string{nftables}, func(mode string) {
	var (
		f   redirectFixture
		pod *backend
	)
	BeforeEach(func(ctx context.Context) {
		f = newRedirectFixture(ctx, mode)
		pod = f.addBackend(ctx, f.remote)
	})
	keepAsking := func(ctx context.Context, addrs []netip.AddrPort) (finish func() error) {
		return repeat(ctx, time.Millisecond, func() error {
			_, err := ask(ctx, f.local.Host, "tcp", addrs[rand.N(len(addrs))])
			return err
		})
	}

	// No new pod has the time to check so many by itself.
	DescribeTable("refuses no client beside reject rules", func(ctx context.Context, answering, silent int) {
		healthy := f.addPorts(ctx, pod, cluster.IPv4Only, 30000, answering)
		f.addPorts(ctx, f.addSilentPod(ctx), cluster.IPv4Only, 30000+answering, silent)
		f.besideRejectRules(ctx)
		addon := f.start(ctx, noDrain)
		Eventually(f.series(ctx, "redirected_ports")).WithTimeout(4 * *patience).Should(BeEquivalentTo(len(healthy)))

		finish := keepAsking(ctx, healthy)
		for range 3 {
			addon = addon.handOverTo(ctx, f.start(ctx, noDrain))
			for _, addr := range healthy {
				Expect(ask(ctx, f.local.Host, "tcp", addr)).To(Equal(pod.Name))
			}
		}
		Expect(finish()).To(Succeed())
	},
		Entry("with hundreds of ports that answer and hundreds that do not", 300, 300),
		Entry("with every NodePort in use", 2768, 0),
	)

	It("refuses no client beside reject rules when it takes over from the last release, or hands back", func(ctx context.Context) {
		s := f.addServiceFor(ctx, pod)
		f.besideRejectRules(ctx)
		startReleased := func() *addonPod {
			released := f.newPod(ctx, noDrain)
			released.command.Path = needRelease()
			return released.start().awaitReady(ctx)
		}
		addon := startReleased()
		f.awaitRedirected(ctx, 2)
		finish := keepAsking(ctx, s.addrs())
		addon = addon.handOverTo(ctx, f.start(ctx, noDrain))
		f.awaitRedirected(ctx, 2)
		addon.handOverTo(ctx, startReleased())
		f.awaitRedirected(ctx, 2)
		Expect(finish()).To(Succeed())
	})

	It("sends no client to the Service that a port has left, though only the new pod has seen that", func(ctx context.Context) {
		old := f.addServiceFor(ctx, pod, inStack(cluster.IPv4Only))
		moving := old.addr()
		f.addonBesideStock(ctx)
		// This marks the old pod's connection to the API server.
		f.run(ctx, "nft", fmt.Sprintf(`add table inet blind
			add chain inet blind in { type filter hook input priority 0; }
			add chain inet blind out { type filter hook output priority 0; }
			add rule inet blind out meta skuid %d tcp dport %d ct mark set 1`, addonDeploy(ctx).uid(), cluster.APIServerAddress(f.stack).Port()))
		addon := f.start(ctx, noDrain)
		f.awaitRedirected(ctx, 1)
		f.run(ctx, "nft", "flush chain inet blind out")
		next := f.start(ctx, noDrain)

		f.run(ctx, "nft", "add rule inet blind in ct mark 1 drop")
		old.update(ctx, atNodePort(uniqueNodePort()))
		newPod := f.addBackend(ctx, f.remote)
		moved := f.addServiceFor(ctx, newPod, inStack(cluster.IPv4Only), atNodePort(int32(moving.Port())))
		Eventually(next.tcpPort(ctx, moving)).Should(HaveField("Service", "default/"+moved.Name+":tcp"))
		f.awaitMarker(ctx, f.atNodeIPs)
		Expect(addon.tcpPort(ctx, moving)()).To(And(HaveField("Service", "default/"+old.Name+":tcp"), HaveField("Redirected", true)))

		Expect(addon.Signal(syscall.SIGTERM)).To(Succeed())
		Eventually(logLines).WithArguments(next.Process, "Took over").WithPolling(time.Millisecond).Should(HaveLen(1))
		Expect(f.answers(ctx, "tcp", moving, 50)).To(HaveEach(newPod.Name))
	})
}, own, needsBPF)

//go:build linux

package e2e

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// expectServedByUs waits until each of a Service's loopback addresses answers
// through our sockets, and not through a rule.
func (f *fixture) expectServedByUs(ctx context.Context, s *service, pod *backend) {
	GinkgoHelper()
	for i, addr := range s.addrs() {
		connected := f.metric(ctx, "connections_total", "result=connected", "protocol=TCP", "ip_family="+string(s.Spec.IPFamilies[i]))
		before := must(connected())
		Eventually(func(g Gomega) {
			g.Expect(ask(ctx, f.local.Host, "tcp", addr)).To(Equal(pod.Name))
			g.Expect(connected()).To(BeNumerically(">", before), "connections that the proxy has counted")
		}).Should(Succeed())
	}
}

var _ = describeModes("the gate's life", allModes, func(mode string) {
	var (
		f   *fixture
		pod *backend
		s   *service
	)
	BeforeEach(func(ctx context.Context) {
		f = newFixture(ctx, mode, stackForRestarts(mode))
		pod = f.addBackend(ctx, f.remote)
		s = f.addServiceFor(ctx, pod)
	})
	expectNodeIPsServed := func(ctx context.Context) {
		GinkgoHelper()
		f.expectAnswer(ctx, "tcp", pod, f.atNodeIPs(s)...)
	}

	It("goes off, on, off and on over the same kernel state", func(ctx context.Context) {
		for range 2 {
			By("running with the gate off")
			f.startKubeProxy(ctx, f.ours())
			expectNodeIPsServed(ctx)
			Expect(f.sockets(ctx, s.nodePort())).To(BeEmpty())
			Expect(must(f.local.Metrics(ctx, f.metricsAddress))).NotTo(HaveKey(metricPrefix + "connections_total"))
			if mode == iptables {
				f.expectAnswer(ctx, "tcp", pod, s.at(loopback4))
				f.expectRefused(ctx, "tcp", s.at(loopback6))
				Expect(f.local.Rules(ctx)).NotTo(ContainSubstring(ourRuleComment))
			} else {
				f.expectRefused(ctx, "tcp", s.addrs()...)
			}
			f.stopProxy(ctx)

			By("running with the gate on")
			f.startProxy(ctx)
			f.expectServedByUs(ctx, s, pod)
			f.stopProxy(ctx)
			expectNodeIPsServed(ctx)
		}
	})

	It("serves after a switch from another mode, and after the switch back", func(ctx context.Context) {
		other := map[string]string{nftables: iptables, iptables: nftables, ipvs: nftables}[mode]
		traces := map[string]string{nftables: "table ip kube-proxy", iptables: "KUBE-SVC-", ipvs: asInIPVS(s.at(f.local.IPv4()))}
		for _, step := range [][2]string{{other, mode}, {mode, other}, {other, mode}} {
			f.mode = step[0]
			f.startProxy(ctx)
			f.expectServedByUs(ctx, s, pod)
			expectNodeIPsServed(ctx)
			rules := f.local.Rules(ctx)
			Expect(strings.Contains(rules, traces[step[0]])).To(BeTrue(), "the rules of %s are there", step[0])
			Expect(strings.Contains(rules, traces[step[1]])).To(BeFalse(), "the rules of %s are there", step[1])
			f.stopProxy(ctx)
		}
	})

	if mode == ipvs {
		It("serves behind the rule against other programs that iptables mode has left", func(ctx context.Context) {
			for _, f.mode = range []string{iptables, ipvs} {
				f.startProxy(ctx)
				f.expectServedByUs(ctx, s, pod)
				Expect(f.local.Rules(ctx)).To(ContainSubstring("only kube-proxy may answer"))
				f.stopProxy(ctx)
			}
		})
	}

	// The first spec starts over Kubernetes' code in the same mode, too.
	for name, stock := range map[string]cluster.KubeProxy{
		"iptables mode":      {Mode: iptables},
		"its nftables alpha": {Mode: nftables, Args: listOf("primary,localhost", "--feature-gates="+alphaGate+"=true")},
	} {
		if mode == ipvs && stock.Mode == nftables {
			// The alpha's rules go with the rest of the table, as in the switch above.
			continue
		}
		It("serves over what stock kube-proxy left in "+name, func(ctx context.Context) {
			stock.Binary = cluster.StockKubeProxy
			f.startKubeProxy(ctx, stock)
			f.expectAnswer(ctx, "tcp", pod, s.at(loopback4))
			f.stopProxy(ctx)
			left := must(f.local.Sysctl(routeLocalnet))

			f.startProxy(ctx)
			f.expectServedByUs(ctx, s, pod)
			expectNodeIPsServed(ctx)
			Expect(f.local.Sysctl(routeLocalnet)).To(Equal(left))
			Expect(logLines(f.proxy, routeLocalnet+"=0")).To(HaveLen(map[string]int{"1": 1}[left]))
		})
	}
}, own)

var _ = describeModes("a server that listens on loopback only", []string{iptables}, func(mode string) {
	It("stays out of a neighbour's reach, also while route_localnet is left on", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		private := netip.AddrPortFrom(loopback4, backendPort)
		answerAs(f.local.Host, private.String(), "private")
		neighbour := f.addNeighbour(ctx)
		Expect(neighbour.SetSysctl(routeLocalnet, "1")).To(Succeed())
		must(neighbour.Run(ctx, "ip", "address", "flush", "dev", "lo"))
		must(neighbour.Run(ctx, "ip", "route", "add", loopback4.String(), "via", f.local.IPv4().String()))
		expectOutOfReach := func() {
			GinkgoHelper()
			ctx, cancel := context.WithTimeout(ctx, time.Second)
			defer cancel()
			Expect(ask(ctx, neighbour, "tcp", private)).Error().To(MatchError(ContainSubstring("timeout")))
		}

		f.startProxy(ctx)
		expectOutOfReach()
		f.stopProxy(ctx)

		By("showing that the sysctl, unguarded, lets the neighbour in")
		Expect(f.local.SetSysctl(routeLocalnet, "1")).To(Succeed())
		f.run(ctx, "iptables", "-w", "-F")
		Eventually(ask).WithArguments(ctx, neighbour, "tcp", private).Should(Equal("private"))

		f.startProxy(ctx)
		expectOutOfReach()
		Expect(f.local.Sysctl(routeLocalnet)).To(Equal("1"))
		Expect(slices.DeleteFunc(f.ruleLines(ctx), func(line string) bool { return !strings.Contains(line, guardComment) })).To(HaveLen(1))
	})
}, own)

//go:build linux

package e2e

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/types"
	v1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// selfCheckBound is how soon a fault, and its end, must be reported.
const selfCheckBound = 30 * time.Second

var _ = describeModes("add-on's self-check", allModes, func(mode string) {
	It("reports nothing where nothing is wrong, though a rule masquerades loopback and some pods are dead, and reaches no pod", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addPod(ctx, f.remote)
		var clients atomic.Int64
		listener, packets := pod.listen(), closeLater(must(pod.ListenPacket("udp", fmt.Sprint(":", backendPort))))
		go func() { _, _ = listener.Accept(); clients.Add(1) }()
		go func() { _, _, _ = packets.ReadFrom(make([]byte, 1)); clients.Add(1) }()
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		silent := f.addPod(ctx, f.remote)
		mute(silent.listen())
		f.addServiceFor(ctx, silent)
		f.addServiceFor(ctx, f.addPod(ctx, f.remote))
		f.addonBesideStock(ctx)
		f.run(ctx, "nft", fmt.Sprintf(`add table inet checks; add chain inet checks in { type filter hook input priority 0; };
			add rule inet checks in udp dport %d counter`, s.nodePort()))
		for _, program := range []string{"iptables", "ip6tables"} {
			for _, protocol := range []string{"tcp", "udp"} {
				f.run(ctx, program, "-w", "-t", "nat", "-A", "POSTROUTING", "-o", "lo", "-p", protocol, "--dport", fmt.Sprint(s.nodePort()), "-j", "MASQUERADE", "--random")
			}
		}
		addon := f.addonStart(ctx, addonUDP)

		By("waiting for the second round, which would confirm a fault")
		Eventually(f.run).WithArguments(ctx, "nft", "list", "table", "inet", "checks").WithPolling(time.Second).Should(MatchRegexp("packets [4-9] "))
		Consistently(addon.status, 4*time.Second, time.Second).WithContext(ctx).Should(HaveField("Ports", ConsistOf(slices.Concat(
			slices.Repeat([]types.GomegaMatcher{inState("serving")}, 4), slices.Repeat([]types.GomegaMatcher{inState("endpoints_failing")}, 4)))))
		Expect(regexp.MustCompile(`(?m)^E\d.*`).FindAllString(addon.Log(), -1)).To(HaveEach(ContainSubstring("No endpoint of a Service answers")))
		Expect(f.metric(ctx, "connections_total")()).To(BeZero())
		Expect(clients.Load()).To(BeZero())

		f.dial(ctx, "tcp", s.addr())
		Eventually(clients.Load).Should(BeEquivalentTo(1), "a real client gets through")
	})
}, own)

var _ = describeModes("add-on's self-check", []string{nftables}, func(string) {
	It("says that it is checking until it knows of a rule that was there before it", func(ctx context.Context) {
		f := newFixture(ctx, nftables, cluster.IPv4Only)
		s := f.addServiceFor(ctx, f.addBackend(ctx, f.remote))
		f.run(ctx, "iptables", "-w", "-A", "INPUT", "-p", "tcp", "--dport", fmt.Sprint(s.nodePort()), "-j", "DROP")
		addon := f.addonStart(ctx)
		var status addonStatus
		Eventually(func() bool {
			status = addon.status(ctx)
			return status.Checking
		}, selfCheckBound, time.Second).Should(BeFalse())
		Expect(status.Ports).To(ConsistOf(inState("intercepted")))
	})

	It("reports each way in which rules keep clients from it, with the fix, and then its end", func(ctx context.Context) {
		home := newFixture(ctx, nftables, cluster.DualStack)
		good := home.addPod(ctx, home.remote)
		accepted := &countingListener{Listener: good.listen()}
		go greetConnections(accepted, good.Name+"\n")
		go greetDatagrams(closeLater(must(good.ListenPacket("udp", fmt.Sprint(":", backendPort)))), good.Name+"\n")
		s, local := home.addService(ctx, alsoOver(v1.ProtocolUDP)), home.addServiceFor(ctx, good, externalLocal, inStack(cluster.IPv4Only))
		s.setEndpoints(ctx, good.endpoint(), home.addPod(ctx, home.remote).endpoint())
		feature := home.stockFeature(ctx)
		tcp4, tcp6, udp4, udp6 := "TCP "+s.at(loopback4).String(), "TCP "+s.at(loopback6).String(), "UDP "+s.at(loopback4).String(), "UDP "+s.at(loopback6).String()
		localTCP := "TCP " + local.addr().String()
		stock := func(mode string, args ...string) func(*fixture) {
			return func(f *fixture) {
				f.startKubeProxy(ctx, cluster.KubeProxy{Binary: cluster.StockKubeProxy, Mode: mode, Args: args})
			}
		}

		// The cases wait side by side, each on a node of its own.
		type faultCase struct {
			cause   func(*fixture)
			sockets []string
			fix     string
			addon   *addonPod
			since   time.Time
		}
		cases := []faultCase{
			{cause: stock(iptables), sockets: []string{tcp4, udp4, localTCP}, fix: "iptables.localhostNodePorts: false"},
			{cause: stock(iptables, "--iptables-localhost-nodeports=false"), sockets: []string{localTCP}, fix: "set that policy to Cluster"},
			{cause: stock(nftables, append(feature.on, "--nodeport-addresses=primary,localhost")...), sockets: []string{udp4, udp6}, fix: feature.fix},
			{cause: func(f *fixture) {
				stock(nftables)(f)
				for _, protocol := range []string{"tcp", "udp"} {
					f.run(ctx, "ip6tables", "-w", "-A", "INPUT", "-p", protocol, "--dport", fmt.Sprint(s.nodePort()), "-j", "DROP")
				}
			}, sockets: []string{tcp6, udp6}, fix: "accept the port on loopback"},
		}
		if feature.alpha {
			cases = append(cases, faultCase{cause: stock(nftables, feature.on...), sockets: []string{tcp4, tcp6, udp4, udp6, localTCP}, fix: feature.fix})
		}
		for i := range cases {
			c, f := &cases[i], newFixture(ctx, nftables, cluster.DualStack)
			c.addon = f.addonStart(ctx, addonUDP)
			c.cause(f)
			c.since = time.Now()
		}
		intercepted := func(addon *addonPod) (sockets []string) {
			for _, port := range addon.status(ctx).Ports {
				if port.State == "intercepted" {
					sockets = append(sockets, port.Protocol+" "+port.Address.String())
				}
			}
			return sockets
		}
		gauge := func(f *fixture) float64 {
			return must(f.local.Metrics(ctx, addonMetricsAddress)).Sum(metricPrefix+"unserved_ports", "reason=intercepted")
		}
		for _, c := range cases {
			f := c.addon.f
			Eventually(intercepted, time.Until(c.since.Add(selfCheckBound)), time.Second).WithArguments(c.addon).Should(ConsistOf(c.sockets), c.fix)
			Eventually(gauge).WithArguments(f).Should(BeEquivalentTo(len(c.sockets)))
			status := c.addon.status(ctx)
			Expect(status.Exit).To(Equal(1))
			for _, port := range status.Ports {
				if port.State == "intercepted" {
					Expect(port.Fix).To(And(ContainSubstring(c.fix), Not(ContainSubstring("; or "))), "the one fix for %s", port.Address)
				}
			}
			Eventually(logLines).WithArguments(c.addon.Process, "do not arrive").Should(And(HaveLen(len(c.sockets)), HaveEach(ContainSubstring(c.fix))))
			Expect(c.addon.ready(ctx)).To(Succeed())
			about := map[bool]*service{true: local, false: s}[c.sockets[0] == localTCP]
			Eventually(eventsAbout).WithArguments(ctx, about.Name).Should(ContainElement(Satisfy(func(e eventsv1.Event) bool {
				return e.Type == v1.EventTypeWarning && e.Regarding.UID == about.UID && strings.Contains(e.Note, f.local.Name) && strings.Contains(e.Note, c.fix)
			})))
			f.proxy.Kill()
			f.run(ctx, "sh", "-c", "nft flush ruleset; for tool in iptables ip6tables; do $tool -w -F; $tool -w -t nat -F; done")
		}
		for _, c := range cases {
			Eventually(intercepted, selfCheckBound, time.Second).WithArguments(c.addon).Should(BeEmpty())
			Eventually(gauge).WithArguments(c.addon.f).Should(BeZero())
			Eventually(logLines).WithArguments(c.addon.Process, "arrive again").Should(HaveLen(len(c.sockets)))
		}
		Expect(accepted.count.Load()).To(BeZero(), "connections that checks and probes have made to a pod")
	})
}, own)

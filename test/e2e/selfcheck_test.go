//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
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

// addonStatus spells the JSON out, so that a renamed field fails a spec.
type addonStatus struct {
	Version  string
	Synced   bool
	Redirect struct{ Cause string }
	Ports    []addonPort
	// Exit is the command's status.
	Exit int `json:"-"`
}

type addonPort struct {
	Address                              netip.AddrPort
	Protocol, Service, State, Cause, Fix string
	Endpoints, Connections               int
	Redirected                           bool
}

// runStatus returns what the command prints to standard output, and its exit status.
func (p *addonPod) runStatus(ctx context.Context, args ...string) (string, int) {
	GinkgoHelper()
	args = append([]string{"-c", `exec "$0" "$@" 2>/dev/null`, addonName, "status", "--probe-socket=" + p.volume + "/socket"}, args...)
	process := must(p.f.local.Start(cluster.Command{Path: "sh", Args: args}))
	status := exitStatus(ctx, process)
	return process.Log(), status
}

func (p *addonPod) status(ctx context.Context) (status addonStatus) {
	GinkgoHelper()
	text, exit := p.runStatus(ctx, "-o", "json")
	Expect(json.Unmarshal([]byte(text), &status)).To(Succeed())
	status.Exit = exit
	return status
}

// port returns a function, for Eventually, that gives one entry of the status.
func (p *addonPod) port(ctx context.Context, protocol string, addr netip.AddrPort) func() addonPort {
	return func() addonPort {
		for _, port := range p.status(ctx).Ports {
			if port.Address == addr && port.Protocol == protocol {
				return port
			}
		}
		return addonPort{}
	}
}

func inState(state string) types.GomegaMatcher { return HaveField("State", state) }

var _ = describeModes("add-on's status", []string{nftables}, func(mode string) {
	It("has each port's state and counts, and exits with 1 while one has a fault", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		good := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP), alsoOver(v1.ProtocolSCTP))
		addon := f.addonStart(ctx)
		must(askOver(f.dial(ctx, "tcp", good.addr())))
		status := addon.status(ctx)
		Expect(status).To(And(HaveField("Exit", 0), HaveField("Synced", true), HaveField("Version", Not(BeEmpty()))))
		Expect(status.Ports).To(ConsistOf(
			addonPort{Address: good.addr(), Protocol: "TCP", Service: "default/" + good.Name + ":tcp", State: "serving", Endpoints: 1, Connections: 1},
			inState("protocol_disabled"), inState("protocol_unsupported")))
		Expect(f.metric(ctx, "synced")()).To(BeEquivalentTo(1))
		Expect(f.metric(ctx, "build_info", "version="+status.Version)()).To(BeEquivalentTo(1))

		empty, failing := f.addService(ctx, internalLocal), f.addServiceFor(ctx, f.addPod(ctx, f.remote))
		empty.setEndpoints(ctx, pod.endpoint().unready())
		busy, _ := f.addServiceOnBusyPort(ctx, pod)
		f.settle(ctx)
		Eventually(addon.port(ctx, "TCP", failing.addr())).Should(inState("endpoints_failing"))
		table, exit := addon.runStatus(ctx)
		Expect(exit).To(Equal(1))
		Expect(table).To(ContainSubstring("The Service has no ready endpoint"))
		for s, state := range map[*service]string{empty: "no_endpoints", failing: "endpoints_failing", busy: "bind_failed"} {
			Expect(table).To(MatchRegexp(`%s +TCP +default/%s:tcp +%s +\d +0\n +Cause: .+\n +Fix: .+\n`, s.addr(), s.Name, state))
		}
	})

	It("says, as its metric does, that the add-on has not synced", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		addon := f.addonNew(ctx, "--kubeconfig="+must(testCluster.WriteKubeconfig(f.stack, "expired"))).start()
		Eventually(f.local.Metrics).WithArguments(ctx, addonMetricsAddress).Should(HaveKey(metricPrefix + "synced"))
		Expect(f.metric(ctx, "synced")()).To(BeZero())
		Expect(addon.status(ctx)).To(And(HaveField("Exit", 1), HaveField("Synced", false)))
	})

	It("follows a Service that turns into a NodePort, and back, with the slices that it had", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		first, second := f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote)
		s, port := f.addServiceFor(ctx, first, publishClusterIP), uniqueNodePort()
		s.setSlice(ctx, "second", second.endpoint().unready())
		addon := f.addonStart(ctx)
		for _, pool := range [][]*backend{{first}, {first, second}} {
			s.update(ctx, func(s *v1.Service) { s.Spec.Type, s.Spec.Ports[0].NodePort = v1.ServiceTypeNodePort, port })
			f.awaitPool(ctx, "tcp", s.addr(), pool...)
			s.update(ctx, publishClusterIP)
			Eventually(addon.status).WithContext(ctx).Should(HaveField("Ports", BeEmpty()))
			s.setSlice(ctx, "second", second.endpoint())
		}
	})
}, own)

// selfCheckBound is how soon a fault, and its end, must be reported.
const selfCheckBound = 30 * time.Second

var _ = describeModes("add-on's self-check", allModes, func(mode string) {
	It("reports nothing where nothing is wrong, and reaches no pod", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addPod(ctx, f.remote)
		var clients atomic.Int64
		listener, packets := pod.listen(), closeLater(must(pod.ListenPacket("udp", fmt.Sprint(":", backendPort))))
		go func() { _, _ = listener.Accept(); clients.Add(1) }()
		go func() { _, _, _ = packets.ReadFrom(make([]byte, 1)); clients.Add(1) }()
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		f.addonBesideStock(ctx)
		f.run(ctx, "nft", fmt.Sprintf(`add table inet checks; add chain inet checks in { type filter hook input priority 0; };
			add rule inet checks in udp dport %d counter`, s.nodePort()))
		addon := f.addonStart(ctx, addonUDP)

		By("waiting for the second round, which would confirm a fault")
		Eventually(f.run).WithArguments(ctx, "nft", "list", "table", "inet", "checks").WithPolling(time.Second).Should(MatchRegexp("packets [4-9] "))
		Consistently(addon.status, 2*time.Second, time.Second).WithContext(ctx).Should(HaveField("Exit", 0))
		Expect(addon.Log()).NotTo(MatchRegexp(`(?m)^E\d`))
		Expect(f.metric(ctx, "connections_total")()).To(BeZero())
		Expect(clients.Load()).To(BeZero())
	})
}, own)

var _ = describeModes("add-on's self-check", []string{nftables}, func(string) {
	It("reports each way in which rules keep clients from it, with the fix, and then its end", func(ctx context.Context) {
		home := newFixture(ctx, nftables, cluster.DualStack)
		good := home.addBackend(ctx, home.remote)
		s, local := home.addService(ctx, alsoOver(v1.ProtocolUDP)), home.addServiceFor(ctx, good, externalLocal, inStack(cluster.IPv4Only))
		s.setEndpoints(ctx, good.endpoint(), home.addPod(ctx, home.remote).endpoint())
		gate := "--feature-gates=" + alphaGate + "=true"
		tcp4, tcp6, udp4, udp6 := "TCP "+s.at(loopback4).String(), "TCP "+s.at(loopback6).String(), "UDP "+s.at(loopback4).String(), "UDP "+s.at(loopback6).String()
		localTCP := "TCP " + local.addr().String()
		stock := func(mode string, args ...string) func(*fixture) {
			return func(f *fixture) {
				f.startKubeProxy(ctx, cluster.KubeProxy{Binary: cluster.StockKubeProxy, Mode: mode, Args: args})
			}
		}

		// The cases wait side by side, each on a node of its own.
		cases := []struct {
			cause   func(*fixture)
			sockets []string
			fix     string
			addon   *addonPod
			since   time.Time
		}{
			{cause: stock(iptables), sockets: []string{tcp4, udp4, localTCP}, fix: "iptables.localhostNodePorts: false"},
			{cause: stock(iptables, "--iptables-localhost-nodeports=false"), sockets: []string{localTCP}, fix: "set that policy to Cluster"},
			{cause: stock(nftables, gate), sockets: []string{tcp4, tcp6, udp4, udp6, localTCP}, fix: "turn that gate off"},
			{cause: stock(nftables, gate, "--nodeport-addresses=primary,localhost"), sockets: []string{udp4, udp6}, fix: "turn that gate off"},
			{cause: func(f *fixture) {
				for _, protocol := range []string{"tcp", "udp"} {
					f.run(ctx, "ip6tables", "-w", "-A", "INPUT", "-p", protocol, "--dport", fmt.Sprint(s.nodePort()), "-j", "DROP")
				}
			}, sockets: []string{tcp6, udp6}, fix: "accept the port on loopback"},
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
			Expect(c.addon.status(ctx)).To(And(HaveField("Exit", 1), HaveField("Ports", ContainElement(HaveField("Fix", ContainSubstring(c.fix))))))
			Eventually(logLines).WithArguments(c.addon.Process, "do not arrive").Should(And(HaveLen(len(c.sockets)), HaveEach(ContainSubstring(c.fix))))
			Expect(c.addon.ready(ctx)).To(Succeed())
			about := map[bool]*service{true: local, false: s}[c.sockets[0] == localTCP]
			Eventually(eventsAbout).WithArguments(ctx, about.Name).Should(ContainElement(Satisfy(func(e eventsv1.Event) bool {
				return e.Type == v1.EventTypeWarning && e.Regarding.UID == about.UID && strings.Contains(e.Note, f.local.Name) && strings.Contains(e.Note, c.fix)
			})))
			if f.proxy != c.addon.Process {
				f.proxy.Kill()
			}
			f.run(ctx, "sh", "-c", "nft flush ruleset; for tool in iptables ip6tables; do $tool -w -F; $tool -w -t nat -F; done")
		}
		for _, c := range cases {
			Eventually(intercepted, selfCheckBound, time.Second).WithArguments(c.addon).Should(BeEmpty())
			Eventually(gauge).WithArguments(c.addon.f).Should(BeZero())
			Eventually(logLines).WithArguments(c.addon.Process, "arrive again").Should(HaveLen(len(c.sockets)))
		}
	})
}, own)

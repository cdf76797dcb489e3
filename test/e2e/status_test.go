//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/types"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// addonStatus spells the JSON out, so that a renamed field fails a spec.
type addonStatus struct {
	Version  string
	Synced   bool
	Checking bool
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

	It("points at the port, or at the IP family, that a Service's slices lack", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addBackend(ctx, f.remote)
		addon := f.addonStart(ctx)
		for _, spoil := range []func(*discoveryv1.EndpointSlice){
			func(slice *discoveryv1.EndpointSlice) { slice.Ports = nil },
			func(slice *discoveryv1.EndpointSlice) { slice.Ports[0].Name = new("other") },
		} {
			s := f.addService(ctx)
			slice := s.newSlice("main", v1.IPv4Protocol, pod.endpoint())
			spoil(slice)
			must(endpointSlices().Create(ctx, slice, metav1.CreateOptions{}))
			Eventually(addon.port(ctx, "TCP", s.at(loopback4))).Should(And(
				inState("no_endpoints"), HaveField("Cause", ContainSubstring(`no TCP port named "tcp"`)), HaveField("Fix", ContainSubstring("targetPort"))))
			Eventually(addon.port(ctx, "TCP", s.at(loopback6))).Should(HaveField("Cause", ContainSubstring("no IPv6 address")))

			must(endpointSlices().Update(ctx, s.newSlice("main", v1.IPv4Protocol, pod.endpoint().unready()), metav1.UpdateOptions{}))
			Eventually(addon.port(ctx, "TCP", s.at(loopback4))).Should(HaveField("Fix", ContainSubstring("readiness")))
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

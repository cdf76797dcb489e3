//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// publishPort takes no privilege. The image's specs have one that does.
const publishPort = 8000

var _ = describeModes("add-on's --publish", []string{nftables}, func(mode string) {
	var (
		f         *fixture
		far       *backend
		neighbour *cluster.Host
	)
	BeforeEach(func(ctx context.Context) {
		f = newFixture(ctx, mode, cluster.DualStack)
		far, neighbour = f.addBackend(ctx, f.remote), f.addNeighbour(ctx)
	})
	at := func(addr netip.Addr) netip.AddrPort { return netip.AddrPortFrom(addr, publishPort) }
	fromNeighbour := func(ctx context.Context, network string, addr netip.Addr) func() (string, error) {
		return func() (string, error) { return ask(ctx, neighbour, network, at(addr)) }
	}

	It("serves a ClusterIP Service to another host, over TCP and UDP, beside the NodePorts", func(ctx context.Context) {
		s, nodePort := f.addServiceFor(ctx, far, publishClusterIP, alsoOver(v1.ProtocolUDP)), f.addServiceFor(ctx, far)
		f.addonBesideStock(ctx)
		f.addonStart(ctx, addonUDP, publishFlag(f.local.IPv4(), s.Name), publishFlag("["+f.local.IPv6().String()+"]", s.Name))
		for _, addr := range f.local.IPs {
			Expect(fromNeighbour(ctx, "tcp", addr)()).To(Equal(far.Name))
			Expect(fromNeighbour(ctx, "udp", addr)()).To(Equal(far.Name))
		}
		Expect(f.failing(ctx, "tcp", at(loopback4))()).To(beRefused())
		f.expectAnswer(ctx, "tcp", far, nodePort.addrs()...)
	})

	It("answers another host's UDP again once the endpoints have gone and come back", func(ctx context.Context) {
		s := f.addServiceFor(ctx, far, publishClusterIP, alsoOver(v1.ProtocolUDP))
		f.addonStart(ctx, addonUDP, publishFlag(f.local.IPv4(), s.Name), publishFlag("["+f.local.IPv6().String()+"]", s.Name))
		s.setEndpoints(ctx)
		Eventually(f.metric(ctx, "unserved_ports", "protocol=UDP", "reason=no_endpoints")).Should(BeEquivalentTo(2))
		s.setEndpoints(ctx, far.endpoint())
		for _, addr := range f.local.IPs {
			Eventually(fromNeighbour(ctx, "udp", addr)).Should(Equal(far.Name))
		}
	})

	It("shows the pod the node as the source", func(ctx context.Context) {
		pod := f.addPod(ctx, f.remote)
		listener := pod.listen()
		f.addonStart(ctx, publishFlag(f.local.IPv4(), f.addServiceFor(ctx, pod, publishClusterIP).Name))
		closeLater(must(neighbour.Dial(ctx, "tcp", at(f.local.IPv4()).String())))
		Expect(listener.SetDeadline(time.Now().Add(*patience))).To(Succeed())
		Expect(closeLater(must(listener.Accept())).RemoteAddr().String()).To(HavePrefix(f.local.IPv4().String() + ":"))
	})

	It("follows the node's addresses in a CIDR as they come and go", func(ctx context.Context) {
		s := f.addServiceFor(ctx, far, publishClusterIP)
		f.addonStart(ctx, publishFlag("192.0.2.0/25", s.Name), publishFlag("2001:db8::/64", s.Name))
		for _, prefix := range []string{"192.0.2.0/24", "2001:db8::/48"} {
			must(neighbour.Run(ctx, "ip", "route", "add", prefix, "dev", "eth0"))
		}
		outside := netip.MustParseAddr("192.0.2.200")
		f.run(ctx, "ip", "address", "add", outside.String(), "dev", "eth0")

		for _, addr := range []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")} {
			f.run(ctx, "ip", "address", "add", addr.String(), "dev", "eth0")
			Eventually(fromNeighbour(ctx, "tcp", addr)).Should(Equal(far.Name))
			Expect(f.sockets(ctx, publishPort)).To(ConsistOf("tcp " + at(addr).String()))
			Expect(fromNeighbour(ctx, "tcp", outside)()).Error().To(beRefused())
			f.run(ctx, "ip", "address", "delete", netip.PrefixFrom(addr, addr.BitLen()).String(), "dev", "eth0")
			Eventually(f.sockets).WithArguments(ctx, int32(publishPort)).Should(BeEmpty())
		}
	})

	It("gives the pool of an in-cluster client: local first under PreferSameNode, and only local under internal policy Local", func(ctx context.Context) {
		labels := map[string]string{"app": uniqueName("app")}
		local, remote := f.addBackend(ctx, f.local, labelled(labels)), f.addBackend(ctx, f.remote, labelled(labels))
		// The external policy is for NodePorts, and must play no part.
		s := f.addService(ctx, selecting(labels), externalLocal)
		f.addonStart(ctx, publishFlag("localhost", s.Name))
		f.awaitPool(ctx, "tcp", at(loopback4), local, remote)

		s.update(ctx, func(s *v1.Service) { s.Spec.TrafficDistribution = ptr.To(v1.ServiceTrafficDistributionPreferSameNode) })
		f.awaitPool(ctx, "tcp", at(loopback4), local)
		Expect(local.SetReady(ctx, false)).To(Succeed())
		f.awaitPool(ctx, "tcp", at(loopback4), remote)
		s.update(ctx, internalLocal)
		f.expectRefused(ctx, "tcp", at(loopback4))
	})

	It("reports a missing Service, holds its port, and serves it when it appears", func(ctx context.Context) {
		name := uniqueName("late")
		addon := f.addonStart(ctx, publishFlag("localhost", name))
		events := func() ([]eventsv1.Event, error) { return eventsAbout(ctx, f.local.Name) }
		missing := And(HaveField("Type", v1.EventTypeWarning), HaveField("Note", And(ContainSubstring(name), ContainSubstring("does not exist"))))
		Eventually(events).Should(ConsistOf(missing))
		Expect(logLines(addon.Process, name)).To(ConsistOf(ContainSubstring("does not exist")))
		Expect(f.failing(ctx, "tcp", at(loopback4))()).To(beRefused())
		Expect(f.bindError(at(loopback4))).To(MatchError(syscall.EADDRINUSE))

		s := f.addServiceFor(ctx, far, publishClusterIP, publishNamed(name), func(s *v1.Service) { s.Spec.Ports[0].Port = 81 })
		Eventually(events).Should(ConsistOf(missing, HaveField("Note", ContainSubstring("has no port 80"))))
		s.update(ctx, func(s *v1.Service) { s.Spec.Ports[0].Port = 80 })
		f.expectAnswer(ctx, "tcp", far, at(loopback4), at(loopback6))
		s.delete(ctx)
		f.expectRefused(ctx, "tcp", at(loopback4))
		Eventually(events).Should(ContainElement(And(missing, HaveField("Series", Not(BeNil())))))
	})

	It("never dials an endpoint that is one of its own listeners", func(ctx context.Context) {
		const otherPort = 8001
		itself := far.endpoint()
		itself.ips = f.local.IPs
		toPort := func(port int32) func(*v1.Service) {
			return func(s *v1.Service) { s.Spec.Ports[0].TargetPort = intstr.FromInt32(port) }
		}
		// Each leads to the other's listener, and the first has a true endpoint too.
		first, second := f.addService(ctx, toPort(otherPort)), f.addService(ctx, toPort(publishPort))
		answerAs(far.Host, fmt.Sprint(":", otherPort), far.Name)
		first.setEndpoints(ctx, itself, far.endpoint())
		second.setEndpoints(ctx, itself)
		addon := f.addonStart(ctx, publishFlag(f.local.IPv4(), first.Name), fmt.Sprintf("--publish=%s:%d=default/%s:80", f.local.IPv4(), otherPort, second.Name))

		Expect(f.answers(ctx, "tcp", at(f.local.IPv4()), 6)).To(HaveEach(far.Name))
		looping := netip.AddrPortFrom(f.local.IPv4(), otherPort)
		Eventually(addon.port(ctx, "TCP", looping)).Should(inState("endpoints_failing"))
		Expect(ask(ctx, neighbour, "tcp", looping)).Error().To(beRefused())
		Eventually(f.metric(ctx, "connections_total")).Should(BeEquivalentTo(6))
	})

	It("lets nothing in a Service claim a port of the host", func(ctx context.Context) {
		s := f.addServiceFor(ctx, far, func(s *v1.Service) {
			s.Spec.Ports[0].Port, s.Spec.ExternalIPs = publishPort, []string{f.local.IPv4().String()}
		})
		f.addonStart(ctx, fmt.Sprintf("--publish=0.0.0.0/0:8001=default/%s:tcp", s.Name))
		Eventually(f.sockets).WithArguments(ctx, int32(8001)).ShouldNot(BeEmpty())
		Expect(f.sockets(ctx, publishPort)).To(BeEmpty())
	})

	It("does not start with an entry that is malformed, collides or may not be bound", func(ctx context.Context) {
		Expect(f.local.SetSysctl("net.ipv4.ip_unprivileged_port_start", "1024")).To(Succeed())
		for entry, fault := range map[string]string{
			"localhost:8001=web":            "the form is ADDRESS:PORT=NAMESPACE/SERVICE:SERVICEPORT",
			"127.0.0.0/8:8000=default/b:80": "collides with",
			"localhost:80=default/b:80":     "CAP_NET_BIND_SERVICE",
		} {
			addon := f.addonNew(ctx, publishFlag("localhost", "a"), "--publish="+entry).start()
			Expect(exitStatus(ctx, addon.Process)).To(Equal(1))
			Expect(logLines(addon.Process, entry)).To(ConsistOf(ContainSubstring(fault)))
		}
	})
}, own)

// publishFlag publishes port 80 of a Service at publishPort.
func publishFlag(address any, service string) string {
	return fmt.Sprintf("--publish=%s:%d=default/%s:80", address, publishPort, service)
}

func publishClusterIP(s *v1.Service) {
	s.Spec.Type, s.Spec.Ports[0].NodePort = v1.ServiceTypeClusterIP, 0
}

func publishNamed(name string) func(*v1.Service) {
	return func(s *v1.Service) { s.Name = name }
}

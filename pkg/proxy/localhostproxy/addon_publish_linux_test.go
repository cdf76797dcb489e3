package localhostproxy

import (
	"maps"
	"net"
	"net/netip"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

type published = map[Socket]proxy.ServicePortName

func (f *addonFixture) freeAddr() netip.AddrPort {
	return f.addr(f.service())
}

func TestPublishedSocketLeadsWhereTheClusterIPDoes(t *testing.T) {
	a := &addonFixture{}
	withBothSyncs(t, func(t *testing.T, f *fixture) {
		a.fixture = f
		testPublishedSocketLeadsWhereTheClusterIPDoes(t, a)
	}, withUDP, withoutParallelDials, a.asAddon, func(s *settings) { s.Addresses = nil })
}

func testPublishedSocketLeadsWhereTheClusterIPDoes(t *testing.T, f *addonFixture) {
	here, there, addr := f.pod("here").local(), f.pod("there"), f.freeAddr()
	service := func(edits ...edit) *v1.Service { return newService("db", nextNodePort(), append(edits, overBoth)...) }
	f.addon.Publish(published{tcpAt(addr): portName(service(), v1.ProtocolTCP), udpAt(addr): portName(service(), v1.ProtocolUDP)})
	wantEqual(t, "sockets before a sync", nil, boundPorts(t))
	f.sync()
	refusing := map[Socket]bool{tcpAt(addr): false, udpAt(addr): false}
	wantEqual(t, "sockets without the Service", refusing, boundPorts(t))

	f.set(service(clusterIPOnly), here, there)
	wantEqual(t, "ClusterIP Service", tally{"here": 2, "there": 2}, f.survey(addr, 4))
	f.set(service(externalLocal), here, there)
	wantEqual(t, "external policy Local", tally{"here": 2, "there": 2}, f.survey(addr, 4))
	f.set(service(internalLocal), here, there)
	wantEqual(t, "internal policy Local", tally{"here": 4}, f.survey(addr, 4))
	wantEqual(t, "UDP answer", "here", f.whoUDP(f.dialUDP(addr)))
	f.set(service(internalLocal), there)
	f.wantRefused(addr)

	f.set(service(), there)
	f.delete(service())
	f.sync()
	f.wantMetric("active_connections protocol=TCP", 0)
	wantEqual(t, "sockets after the Service", refusing, boundPorts(t))
	f.addon.Publish(nil)
	f.sync()
	wantEqual(t, "sockets", nil, boundPorts(t))
}

func TestPublishedSocketTakesPrecedenceOverANodePort(t *testing.T) {
	f := startAddon(t)
	other := f.service(clusterIPOnly)
	f.put(other, f.pod("extra"))
	addr := f.set(f.service(), f.pod("node port"))
	f.addon.Publish(published{tcpAt(addr): portName(other, v1.ProtocolTCP)})
	f.sync()
	wantEqual(t, "answer", "extra", f.who(addr))
	f.addon.Publish(nil)
	f.sync()
	wantEqual(t, "answer", "node port", f.who(addr))
}

func TestPublishedSocketsThatCannotBeServedAreIgnored(t *testing.T) {
	f := startAddon(t)
	service, addr := f.service(overBoth, clusterIPOnly), f.freeAddr()
	tcp, udp := portName(service, v1.ProtocolTCP), portName(service, v1.ProtocolUDP)
	on := func(host string) Socket { return tcpAt(netip.AddrPortFrom(netip.MustParseAddr(host), nextNodePort())) }
	f.addon.Publish(published{
		tcpAt(addr):             tcp,
		udpAt(addr):             udp,
		{addr, v1.ProtocolSCTP}: portName(service, v1.ProtocolSCTP),
		{}:                      tcp,
		on("0.0.0.0"):           tcp,
		on("::1"):               tcp,
		on("::ffff:127.0.0.1"):  tcp,
		tcpAt(netip.AddrPortFrom(addr.Addr(), 0)): tcp,
	})
	f.set(service, f.pod("a"))
	wantEqual(t, "Sockets", []Socket{tcpAt(addr)}, f.proxy.Sockets())
}

func TestPublishedSocketForAPortOfAnotherProtocolIsIgnored(t *testing.T) {
	f := startAddon(t)
	service := f.service(overBoth, clusterIPOnly)
	f.addon.Publish(published{
		tcpAt(f.freeAddr()): portName(service, v1.ProtocolUDP),
		tcpAt(f.freeAddr()): {},
	})
	f.set(service, f.pod("a"))
	wantEqual(t, "Sockets", nil, f.proxy.Sockets())
}

func TestPublishedSocketCanPrecedeItsAddress(t *testing.T) {
	f := startAddon(t)
	service, addr := f.service(clusterIPOnly), netip.AddrPortFrom(netip.MustParseAddr("192.0.2.53"), nextNodePort())
	f.addon.Publish(published{tcpAt(addr): portName(service, v1.ProtocolTCP)})
	f.set(service, f.pod("a"))
	wantEqual(t, "Sockets", []Socket{tcpAt(addr)}, f.proxy.Sockets())
	assign(t, addr.Addr())
	wantEqual(t, "answer", "a", f.who(addr))
}

func TestOwnListenerIsNeverDialled(t *testing.T) {
	f := startAddon(t, withUDP)
	service, addr := f.service(overBoth, clusterIPOnly), f.freeAddr()
	f.addon.Publish(published{tcpAt(addr): portName(service, v1.ProtocolTCP), udpAt(addr): portName(service, v1.ProtocolUDP)})
	f.set(service, pod{addr: addr})
	f.wantMetric(failingPorts, 1)
	f.wantRefusedAtConnect(addr)
	send(t, f.dialUDP(addr), []byte("lost"))
	f.wantMetric("dropped_datagrams_total reason=no_flow", 1)
	f.wantMetric("connections_total", 1)

	f.set(service, pod{addr: addr}, f.refusingPod(), f.pod("a"))
	wantEqual(t, "answers", tally{"a": 4}, f.survey(addr, 4))
	f.wantMetric("connections_total", 5)
}

func TestPrivilegedPortNamesTheCapability(t *testing.T) {
	alone(t, func() {
		f := startAddon(t, shortGrace)
		service, addr := f.service(clusterIPOnly), netip.MustParseAddrPort("127.0.0.1:80")
		f.addon.Publish(published{tcpAt(addr): portName(service, v1.ProtocolTCP)})
		f.set(service, f.pod("a"))
		wantMentions(t, nettest.Await(t, "a warning", f.recorder.Events), "127.0.0.1:80/TCP", "permission denied", "CAP_NET_BIND_SERVICE", "net.ipv4.ip_unprivileged_port_start")
		sysctl(t, "net.ipv4.ip_unprivileged_port_start", "80")
		f.wantAnswerWithinASecond(addr)
	})
}

func TestUDPSocketServesOtherHostsAgainAfterRefusing(t *testing.T) {
	for family, addrs := range map[v1.IPFamily]string{v1.IPv4Protocol: "192.0.2.7 192.0.2.8", v1.IPv6Protocol: "2001:db8::7 2001:db8::8"} {
		t.Run(string(family), func(t *testing.T) {
			f := startAddon(t, inFamily(family), withUDP, shortGrace)
			node, other := parseAddrs(addrs)[0], parseAddrs(addrs)[1]
			service, addr, a := f.service(overUDP, clusterIPOnly), netip.AddrPortFrom(node, nextNodePort()), f.pod("a")
			f.addon.Publish(published{udpAt(addr): portName(service, v1.ProtocolUDP)})
			f.set(service)
			f.advance(time.Minute)
			wantEqual(t, "sockets before the node has the address", []Socket{udpAt(addr)}, f.proxy.Sockets())

			assign(t, node)
			assign(t, other)
			f.dialer.LocalAddr = net.UDPAddrFromAddrPort(netip.AddrPortFrom(other, 0))
			dial := func() *net.UDPConn { return f.keep(f.dialer.Dial("udp", addr.String())).(*net.UDPConn) }
			send(t, dial(), []byte("the address is here"))
			for range 2 {
				eventually(t, "the port refuses", func() bool { return !boundPorts(t)[udpAt(addr)] })
				f.wantRefusedUDP(dial())
				f.set(service, a)
				wantEqual(t, "answer", "a", f.whoUDP(dial()))
				f.set(service)
			}
			f.wantMetric("listener_creation_failures_total", 0)
			wantEqual(t, "Events", 0, len(f.recorder.Events))
		})
	}
}

func TestPublishedSocketOpensOnTheNextSyncAndThenCostsNoSystemCall(t *testing.T) {
	f := startAddon(t)
	service, addr := f.service(), f.freeAddr()
	f.set(service, f.pod("a"))
	sockets := published{tcpAt(addr): portName(service, v1.ProtocolTCP)}
	given := maps.Clone(sockets)
	f.addon.Publish(given)
	clear(given)
	f.proxy.Sync(f.services, f.endpoints, f.topologyLabels, nil)
	wantEqual(t, "answer", "a", f.who(addr))

	// A sync that got to a socket would hang.
	f.pause()
	f.addon.Publish(sockets)
	nettest.Await(t, "the sync", f.background(f.sync))
}

func TestPublishedSocketKeepsTheNodesCongestionControl(t *testing.T) {
	f := startAddon(t)
	service, p := f.service(), f.passivePod()
	public := netip.AddrPortFrom(netip.MustParseAddr("192.0.2.7"), nextNodePort())
	assign(t, public.Addr())
	f.addon.Publish(published{tcpAt(public): portName(service, v1.ProtocolTCP)})
	f.set(service, p)
	client, _ := f.connect(public, p)
	wantEqual(t, "towards another host", nodesCongestionControl(t, p), congestionControl(t, otherEnd(t, client)))
}

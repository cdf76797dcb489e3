package localhostproxy

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

// chain runs n proxies that each publish a port, which leads to that of the next.
// The last one's leads to end, given the first one's.
func chain(t *testing.T, family option, n int, end func(f *addonFixture, first netip.AddrPort) pod) (fixtures []*addonFixture, first netip.AddrPort) {
	fixtures = append(fixtures, startAddon(t, family, withUDP, withoutParallelDials))
	for len(fixtures) < n {
		fixtures = append(fixtures, startAnotherAddon(t, family, withUDP, withoutParallelDials))
	}
	node := netip.MustParseAddr(map[v1.IPFamily]string{v1.IPv4Protocol: "192.0.2.7", v1.IPv6Protocol: "2001:db8::7"}[fixtures[0].config.Family])
	assign(t, node)
	publics := make([]netip.AddrPort, n)
	for i := range publics {
		publics[i] = netip.AddrPortFrom(node, nextNodePort())
	}
	first = publics[0]
	// Every port accepts before any is probed. Ports in a ring would otherwise refuse like each other.
	service, placeholder := newService("published", 0, overBoth, clusterIPOnly), fixtures[0].pod("placeholder")
	for i, f := range fixtures {
		f.addon.Publish(published{tcpAt(publics[i]): portName(service, v1.ProtocolTCP), udpAt(publics[i]): portName(service, v1.ProtocolUDP)})
		f.set(service, placeholder)
	}
	for i, next := range publics[1:] {
		fixtures[i].set(service, pod{addr: next})
	}
	last := fixtures[n-1]
	last.set(service, end(last, first))
	return fixtures, first
}

func TestLoopThroughAnotherProxyIsCutAndReported(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		fixtures, addr := chain(t, family, 2, func(_ *addonFixture, first netip.AddrPort) pod { return pod{addr: first} })
		f := fixtures[1]
		_, err := f.ask(addr)
		wantError(t, "the client", err, unix.ECONNRESET)
		send(t, f.dialUDP(addr), []byte("round and round"))
		f.wantMetric("dropped_datagrams_total reason=no_flow", 1)
		for _, protocol := range []string{"TCP", "UDP"} {
			f.wantMetric("connections_total result=connected protocol="+protocol, 3)
			f.wantMetric("connections_total result=endpoints_failed protocol="+protocol, 1)
		}
		f.wantLogged(2, "Cut a loop")
		f.wantLogged(2, "shop/published")
	})
}

func TestShortChainOfProxiesIsNoLoop(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		fixtures, addr := chain(t, family, 3, func(f *addonFixture, _ netip.AddrPort) pod { return f.pod("end") })
		f := fixtures[2]
		wantEqual(t, "TCP answer", "end", f.who(addr))
		wantEqual(t, "UDP answer", "end", f.whoUDP(f.dialUDP(addr)))
	})
}

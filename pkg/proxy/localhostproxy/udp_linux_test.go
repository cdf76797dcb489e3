package localhostproxy

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/utils/ptr"
)

func TestDatagramsOfEveryLegalSizeKeepTheirBoundaries(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family, withUDP)
		client := f.dialUDP(f.set(f.service(overUDP), f.pod("a")))
		largest := map[v1.IPFamily]int{v1.IPv4Protocol: 65507, v1.IPv6Protocol: 65527}[f.config.Family]
		buffer := make([]byte, 1<<17)
		for _, burst := range [][]int{{0}, {1, 0, 0, 2, 1472, 1473}, {4096, 9000, 32769}, {largest - 1}, {largest, 0, 1}} {
			data := randomBytes(largest)
			resume := f.pause()
			for _, size := range burst {
				send(t, client, data[:size])
			}
			resume()
			for _, size := range burst {
				n, err := client.Read(buffer)
				check(t, err)
				if string(buffer[:n]) != string(data[:size]) {
					t.Fatalf("a datagram of %d bytes came back changed, with %d", size, n)
				}
			}
		}
	})
}

func TestEachClientGetsItsOwnRepliesFromTheAddressItAsked(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family, withUDP, func(s *settings) {
			if s.Family == v1.IPv4Protocol {
				s.Addresses = parseAddrs("127.0.0.1 127.0.0.53 127.0.1.1")
			}
		})
		service := f.service(overUDP)
		localhost := f.set(service, f.pod("a"), f.pod("b")).Addr()
		var clients [100]*net.UDPConn
		var tokens [len(clients)]map[string]netip.AddrPort
		for i := range clients {
			clients[i], tokens[i] = f.listenUDP(netip.AddrPortFrom(localhost, 0)), map[string]netip.AddrPort{}
			for _, addr := range f.config.Addresses {
				token := fmt.Sprint(i, " to ", addr)
				tokens[i][token] = nodePortOn(addr, service)
				_, err := clients[i].WriteToUDPAddrPort([]byte(token), tokens[i][token])
				check(t, err)
			}
		}
		for i, client := range clients {
			got := map[string]netip.AddrPort{}
			for range tokens[i] {
				token, from := f.receive(client)
				got[token] = from
			}
			wantEqual(t, "replies and their sources", tokens[i], got)
		}
	})
}

func TestTCPAndUDPShareANumberButNotAFate(t *testing.T) {
	f := start(t, withUDP)
	both := f.service(overBoth)
	addr := f.set(both, f.pod("both"))
	wantEqual(t, "TCP answer", "both", f.who(addr))
	wantEqual(t, "UDP answer", "both", f.whoUDP(f.dialUDP(addr)))

	f.set(newService(both.Name, addr.Port(), overUDP), f.pod("udp"))
	f.wantRefused(addr)
	f.set(newService("other", addr.Port()), f.pod("tcp"))
	wantEqual(t, "TCP answer", "tcp", f.who(addr))
	wantEqual(t, "UDP answer", "udp", f.whoUDP(f.dialUDP(addr)))
}

func TestSCTPNeverGetsASocket(t *testing.T) {
	f := start(t, withUDP)
	service, before := f.service(over(v1.ProtocolSCTP)), len(descriptors(t))
	f.set(service, f.refusingPod())
	wantEqual(t, "descriptors", before, len(descriptors(t)))
	f.wantMetric("unserved_ports protocol=SCTP reason=protocol_unsupported", 1)
	f.delete(service)
	f.sync()
	f.wantMetric("unserved_ports", 0)
}

func TestUDPWithoutItsGateGetsNoSocketAndAWarningWhereItIsALoss(t *testing.T) {
	const iptables, nftables = kubeproxyconfig.ProxyModeIPTables, kubeproxyconfig.ProxyModeNFTables
	for _, tc := range []struct {
		name     string
		mode     kubeproxyconfig.ProxyMode
		family   v1.IPFamily
		optOut   bool
		warnings int
	}{
		{"iptables", iptables, v1.IPv4Protocol, false, 1},
		{"iptables over IPv6", iptables, v1.IPv6Protocol, false, 0},
		{"iptables without localhost NodePorts", iptables, v1.IPv4Protocol, true, 0},
		{"nftables", nftables, v1.IPv4Protocol, false, 0},
	} {
		t.Run(tc.name, func(t *testing.T) {
			f := start(t, func(s *settings) {
				config := &kubeproxyconfig.KubeProxyConfiguration{Mode: tc.mode, NodePortAddresses: []string{"localhost"}}
				config.IPTables.LocalhostNodePorts = ptr.To(!tc.optOut)
				var err error
				s.Config, err = ConfigFor(klog.Background(), config, tc.family)
				check(t, err)
			})
			addr := f.set(f.service(over(v1.ProtocolTCP, v1.ProtocolSCTP)), f.pod("a"))
			f.wantLogged(0, "ERROR")
			for range 3 {
				f.set(f.service(overUDP), f.pod("b"))
			}
			wantEqual(t, "sockets", map[Socket]bool{tcpAt(addr): true}, boundPorts(t))
			f.wantMetric("unserved_ports protocol=UDP reason=protocol_disabled", 3)
			f.wantLogged(tc.warnings, "LocalhostNodePortUDPProxy")
		})
	}
}

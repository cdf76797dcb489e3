package localhosthook

import (
	"fmt"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
)

var ipv4Loopback = netip.MustParsePrefix("127.0.0.0/8")

// handshakeMark returns the mark by which the guard knows our ports, or 0 in a mode that has no guard.
//
// It is the masquerade bit, which is kube-proxy's own, and has no effect on a SYN-ACK: NAT is settled
// by a connection's first packet. ipvs mode needs it too, because it leaves iptables mode's rules in place.
func handshakeMark(config *kubeproxyconfig.KubeProxyConfiguration) uint32 {
	if config.Mode == kubeproxyconfig.ProxyModeNFTables || config.IPTables.MasqueradeBit == nil {
		return 0
	}
	return 1 << *config.IPTables.MasqueradeBit
}

// guardedRanges returns where NodePorts must be ours or nobody's. Without a list, the kernel
// path takes all of 127.0.0.0/8, so clients may still ask at an address that we do not serve.
func guardedRanges(config *kubeproxyconfig.KubeProxyConfiguration, served []netip.Addr) []netip.Prefix {
	var ranges []netip.Prefix
	for _, addr := range served {
		if addr.Is4() && len(config.NodePortAddresses) == 0 {
			return []netip.Prefix{ipv4Loopback}
		}
		ranges = append(ranges, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return ranges
}

// TCPNodePorts returns those of a proxier's map, for [Hook.WriteGuard].
func (h *Hook) TCPNodePorts(services proxy.ServicePortMap) []uint16 {
	if h == nil {
		return nil
	}
	var ports []uint16
	for _, port := range services {
		if port.NodePort() != 0 && port.Protocol() == v1.ProtocolTCP {
			ports = append(ports, uint16(port.NodePort()))
		}
	}
	return ports
}

// WriteGuard keeps clients from any other program that listens at a NodePort on loopback, by dropping
// its SYN-ACKs. Its plain SYNs go too, because TCP lets one answer a client's. Like the kernel path's
// rules, these outlive kube-proxy. They must come last in iptables mode's filter chain KUBE-NODEPORTS,
// which sees every packet for this node, and which goes with the mode's other chains. Only a SYN from
// the NodePorts' range on loopback passes more than the first few.
func (h *Hook) WriteGuard(filterRules proxyutil.LineBuffer, tcpNodePorts []uint16) {
	if h == nil || len(h.guarded) == 0 || len(tcpNodePorts) == 0 {
		return
	}
	write := func(rule ...string) {
		filterRules.Write("-A", "KUBE-NODEPORTS", "-m", "comment", "--comment", `"only kube-proxy may answer at a localhost NodePort"`, rule)
	}
	runs := runsOf(tcpNodePorts)
	all := portRun{first: runs[0].first, last: runs[len(runs)-1].last}
	write("!", "-i", "lo", "-j", "RETURN")
	write("!", "-p", "tcp", "-j", "RETURN")
	write("-p", "tcp", "!", "--tcp-flags", "SYN", "SYN", "-j", "RETURN")
	write("-p", "tcp", "!", "--sport", all.String(), "-j", "RETURN")
	write("-m", "mark", "--mark", fmt.Sprintf("%#x/%#x", h.mark, h.mark), "-j", "RETURN")
	for _, source := range h.guarded {
		for _, run := range runs {
			write("-s", source.String(), "-p", "tcp", "--sport", run.String(), "-j", "DROP")
		}
	}
}

// portRun is port numbers that follow each other.
type portRun struct {
	first, last uint16
}

func (r portRun) String() string {
	return fmt.Sprintf("%d:%d", r.first, r.last)
}

func runsOf(ports []uint16) []portRun {
	var runs []portRun
	for _, port := range slices.Sorted(slices.Values(ports)) {
		if len(runs) > 0 && port-runs[len(runs)-1].last <= 1 {
			runs[len(runs)-1].last = port
		} else {
			runs = append(runs, portRun{first: port, last: port})
		}
	}
	return runs
}

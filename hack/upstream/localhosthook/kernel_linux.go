package localhosthook

import (
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/kubernetes/pkg/proxy"
	"k8s.io/kubernetes/pkg/proxy/conntrack"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
)

const routeLocalnet = "net/ipv4/conf/all/route_localnet"

// NeedsLocalnetGuard reports whether route_localnet may be set, and says how to
// clear it. Clearing it is left to the operator, because a network plugin may
// rely on it.
func (h *Hook) NeedsLocalnetGuard(sysctl utilsysctl.Interface) bool {
	if h == nil || h.family != v1.IPv4Protocol {
		return false
	}
	value, err := sysctl.GetSysctl(routeLocalnet)
	if err != nil {
		h.logger.Error(err, "Cannot read route_localnet, so the rule that guards it stays")
		return true
	}
	if value != 0 {
		h.logger.Info("route_localnet is set, but kube-proxy no longer needs it; unless a network plugin does, clear it",
			"command", "sysctl -w net.ipv4.conf.all.route_localnet=0")
	}
	return value != 0
}

// WriteExemptions appends to an iptables chain one rule per served address.
// They return rather than accept, so the operator's own rules still apply.
func (h *Hook) WriteExemptions(rules proxyutil.LineBuffer, chain string) {
	if h == nil {
		return
	}
	for _, addr := range h.addresses {
		rules.Write("-A", chain, "-m", "comment", "--comment", `"localhost NodePorts are served from userspace"`,
			"-d", addr.String(), "-j", "RETURN")
	}
}

// ClearKernelFlows deletes the UDP conntrack entries that an earlier kube-proxy
// translated from a loopback NodePort. A busy client would keep such an entry
// alive for ever, and never reach the listener.
//
// Call it after each sync of the rules that succeeded: while the old rules are
// there, the entries come back. It does nothing once it has worked.
func (h *Hook) ClearKernelFlows(ct conntrack.Interface, services proxy.ServicePortMap) {
	if h == nil || h.family != v1.IPv4Protocol || h.kernelFlowsCleared {
		return
	}
	if err := clearKernelFlows(ct, services); err != nil {
		h.logger.Error(err, "Cannot clear old UDP flows to loopback NodePorts; the next sync tries again")
		return
	}
	h.kernelFlowsCleared = true
}

func clearKernelFlows(ct conntrack.Interface, services proxy.ServicePortMap) error {
	// Other ports' translations, such as those of host ports, are not kube-proxy's.
	nodePorts := sets.New[int]()
	for _, port := range services {
		if port.Protocol() == v1.ProtocolUDP && port.NodePort() != 0 {
			nodePorts.Insert(port.NodePort())
		}
	}
	if nodePorts.Len() == 0 {
		return nil
	}
	flows, err := ct.ListEntries(unix.AF_INET)
	if err != nil {
		return err
	}
	_, err = ct.DeleteEntries(unix.AF_INET, slices.DeleteFunc(slices.Clone(flows), func(flow *netlink.ConntrackFlow) bool {
		asked := flow.Forward
		return asked.Protocol != unix.IPPROTO_UDP || !asked.DstIP.IsLoopback() ||
			!nodePorts.Has(int(asked.DstPort)) || asked.DstIP.Equal(flow.Reverse.SrcIP)
	}))
	return err
}

package selfcheck

import (
	"context"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/klog/v2"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

var (
	localhost4 = netip.MustParseAddr("127.0.0.1")
	localhost6 = netip.IPv6Loopback()
)

// node is what is known of the rules on this one.
type node struct {
	// routeLocalnet must be on for a rule to lead loopback's clients to a pod.
	routeLocalnet bool
	// mode is empty if kube-proxy cannot be asked, and the fields below say nothing then.
	mode kubeproxyconfig.ProxyMode
	// takesLoopback is set if iptables mode's settings have it translate 127.0.0.0/8.
	takesLoopback bool
	feature       feature
	// relays4 and relays6 are set where that feature listens on TCP NodePorts, and rejects UDP.
	relays4, relays6 bool
}

// inspectNode makes do without whatever it cannot read.
func inspectNode(ctx context.Context) node {
	value, _ := utilsysctl.New().GetSysctl("net/ipv4/conf/all/route_localnet")
	n := node{routeLocalnet: value == 1}
	if s, err := askKubeProxy(ctx, kubeProxyURL); err == nil {
		n.note(s)
	}
	return n
}

func (n *node) note(s settings) {
	n.mode = s.Mode
	switch s.Mode {
	case kubeproxyconfig.ProxyModeIPTables:
		// Our own kube-proxy serves what iptables mode would translate.
		config := &kubeproxyconfig.KubeProxyConfiguration{Mode: s.Mode, NodePortAddresses: s.NodePortAddresses}
		config.IPTables.LocalhostNodePorts = s.IPTables.LocalhostNodePorts
		selected, _ := localhostproxy.ConfigFor(klog.Logger{}, config, v1.IPv4Protocol)
		n.takesLoopback = len(selected.Addresses) > 0
	case kubeproxyconfig.ProxyModeNFTables:
		n.feature = s.feature
		n.relays4, n.relays6 = s.relaysAt(localhost4), s.relaysAt(localhost6)
	}
}

func (n node) relaysInFamilyOf(addr netip.Addr) bool {
	if addr.Is4() {
		return n.relays4
	}
	return n.relays6
}

// relaysAt follows Kubernetes' ContainsExplicitLoopback, which changed with the beta.
// In neither version does an entry for every address count.
func (s settings) relaysAt(localhost netip.Addr) bool {
	return s.feature != featureOff && slices.ContainsFunc(s.NodePortAddresses, func(entry string) bool {
		prefix, err := netip.ParsePrefix(entry)
		switch {
		case err != nil:
			return entry == kubeproxyconfig.NodePortAddressesLocalhost
		case s.feature == featureAlpha:
			return prefix.Masked().Addr().IsLoopback() && prefix.Addr().Is4() == localhost.Is4()
		default:
			return prefix.Bits() > 0 && prefix.Contains(localhost)
		}
	})
}

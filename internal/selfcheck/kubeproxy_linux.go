package selfcheck

import (
	"context"
	"errors"
	"net/netip"

	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

// node is what is known of the rules on this one.
type node struct {
	// routeLocalnet must be on for a rule to lead loopback's clients to a pod.
	routeLocalnet bool
	// mode is empty if kube-proxy cannot be asked, and the fields below say nothing then.
	mode kubeproxyconfig.ProxyMode
	// takesLoopback is set if iptables mode's settings have it translate 127.0.0.0/8.
	takesLoopback bool
	feature       stockfeature.State
	// relays4 and relays6 are set where nftables mode listens on TCP NodePorts, and rejects UDP.
	relays4, relays6 bool
}

// inspector finds out about this node.
type inspector struct {
	url string
	// last is kube-proxy's last answer, or zero if it has gone since.
	last settings
}

// inspect makes do without whatever it cannot read.
func (i *inspector) inspect(ctx context.Context) node {
	s, err := askKubeProxy(ctx, i.url)
	switch {
	case err == nil:
		i.last = s
	case errors.Is(err, context.DeadlineExceeded):
		// It is there but busy, and its settings do not change while it runs.
	default:
		i.last = settings{}
	}
	value, _ := utilsysctl.New().GetSysctl("net/ipv4/conf/all/route_localnet")
	n := node{routeLocalnet: value == 1}
	n.note(i.last)
	return n
}

func (n *node) note(s settings) {
	n.mode = s.Mode
	switch s.Mode {
	case kubeproxyconfig.ProxyModeIPTables:
		n.takesLoopback = stockfeature.TranslatesLoopback(s.IPTables.LocalhostNodePorts, s.NodePortAddresses)
	case kubeproxyconfig.ProxyModeNFTables:
		n.feature = s.feature
		n.relays4 = s.feature.RelaysAt(stockfeature.Localhost4, s.NodePortAddresses)
		n.relays6 = s.feature.RelaysAt(stockfeature.Localhost6, s.NodePortAddresses)
	}
}

func (n node) relaysInFamilyOf(addr netip.Addr) bool {
	if addr.Is4() {
		return n.relays4
	}
	return n.relays6
}

package selfcheck

import (
	"net/netip"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

func nftablesWith(f stockfeature.State, list ...string) node {
	var n node
	n.note(settings{Mode: kubeproxyconfig.ProxyModeNFTables, NodePortAddresses: list, feature: f})
	return n
}

func TestSuspectsAreOnlyThoseThatFit(t *testing.T) {
	const (
		taken    = localhostproxy.AnsweredElsewhere
		refused  = localhostproxy.Refused
		vanished = localhostproxy.Vanished
	)
	// The sysctl stays on after iptables mode has ceased to need it.
	with := func(s settings) node {
		n := node{routeLocalnet: true}
		n.note(s)
		return n
	}
	optedOut := settings{Mode: kubeproxyconfig.ProxyModeIPTables}
	optedOut.IPTables.LocalhostNodePorts = new(false)
	optedOutWithList := optedOut
	optedOutWithList.NodePortAddresses = []string{"localhost"}
	var (
		onlyIPv6    = with(settings{Mode: kubeproxyconfig.ProxyModeIPTables, NodePortAddresses: []string{"fd00::/8"}})
		byDefault   = with(settings{Mode: kubeproxyconfig.ProxyModeIPTables})
		primaryOnly = with(settings{Mode: kubeproxyconfig.ProxyModeIPTables, NodePortAddresses: []string{"192.0.2.0/24"}})
		nftables    = with(settings{Mode: kubeproxyconfig.ProxyModeNFTables})
		gated       = nftablesWith(stockfeature.Alpha, "primary")
		gatedList   = nftablesWith(stockfeature.Alpha, "primary", "localhost")
		beta        = nftablesWith(stockfeature.Beta, "primary")
		betaList    = nftablesWith(stockfeature.Beta, "primary", "127.0.0.1/32")

		tcp6      = portAt(netip.MustParseAddrPort("[::1]:30000"))
		udp6      = localhostproxy.Port{Socket: localhostproxy.Socket{Address: tcp6.Address, Protocol: v1.ProtocolUDP}}
		published = portAt(netip.MustParseAddrPort("192.0.2.1:30000"))
		mirror    = localhostproxy.Port{Socket: tcp4.Socket, Published: true}
		local     = localhostproxy.Port{Socket: tcp4.Socket, NoLocalEndpoint: true}
	)
	for name, test := range map[string]struct {
		node    node
		port    localhostproxy.Port
		arrival localhostproxy.Arrival
		want    []suspect
	}{
		"iptables mode, and a pod that answers":   {byDefault, tcp4, taken, []suspect{iptablesMode}},
		"iptables mode, and a pod that refuses":   {byDefault, tcp4, refused, []suspect{iptablesMode}},
		"iptables mode, and a one-way pod":        {byDefault, udp4, vanished, []suspect{iptablesMode}},
		"iptables mode, which leaves ::1 alone":   {byDefault, tcp6, vanished, []suspect{firewall}},
		"a list without loopback":                 {primaryOnly, tcp4, taken, []suspect{natRule}},
		"a list with nothing for IPv4":            {onlyIPv6, udp4, vanished, []suspect{iptablesMode}},
		"a list that the flag overrides":          {with(optedOutWithList), tcp4, vanished, []suspect{firewall}},
		"a published loopback port that is taken": {byDefault, mirror, taken, []suspect{natRule}},
		"a published loopback port that refuses":  {gated, mirror, refused, []suspect{firewall, natRule}},
		"a Local policy":                          {with(optedOut), local, vanished, []suspect{localPolicy}},
		"a Local policy that drops nothing":       {nftables, local, vanished, []suspect{firewall}},
		"a drop beside iptables mode":             {with(optedOut), tcp4, vanished, []suspect{firewall}},
		"the gate":                                {gated, tcp6, refused, []suspect{alphaGate}},
		"the gate, and a lost refusal":            {gated, udp4, vanished, []suspect{alphaGate}},
		"the gate, and a lost refusal of a SYN":   {gated, tcp6, vanished, []suspect{alphaGate}},
		"the gate, which drops no SYN":            {gated, tcp4, vanished, []suspect{firewall}},
		"the gate and the list, over UDP":         {gatedList, udp4, refused, []suspect{alphaGate}},
		"the gate and the list, over TCP":         {gatedList, tcp4, refused, []suspect{firewall}},
		"1.38 by default":                         {beta, udp4, refused, []suspect{firewall}},
		"1.38 and the list, over UDP":             {betaList, udp4, vanished, []suspect{loopbackListed}},
		"1.38 and the list, over TCP":             {betaList, tcp4, refused, []suspect{firewall}},
		"1.38 and the other family's list":        {betaList, udp6, refused, []suspect{firewall}},
		"no settings, and a refusal over UDP":     {node{}, udp4, refused, []suspect{loopbackListed, alphaGate, firewall}},
		"a refusal without the gate":              {nftables, tcp4, refused, []suspect{firewall}},
		"a published port that is taken":          {byDefault, published, taken, []suspect{natRule}},
		"a published port that refuses":           {gated, published, refused, []suspect{firewall, natRule}},
		"no settings, and an answer":              {node{routeLocalnet: true}, tcp4, taken, []suspect{iptablesMode}},
		"no settings, and a refusal":              {node{}, tcp4, refused, []suspect{alphaGate, firewall}},
		"no settings, and a drop":                 {node{}, tcp4, vanished, []suspect{firewall}},
		"no settings, and a Local policy":         {node{}, local, vanished, []suspect{localPolicy, firewall}},
	} {
		if got := suspects(test.arrival, test.port, test.node); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

package selfcheck

import (
	"strings"

	v1 "k8s.io/api/core/v1"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

// Fault says why a port's clients do not arrive, in sentences for an operator.
type Fault struct {
	Cause, Fix string
}

type suspect struct {
	cause, fix string
}

var (
	iptablesMode = suspect{"kube-proxy in iptables mode, whose rules take 127.0.0.0/8 by default",
		"set iptables.localhostNodePorts: false in kube-proxy's config file (or --iptables-localhost-nodeports=false if it has none)"}
	alphaGate = suspect{"kube-proxy 1.37 in nftables mode with the feature gate KubeProxyNFTablesLocalhostNodePorts",
		"turn that gate off, or for TCP use the add-on's --kernel-redirect"}
	loopbackListed = suspect{"kube-proxy 1.38 or later in nftables mode, whose nodePortAddresses names loopback",
		"take loopback out of nodePortAddresses in kube-proxy's config file (or out of --nodeport-addresses if it has none)"}
	localPolicy = suspect{"kube-proxy in iptables mode, for a Service with externalTrafficPolicy: Local and no endpoint on this node",
		"set that policy to Cluster"}
	connectHook = suspect{"another program's connect hook, such as Cilium's, which sends them to the pods itself",
		"have that program leave loopback alone, or remove the add-on if you do not need it"}
	firewall = suspect{"a firewall rule", "accept the port on loopback (nft list ruleset and iptables-save show the rules)"}
	natRule  = suspect{"a NAT rule, such as kube-proxy's for a NodePort of that number, or a hostPort's", "remove that rule, or use another port"}
)

// suspects returns what may have kept a client from a port, the likeliest first. Where
// kube-proxy's settings are known, that is nearly always one.
func suspects(arrival localhostproxy.Arrival, port localhostproxy.Port, n node) []suspect {
	addr := port.Address.Addr()
	// The ICMP error of a rule that rejects does not always reach the sender of a datagram, or of a SYN over IPv6.
	unclear := port.Protocol == v1.ProtocolUDP || addr.Is6()
	isLoopbackNodePort := addr.IsLoopback() && !port.Published
	mayBeTranslated := isLoopbackNodePort && addr.Is4() && n.routeLocalnet
	mayBeRejected := isLoopbackNodePort && (arrival == localhostproxy.Refused || unclear)
	mayBeRejectedAsUDP := isLoopbackNodePort && port.Protocol == v1.ProtocolUDP
	mayBeDroppedByPolicy := port.NoLocalEndpoint && arrival == localhostproxy.Vanished

	switch {
	case arrival == localhostproxy.Diverted:
		return []suspect{connectHook}
	case n.takesLoopback && mayBeTranslated:
		// Whatever the client has met, it met on its way to a pod.
		return []suspect{iptablesMode}
	case arrival == localhostproxy.AnsweredElsewhere && n.mode == "" && mayBeTranslated:
		return []suspect{iptablesMode}
	case arrival == localhostproxy.AnsweredElsewhere:
		return []suspect{natRule}
	case n.feature == stockfeature.Alpha && (mayBeRejectedAsUDP || mayBeRejected && !n.relaysInFamilyOf(addr)):
		return []suspect{alphaGate}
	case n.feature == stockfeature.Beta && mayBeRejectedAsUDP && n.relaysInFamilyOf(addr):
		return []suspect{loopbackListed}
	case n.mode == kubeproxyconfig.ProxyModeIPTables && mayBeDroppedByPolicy:
		return []suspect{localPolicy}
	}

	var found []suspect
	add := func(s suspect, fits bool) {
		if fits {
			found = append(found, s)
		}
	}
	add(iptablesMode, n.mode == "" && mayBeTranslated)
	add(localPolicy, n.mode == "" && mayBeDroppedByPolicy)
	add(loopbackListed, n.mode == "" && mayBeRejectedAsUDP)
	add(alphaGate, n.mode == "" && mayBeRejected && arrival == localhostproxy.Refused)
	add(firewall, true)
	add(alphaGate, n.mode == "" && mayBeRejected && arrival == localhostproxy.Vanished)
	// The pod behind such a rule may refuse, or not answer.
	add(natRule, !isLoopbackNodePort)
	return found
}

// leadsToPod is true of the rules that pass a check on.
func (s suspect) leadsToPod() bool {
	return s == iptablesMode || s == natRule
}

func explain(found []suspect) Fault {
	var causes, fixes []string
	for _, s := range found {
		causes, fixes = append(causes, s.cause), append(fixes, s.fix)
	}
	return Fault{
		Cause: "Clients are kept away by " + strings.Join(causes, "; or by ") + ".",
		Fix:   "To fix it, " + strings.Join(fixes, "; or ") + ".",
	}
}

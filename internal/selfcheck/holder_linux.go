package selfcheck

import (
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

// holderFixes say how to have kube-proxy give up the TCP ports that its own feature listens on.
var holderFixes = map[stockfeature.State]string{
	// The kernel redirect is no way out here: it needs the port too.
	stockfeature.Alpha: "Its likely holder is " + alphaGate.cause + ". To fix it, turn that gate off.",
	stockfeature.Beta:  "Its likely holder is " + loopbackListed.cause + ". To fix it, " + loopbackListed.fix + ".",
}

// fixesForHeld returns a fix for each of these ports that kube-proxy wants for itself.
func fixesForHeld(unbound []localhostproxy.Port, thisNode func() node) map[localhostproxy.Socket]string {
	fixes := map[localhostproxy.Socket]string{}
	for _, port := range unbound {
		addr := port.Address.Addr()
		// kube-proxy opens no other socket, whatever its list has.
		isLocalhost := addr == stockfeature.Localhost4 || addr == stockfeature.Localhost6
		mayBeHeld := isLocalhost && port.Protocol == v1.ProtocolTCP && !port.Published && port.Endpoints > 0
		if mayBeHeld && thisNode().relaysInFamilyOf(addr) {
			fixes[port.Socket] = holderFixes[thisNode().feature]
		}
	}
	return fixes
}

// Package stockfeature knows what Kubernetes' own localhost NodePorts, in nftables mode,
// do in each release, and when iptables mode serves loopback.
package stockfeature

import (
	"net/netip"
	"slices"
)

// Gate is the name of their feature gate.
const Gate = "KubeProxyNFTablesLocalhostNodePorts"

// Localhost4 and Localhost6 are the only addresses at which they listen.
var (
	Localhost4 = netip.MustParseAddr("127.0.0.1")
	Localhost6 = netip.IPv6Loopback()
)

// State says whether one kube-proxy has them on, and in which form.
type State int

const (
	// Off is also the state of every release before 1.37.
	Off State = iota
	// Alpha is 1.37's form, which rejects whatever it does not serve.
	Alpha
	// Beta is that of 1.38 and later, which does nothing unless the list names loopback.
	Beta
)

// RelaysAt reports whether kube-proxy listens on TCP NodePorts at localhost, and rejects UDP
// in that family. It follows Kubernetes' ContainsExplicitLoopback, which changed with the
// beta. In neither form does an entry for every address count.
func (s State) RelaysAt(localhost netip.Addr, nodePortAddresses []string) bool {
	return s != Off && slices.ContainsFunc(nodePortAddresses, func(entry string) bool {
		prefix, err := netip.ParsePrefix(entry)
		switch {
		case err != nil:
			return entry == "localhost"
		case s == Alpha:
			return prefix.Masked().Addr().IsLoopback() && prefix.Addr().Is4() == localhost.Is4()
		default:
			return prefix.Bits() > 0 && prefix.Contains(localhost)
		}
	})
}

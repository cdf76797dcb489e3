package localhostproxy

import (
	"cmp"
	"hash/maphash"
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy"
	netutils "k8s.io/utils/net"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
)

// scope says which of a Service port's endpoints a socket leads to.
type scope uint8

const (
	wholeCluster scope = iota
	// thisNodeFirst falls back on the whole cluster.
	thisNodeFirst
	thisNodeOnly
)

// nodePortScope reads the traffic policies. An external policy of Local exists to keep the
// client's address and to save a hop. A loopback client has no address worth keeping, and
// the kernel too lets the node itself reach the whole cluster.
func nodePortScope(port proxy.ServicePort) scope {
	switch {
	case !port.ExternalPolicyLocal():
		return wholeCluster
	case port.InternalPolicyLocal():
		return thisNodeOnly
	default:
		return thisNodeFirst
	}
}

// route sorts a Service port's endpoints by the use that its pool may make of them.
func (run *syncRun) route(port proxy.ServicePort, endpoints []proxy.Endpoint, scope scope) pool.Route {
	var r pool.Route
	if port.SessionAffinityType() == v1.ServiceAffinityClientIP {
		r.Affinity = time.Duration(port.StickyMaxAgeSeconds()) * time.Second
	}

	cluster, local, _, _ := proxy.CategorizeEndpoints(endpoints, port, run.config.NodeName, run.topologyLabels)
	switch scope {
	case wholeCluster:
		r.Preferred = run.addressesOf(cluster)
	case thisNodeOnly:
		r.Preferred = run.addressesOf(local)
	case thisNodeFirst:
		// A terminating local endpoint must not win over a ready remote one.
		if len(local) > 0 && local[0].IsReady() {
			r.Preferred = run.addressesOf(local)
		}
		r.Fallback = slices.DeleteFunc(run.addressesOf(cluster), func(addr netip.AddrPort) bool {
			return slices.Contains(r.Preferred, addr)
		})
	}
	run.shuffle(r.Preferred)
	run.shuffle(r.Fallback)

	if len(r.Preferred)+len(r.Fallback) < len(endpoints) {
		r.Others = map[netip.AddrPort]bool{}
		for _, endpoint := range endpoints {
			r.Others[addressOf(endpoint)] = endpoint.IsServing()
		}
		for _, addr := range slices.Concat(r.Preferred, r.Fallback) {
			delete(r.Others, addr)
		}
	}
	return r
}

// newShuffle returns a function that puts endpoints in an order of its own, so that a
// thousand nodes neither start at one pod nor fail over to one. Each sync gives the
// same order, and so keeps the rotation even.
func newShuffle() func([]netip.AddrPort) {
	seed := maphash.MakeSeed()
	return func(addrs []netip.AddrPort) {
		slices.SortFunc(addrs, func(a, b netip.AddrPort) int {
			return cmp.Compare(maphash.Comparable(seed, a), maphash.Comparable(seed, b))
		})
	}
}

func addressOf(endpoint proxy.Endpoint) netip.AddrPort {
	return netip.AddrPortFrom(addrOf(netutils.ParseIPSloppy(endpoint.IP())), uint16(endpoint.Port()))
}

func (run *syncRun) addressesOf(endpoints []proxy.Endpoint) []netip.AddrPort {
	addrs := make([]netip.AddrPort, 0, len(endpoints))
	for _, endpoint := range endpoints {
		addr := addressOf(endpoint)
		if familyOf(addr.Addr()) == run.config.Family {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

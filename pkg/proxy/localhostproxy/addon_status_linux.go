package localhostproxy

import (
	"net/netip"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// Ports returns every socket that the last sync asked for, in no particular order.
func (a *Addon) Ports() []Port {
	a.syncMu.Lock()
	defer a.syncMu.Unlock()
	if a.released {
		return nil
	}
	var all []Port
	claims, planned, lastUsed := a.claims(), a.table.Ports(), a.table.LastDatagrams()
	lastSent := map[*target]time.Time{}
	for socket, t := range claims {
		if used := lastUsed[socket.inner()]; used.After(lastSent[t]) {
			lastSent[t] = used
		}
	}
	for socket, t := range claims {
		preferred, fallback := t.Pool.Size()
		port := Port{Socket: socket, Service: t.name, UID: types.UID(t.UID), Endpoints: preferred + fallback}
		if a.matchesClusterIP(t) {
			port.ClusterIP = netip.AddrPortFrom(addrOf(t.port.ClusterIP()), uint16(t.port.Port()))
		}
		port.Published = a.published.targets[t.name] == t
		port.NoLocalEndpoint = !port.Published && lacksLocalEndpoint(t)
		port.LastDatagram = lastUsed[socket.inner()]
		rejection := t.Pool.Failure(a.clock.Now(), lastSent[t])
		port.State, port.Cause, port.Fix = a.diagnose(t, planned[socket.inner()], rejection)
		all = append(all, port)
	}
	return all
}

// lacksLocalEndpoint is for a NodePort's target.
func lacksLocalEndpoint(t *target) bool {
	return t.port.ExternalPolicyLocal() && !slices.ContainsFunc(t.endpoints, func(e proxy.Endpoint) bool {
		return e.IsLocal() && (e.IsReady() || e.IsServing() && e.IsTerminating())
	})
}

// matchesClusterIP reports whether a target has endpoints, and its cluster IP leads to the same.
func (a *Addon) matchesClusterIP(t *target) bool {
	if !t.HasEndpoints {
		return false
	}
	isPublished := a.published.targets[t.name] == t
	// With nothing preferred, the fallback is the whole cluster.
	preferred, _ := t.Pool.Size()
	return isPublished || nodePortScope(t.port) == clusterIPScope(t.port) || preferred == 0
}

// Doubt has a TCP port's endpoints probed. It is for a caller that has reason to think
// that they fail, which the port would otherwise learn only from its own clients.
func (a *Addon) Doubt(port Socket) {
	a.table.Doubt(port.inner())
}

// Connections counts each socket's TCP connections and UDP flows.
func (a *Addon) Connections() map[Socket]int {
	counts := map[Socket]int{}
	for protocol, links := range a.table.Links() {
		for _, l := range links {
			counts[Socket{l.Port, v1.Protocol(protocol)}]++
		}
	}
	return counts
}

// SetIntercepted shows in the metrics that these sockets' clients do not arrive. It
// ignores those of another family.
func (a *Addon) SetIntercepted(sockets []Socket) {
	family := a.config.Family
	for _, protocol := range []link.Protocol{link.TCP, link.UDP} {
		count := 0
		for _, s := range sockets {
			if s.inner().Protocol == protocol && familyOf(s.Address.Addr()) == family {
				count++
			}
		}
		unservedPorts.WithLabelValues(string(family), string(protocol), "intercepted").Set(float64(count))
	}
}

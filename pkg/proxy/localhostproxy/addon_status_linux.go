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
	var ports []Port
	unbound, now := a.table.Unbound(), time.Now()
	for socket, t := range a.claims() {
		preferred, fallback := t.Pool.Size()
		port := Port{Socket: socket, Service: t.name, UID: types.UID(t.UID), Endpoints: preferred + fallback}
		if a.matchesClusterIP(t) {
			port.ClusterIP = netip.AddrPortFrom(addrOf(t.port.ClusterIP()), uint16(t.port.Port()))
		}
		if cause := unbound[socket.inner()]; cause != nil {
			port.State = BindFailed
			port.Cause = "The port cannot be bound: " + cause.Error() + "."
			port.Fix = fixForBind(socket.Address, cause)
		} else {
			port.State, port.Cause, port.Fix = a.diagnose(t, now)
		}
		ports = append(ports, port)
	}
	return ports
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

// diagnose is for a port that has not failed to bind.
func (a *Addon) diagnose(t *target, now time.Time) (state PortState, cause, fix string) {
	failure := t.Pool.Failure(now)
	switch {
	case t.name.Protocol == v1.ProtocolSCTP:
		return ProtocolUnsupported, "SCTP cannot be relayed.", "Use the node's IP or the cluster IP."
	case !a.config.serves(t.name.Protocol):
		return ProtocolDisabled, "UDP is off.", "Enable the feature gate LocalhostNodePortUDPProxy."
	case t.port == nil:
		return NoEndpoints, "The Service or its port does not exist, or cannot be served.", "Create it, or correct its name."
	case !t.HasEndpoints && t.port.InternalPolicyLocal() && slices.ContainsFunc(t.endpoints, proxy.Endpoint.IsReady):
		return NoEndpoints, "No endpoint on this node is ready, and the traffic policy is Local.",
			"Run a ready pod here, or set the policy to Cluster."
	case !t.HasEndpoints:
		return NoEndpoints, "The Service has no ready endpoint.", "Check its selector and its pods' readiness."
	case failure != nil:
		return EndpointsFailing, "The last client reached no endpoint: " + failure.Error() + ".",
			"Check the Service's pods, its targetPort and network policies."
	default:
		return Serving, "", ""
	}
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

// Busy reports whether clients wait in a port's queue.
func (a *Addon) Busy(port Socket) bool {
	return a.table.Busy(port.inner())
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

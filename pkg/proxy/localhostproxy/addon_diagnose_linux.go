package localhostproxy

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

const fixForEndpoints = "Check the Service's pods, its targetPort and network policies."

// diagnose says what a socket's clients meet. rejection is why its datagrams reach no endpoint, or nil.
func (a *Addon) diagnose(t *target, port ports.Port, rejection error) (state PortState, cause, fix string) {
	switch {
	case t.name.Protocol == v1.ProtocolSCTP:
		return ProtocolUnsupported, "SCTP cannot be relayed.", "Use the node's IP or the cluster IP."
	case !a.config.serves(t.name.Protocol):
		return ProtocolDisabled, "UDP is off.", "Enable the feature gate LocalhostNodePortUDPProxy."
	case port.State == ports.Unbound:
		fix = cmp.Or(a.fixForHeld(port), fixForBind(port.Socket.Address, port.Cause))
		return BindFailed, fmt.Sprintf("The port cannot be bound: %v.", port.Cause), fix
	case !t.HasEndpoints:
		cause, fix = a.whyNoEndpoints(t)
		return NoEndpoints, cause, fix
	case port.State == ports.Refusing, port.State == ports.Holding:
		return EndpointsFailing, fmt.Sprintf("No endpoint answers (%v), so %s.", port.Cause, outageEffects[port.State]), fixForEndpoints
	case rejection != nil:
		return EndpointsFailing, fmt.Sprintf("The last client reached no endpoint: %v.", rejection), fixForEndpoints
	default:
		return Serving, "", ""
	}
}

// SetFixesForHeld is for a caller that knows which program wants these sockets. While one
// is in use, its text is the fix in [Addon.Ports], the log and the Events. The map is kept.
func (a *Addon) SetFixesForHeld(fixes map[Socket]string) {
	a.fixesForHeld.Store(&fixes)
}

func (a *Addon) fixForHeld(port ports.Port) string {
	if !errors.Is(port.Cause, unix.EADDRINUSE) {
		return ""
	}
	return (*a.fixesForHeld.Load())[socketOf(port.Socket)]
}

func (a *Addon) whyNoEndpoints(t *target) (cause, fix string) {
	switch {
	case t.port == nil:
		return "The Service or its port does not exist, or cannot be served.", "Create it, or correct its name."
	case gapOf(t.port) == LacksPort:
		return fmt.Sprintf("The Service's EndpointSlices list pods, but no %s port named %q.", t.name.Protocol, t.name.Port),
			"If the Service's targetPort is a name, give a port of its pods that name and protocol. " +
				"In a slice that you write yourself, give the port the name and protocol that it has in the Service."
	case gapOf(t.port) == LacksFamily:
		return fmt.Sprintf("The Service's EndpointSlices list pods, but no %s address.", a.config.Family),
			"Give its pods an address of that family, or take the family out of the Service's ipFamilies."
	case t.port.InternalPolicyLocal() && slices.ContainsFunc(t.endpoints, proxy.Endpoint.IsReady):
		return "No endpoint on this node is ready, and the traffic policy is Local.", "Run a ready pod here, or set the policy to Cluster."
	default:
		return "The Service has no ready endpoint.", "Check its selector and its pods' readiness."
	}
}

func gapOf(port proxy.ServicePort) SliceGap {
	if port, ok := port.(interface{ SliceGap() SliceGap }); ok {
		return port.SliceGap()
	}
	return NoGap
}

package localhostproxy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const reasonPortUnavailable = "LocalhostNodePortUnavailable"

var unservedReasons = map[ports.State]string{
	ports.Unbound:  reasonBindFailed,
	ports.Empty:    reasonNoEndpoints,
	ports.Refusing: reasonEndpointsFailing,
	ports.Holding:  reasonEndpointsFailing,
}

// outageEffects says what clients meet in the states that mirror failing endpoints.
var outageEffects = map[ports.State]string{
	ports.Refusing: "the port refuses clients",
	ports.Holding:  "the port holds clients back",
}

// portReporter turns what happens to ports into metrics, logs and Events.
type portReporter struct {
	*reporting
	events   nodeEvents
	changed  func()
	knownFix func(ports.Port) string
	// reported has the unbound ports that have had an Event of their own.
	reported map[link.Socket]bool
}

func newPortReporter(common *reporting) *portReporter {
	return &portReporter{
		reporting: common,
		events:    nodeEvents{Recorder: common.config.Recorder, NodeName: common.config.NodeName, Action: "Bind"},
		changed:   func() {},
		reported:  map[link.Socket]bool{},
	}
}

func (r *portReporter) StateChanged(p ports.Port, from ports.State) {
	r.count(p.Socket.Protocol, from, -1)
	r.count(p.Socket.Protocol, p.State, 1)
	service := refTo(p.Service)
	r.logger.V(2).Info("Localhost port changed state", "socket", p.Socket, "service", service, "state", p.State)
	if r.reported[p.Socket] && p.State.Bound() {
		r.logger.Info("Bound a localhost port that was unavailable", "socket", p.Socket, "service", service)
		note := fmt.Sprintf("Service %s has %s on node %s again.", service, p.Socket, r.events.NodeName)
		r.event(p, v1.EventTypeNormal, reasonRecovered, note)
	}
	delete(r.reported, p.Socket)
	r.logOutage(p)
	r.changed()
}

func (r *portReporter) logOutage(p ports.Port) {
	effect, isOutage := outageEffects[p.State]
	if isOutage && r.faults.count(fault{allFailing, p.Service}, time.Now()) > 0 {
		r.logger.Error(p.Cause, noEndpointAnswers, "service", refTo(p.Service), "portName", p.Service.Port, "socket", p.Socket, "effect", effect)
	}
}

// count moves the gauges that include a port in this state.
func (r *portReporter) count(protocol link.Protocol, state ports.State, change float64) {
	if state.Bound() {
		listeners.WithLabelValues(string(r.config.Family), string(protocol)).Add(change)
	}
	if reason, unserved := unservedReasons[state]; unserved {
		unservedPorts.WithLabelValues(string(r.config.Family), string(protocol), reason).Add(change)
	}
}

func (r *portReporter) Moved(p ports.Port) {
	r.logger.V(2).Info("Localhost port moved to another Service", "socket", p.Socket, "service", refTo(p.Service))
	delete(r.reported, p.Socket)
}

func (r *portReporter) BindFailed(p ports.Port) {
	listenerFailures.WithLabelValues(string(r.config.Family), string(p.Socket.Protocol)).Inc()
}

func (r *portReporter) Overdue(overdue []ports.Port) {
	node := r.events.NodeName
	for _, p := range overdue[:min(len(overdue), maxPortEvents)] {
		r.reported[p.Socket] = true
		service, fix := refTo(p.Service), fixForBind(p.Socket.Address, p.Cause)
		if r.knownFix != nil {
			fix = cmp.Or(r.knownFix(p), fix)
		}
		r.logger.Error(p.Cause, "Cannot serve a port on localhost; still trying", "socket", p.Socket, "service", service, "fix", fix)
		note := fmt.Sprintf("Service %s is not served at %s on node %s: %v. %s", service, p.Socket, node, p.Cause, fix)
		r.event(p, v1.EventTypeWarning, reasonPortUnavailable, note)
	}
	more := len(overdue) - maxPortEvents
	if more > 0 {
		r.logger.Error(overdue[maxPortEvents].Cause, "Cannot serve many more ports on localhost; still trying", "ports", more)
		note := fmt.Sprintf("%d more %s ports cannot be bound on node %s.", more, r.config.Family, node)
		r.events.WarnOnNode(nil, reasonPortUnavailable, note+" Check whether a second localhost proxy runs there.")
	}
}

func (r *portReporter) event(p ports.Port, eventType, reason, note string) {
	service := types.NamespacedName{Namespace: p.Service.Namespace, Name: p.Service.Name}
	r.events.OnPort(service, types.UID(p.UID), socketOf(p.Socket), eventType, reason, note)
}

func fixForBind(addr netip.AddrPort, cause error) string {
	switch {
	case errors.Is(cause, unix.EADDRINUSE):
		command := fmt.Sprintf("ss -tuanp 'sport = :%d'", addr.Port())
		return "Stop the program that holds the port (" + command + " on the node shows it), or use another port."
	case errors.Is(cause, unix.EACCES):
		return "Grant the capability CAP_NET_BIND_SERVICE, or lower the sysctl net.ipv4.ip_unprivileged_port_start."
	case sock.IsOverLimit(cause):
		return "Raise the limit on open files (RLIMIT_NOFILE)."
	default:
		return "Check that the node allows sockets of this family and protocol."
	}
}

func refTo(service link.Service) klog.ObjectRef {
	return klog.KRef(service.Namespace, service.Name)
}

package localhostproxy

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/events"
)

const (
	// reasonRecovered is that of the Event that ends a port's fault.
	reasonRecovered = "LocalhostNodePortRecovered"
	// maxPortEvents is how many ports that fail together get an Event each. The rest
	// share one on the Node, since a single cause is usually behind them all.
	maxPortEvents = 10
)

// nodeEvents records the Events of one node.
type nodeEvents struct {
	// Recorder may be nil, for no Events.
	Recorder events.EventRecorder
	NodeName string
	// Action is what the proxy was doing, such as "Bind".
	Action string
}

// OnPort records an Event for the Service behind a socket. uid may be empty.
func (e nodeEvents) OnPort(service types.NamespacedName, uid types.UID, socket Socket, eventType, reason, note string) {
	regarding := &v1.ObjectReference{
		APIVersion: "v1",
		Kind:       "Service",
		Namespace:  service.Namespace,
		Name:       service.Name,
		UID:        uid,
		// The recorder merges Events with equal references, and those of two sockets must stay apart.
		FieldPath: fmt.Sprintf("spec.ports{%s}", socket),
	}
	e.record(regarding, e.node(), eventType, reason, note)
}

// WarnOnNode records a warning for the Node. related may be nil.
func (e nodeEvents) WarnOnNode(related *v1.ObjectReference, reason, note string) {
	if related == nil {
		related = e.node()
	}
	e.record(e.node(), related, v1.EventTypeWarning, reason, note)
}

// node has the name as its UID, as in the kubelet's Events, so that "kubectl describe" finds it.
func (e nodeEvents) node() *v1.ObjectReference {
	return &v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: e.NodeName, UID: types.UID(e.NodeName)}
}

func (e nodeEvents) record(regarding, related *v1.ObjectReference, eventType, reason, note string) {
	if e.Recorder != nil {
		e.Recorder.Eventf(regarding, related, eventType, reason, e.Action, "%s", note)
	}
}

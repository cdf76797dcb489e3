package localhostproxy

// The files whose names begin with "addon", here and below, have what only the add-on
// needs. The rest builds and passes its tests without them, and the patch leaves them out.

import (
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"
)

// PortState is what a port's clients meet.
type PortState string

const (
	Serving     PortState = "serving"
	NoEndpoints PortState = reasonNoEndpoints
	// EndpointsFailing means that none answers. A TCP port then refuses, or holds SYNs back.
	EndpointsFailing    PortState = reasonEndpointsFailing
	BindFailed          PortState = reasonBindFailed
	ProtocolDisabled    PortState = reasonProtocolDisabled
	ProtocolUnsupported PortState = reasonProtocolUnsupported
)

// Port is a copy of what a Proxy knows of one socket, bound or not.
type Port struct {
	Socket
	Service proxy.ServicePortName
	// UID is the Service's, if its ServicePort has a method UID.
	UID   types.UID
	State PortState
	// Published is false for a NodePort.
	Published bool
	// Endpoints counts those that new clients may reach.
	Endpoints int
	// Cause and Fix are sentences for an operator, and empty if the port has no fault.
	Cause, Fix string
	// ClusterIP is valid if there are endpoints, and a client of that address would
	// reach the same ones.
	ClusterIP netip.AddrPort
	// NoLocalEndpoint is set for a NodePort whose external policy is Local, while this
	// node has no endpoint. kube-proxy's rules then drop clients from other hosts.
	NoLocalEndpoint bool
	// LastDatagram is when a UDP port last had traffic, or zero.
	LastDatagram time.Time
}

// Snapshot is a proxy's ports, connections, flows and affinity, on their way to one of
// the same family. That may be in another process, and of another release.
type Snapshot struct {
	// Data is JSON, and names its own format version.
	Data []byte
	// Descriptors are in the order that Data needs.
	Descriptors []int
	// Refusing is set if a TCP port among them refuses its clients.
	Refusing bool
}

// SliceGap is why a Service's EndpointSlices list pods, yet give none for one of its ports.
// A ServicePort may have a method of this name, which returns it.
type SliceGap uint8

const (
	NoGap SliceGap = iota
	// LacksPort means that they have no port of its name and protocol.
	LacksPort
	// LacksFamily means that they have no address of its IP family.
	LacksFamily
)

// planner is like nodePorts, for other sockets.
type planner interface {
	// update brings its targets in step with a sync.
	update(*syncRun)
	// claim adds the sockets that it asks for, whether or not their protocol is served.
	claim(sockets map[Socket]*target)
}

// Events records those of one node.
type Events = nodeEvents

const (
	// ReasonRecovered is that of the Event that ends a port's fault.
	ReasonRecovered = reasonRecovered
	// MaxPortEvents is how many ports that fail together get an Event each.
	MaxPortEvents = maxPortEvents
)

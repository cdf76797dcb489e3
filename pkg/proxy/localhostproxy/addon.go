package localhostproxy

// The files whose names begin with "addon", here and below, have what only the add-on
// needs. The rest builds and passes its tests without them, and the patch leaves them out.

import (
	"net/netip"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"
)

// PortState is what a port's clients meet.
type PortState string

const (
	Serving     PortState = "serving"
	NoEndpoints PortState = reasonNoEndpoints
	// EndpointsFailing means that the last client reached none.
	EndpointsFailing    PortState = "endpoints_failing"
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
	// Endpoints counts those that new clients may reach.
	Endpoints int
	// Cause and Fix are sentences for an operator, and empty if the port has no fault.
	Cause, Fix string
	// ClusterIP is valid if there are endpoints, and a client of that address would
	// reach the same ones.
	ClusterIP netip.AddrPort
}

// Snapshot is a proxy's ports, connections, flows and affinity, on their way to one of
// the same family. That may be in another process, and of another release.
type Snapshot struct {
	// Data is JSON, and names its own format version.
	Data []byte
	// Descriptors are in the order that Data needs.
	Descriptors []int
}

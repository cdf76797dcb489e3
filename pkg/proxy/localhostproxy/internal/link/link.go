// Package link has the plain values by which the layers name things to each
// other. It owns nothing, and every layer may import it.
package link

import "net/netip"

// Protocol is spelled as in a Service.
type Protocol string

const (
	TCP Protocol = "TCP"
	UDP Protocol = "UDP"
)

// Socket is an address and protocol to listen on.
type Socket struct {
	Address  netip.AddrPort
	Protocol Protocol
}

func (s Socket) String() string {
	return s.Address.String() + "/" + string(s.Protocol)
}

// Service names one port of a Service.
type Service struct {
	Namespace, Name, Port string
}

// Link is the way that one TCP connection or UDP flow takes.
type Link struct {
	Service Service
	Client  netip.AddrPort
	// Port is where the client asked. Endpoint is not valid until one is tried.
	Port, Endpoint netip.AddrPort
	// Tag is what the Filter has said of the client.
	Tag uint8
}

// To returns the same client's way to an endpoint.
func (l Link) To(endpoint netip.AddrPort) Link {
	l.Endpoint = endpoint
	return l
}

// Direction is the way in which bytes pass.
type Direction uint8

const (
	ToClient Direction = iota
	ToEndpoint
)

package localhostproxy

import (
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/events"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// Config says what a Proxy serves. [ConfigFor] starts one from kube-proxy's
// configuration.
type Config struct {
	// Family is the IP family of the Services and of Addresses.
	Family v1.IPFamily
	// Addresses are the loopback addresses that serve every NodePort.
	Addresses []netip.Addr
	// NodeName is matched against topology hints, and named in Events.
	NodeName string
	// UDP serves UDP NodePorts as well as TCP ones.
	UDP bool
	// Recorder gets an Event when a port cannot be bound, and when it can again.
	// Nil means no Events.
	Recorder events.EventRecorder
	// BindGrace is how long a port may fail to bind before that is reported.
	// Zero means 3 seconds.
	BindGrace time.Duration
	// HandshakeMark, unless zero, is the packet mark of the ports' SYN-ACKs, by which a rule
	// can tell them from another program's. It takes CAP_NET_ADMIN.
	HandshakeMark uint32

	// replacesKernelUDP is set where the kernel would serve UDP on Addresses if
	// this Proxy were not in use.
	replacesKernelUDP bool
}

func (c *Config) serves(protocol v1.Protocol) bool {
	if protocol == v1.ProtocolUDP {
		return c.UDP
	}
	return protocol == v1.ProtocolTCP
}

// Socket is an address and protocol to listen on.
type Socket struct {
	Address  netip.AddrPort
	Protocol v1.Protocol
}

// String returns a form like "127.0.0.1:30080/TCP".
func (s Socket) String() string {
	return s.inner().String()
}

func (s Socket) inner() link.Socket {
	return link.Socket{Address: s.Address, Protocol: link.Protocol(s.Protocol)}
}

func socketOf(s link.Socket) Socket {
	return Socket{Address: s.Address, Protocol: v1.Protocol(s.Protocol)}
}

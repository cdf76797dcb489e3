package rootless

import (
	"net/netip"
	"strings"

	"github.com/rootless-containers/rootlesskit/v3/pkg/port"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// specFor returns the mapping that publishes socket at the same address of the
// real host.
//
// A mapping has no owner, but RootlessKit keeps its text as given. So ours spell
// the child's address as no person or other program does: as an IPv6 address in
// full. That tells them apart after a restart or a crash, with no state to keep.
//
// The protocol names no family, because k3s panics at a mapping with one like "tcp4".
func specFor(socket localhostproxy.Socket) port.Spec {
	addr, number := socket.Address.Addr(), int(socket.Address.Port())
	return port.Spec{
		Proto:      strings.ToLower(string(socket.Protocol)),
		ParentIP:   addr.String(),
		ParentPort: number,
		ChildIP:    netip.AddrFrom16(addr.As16()).StringExpanded(),
		ChildPort:  number,
	}
}

// socketOf returns the socket that spec publishes, if spec is one of ours.
func socketOf(spec port.Spec) (socket localhostproxy.Socket, ours bool) {
	addr, err := netip.ParseAddr(spec.ParentIP)
	socket = localhostproxy.Socket{
		Address:  netip.AddrPortFrom(addr, uint16(spec.ParentPort)),
		Protocol: v1.Protocol(strings.ToUpper(spec.Proto)),
	}
	return socket, err == nil && addr.IsLoopback() && spec == specFor(socket)
}

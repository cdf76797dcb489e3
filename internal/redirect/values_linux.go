package redirect

import (
	"encoding/binary"
	"net/netip"
	"slices"
)

// address is one as the programs see it. An IPv4 one is mapped, so that IPv6 sockets find it too.
type address struct {
	IP [16]byte
	// Port is in network order, in a word of the machine's own.
	Port uint32
}

const addressSize = 20

func addressOf(addr netip.AddrPort) address {
	return address{addr.Addr().As16(), uint32(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, addr.Port())))}
}

func (a address) addrPort() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(a.IP).Unmap(), binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, uint16(a.Port))))
}

// trialValue has the hook send one socket to an address, and note what that had asked for.
type trialValue struct {
	To, Seen address
}

// routeValue is a route as the programs see it.
type routeValue struct {
	To address
	// The kernel first tries every second port of its range. FirstPort and Ports describe those,
	// and Ports is 0 if the hook need not look at them.
	FirstPort, Ports uint32
	// Tuple ends with the kernel's struct bpf_sock_tuple for a packet from To, which has TupleSize
	// bytes. So the local port, which the hook fills in, comes last in both families.
	TupleSize uint32
	Tuple     [tupleRoom]byte
}

const (
	// These are offsets in a trialValue and a routeValue.
	seenField                                              = 20
	firstPortField, portsField, tupleSizeField, tupleField = 20, 24, 28, 32

	ipv4TupleSize, ipv6TupleSize, tupleRoom = 12, 36, 40
)

func valueOf(r route) routeValue {
	value := routeValue{To: addressOf(r.ClusterIP)}
	if r.Sources == (sources{}) {
		return value
	}
	value.FirstPort = uint32(r.Sources.FirstPort)
	value.Ports = uint32(r.Sources.LastPort-r.Sources.FirstPort)/2 + 1
	tuple := slices.Concat(r.ClusterIP.Addr().AsSlice(), r.Sources.Address.AsSlice())
	tuple = binary.BigEndian.AppendUint16(tuple, r.ClusterIP.Port())
	tuple = binary.BigEndian.AppendUint16(tuple, 0)
	value.TupleSize = uint32(copy(value.Tuple[tupleRoom-len(tuple):], tuple))
	return value
}

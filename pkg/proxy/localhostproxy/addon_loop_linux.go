package localhostproxy

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// An endpoint can lead back to a port that is not on loopback, through NAT or through
// another node. Addresses do not show that, so what such a port relays carries the
// count of its passes in its TTL: 208 after one, 192 after two, and so on. Systems
// send with 64, 128 or 255, and no path is long enough to blur that.
const (
	unmarkedTTL = 224
	ttlPerPass  = 16
	// maxPasses allows a short chain of proxies.
	maxPasses = 3
)

var errLoop = errors.New("the traffic goes round in a loop")

func passesOf(ttl int) uint8 {
	passes := (unmarkedTTL - ttl) / ttlPerPass
	if passes < 1 || passes > maxPasses {
		return 0
	}
	return uint8(passes)
}

// markPass is for a socket that is to reach the endpoint of l.
func markPass(l link.Link, fd int) error {
	if l.Port.Addr().IsLoopback() {
		return nil
	}
	level, option := forFamily(l.Endpoint, unix.IP_TTL, unix.IPV6_UNICAST_HOPS)
	ttl := unmarkedTTL - ttlPerPass*int(l.Tag+1)
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, ttl))
}

// passesOfConnection is for a socket that has been accepted at port.
func passesOfConnection(port netip.AddrPort, fd int) uint8 {
	if port.Addr().IsLoopback() {
		return 0
	}
	// TCP has no multicast, and Linux keeps the handshake's TTL in this option.
	level, option := forFamily(port, unix.IP_MULTICAST_TTL, unix.IPV6_MULTICAST_HOPS)
	ttl, _ := unix.GetsockoptInt(fd, level, option)
	return passesOf(ttl)
}

// askForTTLs has each datagram of a UDP port come with its TTL, as the only control message.
func askForTTLs(port link.Socket, fd int) error {
	if port.Protocol != link.UDP || port.Address.Addr().IsLoopback() {
		return nil
	}
	level, option := forFamily(port.Address, unix.IP_RECVTTL, unix.IPV6_RECVHOPLIMIT)
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, 1))
}

func passesOfDatagram(control []byte) uint8 {
	if len(control) == 0 {
		return 0
	}
	_, ttl, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil || len(ttl) != 4 {
		return 0
	}
	return passesOf(int(binary.NativeEndian.Uint32(ttl)))
}

func forFamily(addr netip.AddrPort, ipv4Option, ipv6Option int) (level, option int) {
	if addr.Addr().Is4() {
		return unix.IPPROTO_IP, ipv4Option
	}
	return unix.IPPROTO_IPV6, ipv6Option
}

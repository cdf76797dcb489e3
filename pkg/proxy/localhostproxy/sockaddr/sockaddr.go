// Package sockaddr converts between netip's addresses and those of system calls.
package sockaddr

import (
	"net/netip"
	"syscall"
)

// Domain returns the address family of a socket for addr.
func Domain(addr netip.AddrPort) int {
	if addr.Addr().Is4() {
		return syscall.AF_INET
	}
	return syscall.AF_INET6
}

// From returns addr in the form that bind, connect and sendto take.
func From(addr netip.AddrPort) syscall.Sockaddr {
	if addr.Addr().Is4() {
		return &syscall.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	return &syscall.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
}

// AddrPort undoes From. The result is not valid unless sa is an IP address.
func AddrPort(sa syscall.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *syscall.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *syscall.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

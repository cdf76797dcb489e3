package rootless

import (
	"errors"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// isHeld reports whether some process in this network namespace holds socket.
// It binds but never listens, so no client can reach the test.
func isHeld(socket localhostproxy.Socket) bool {
	addr, number := socket.Address.Addr(), int(socket.Address.Port())
	domain, kind := unix.AF_INET6, unix.SOCK_DGRAM
	var sockaddr unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.As16(), Port: number}
	if addr.Is4() {
		domain, sockaddr = unix.AF_INET, &unix.SockaddrInet4{Addr: addr.As4(), Port: number}
	}
	if socket.Protocol == v1.ProtocolTCP {
		kind = unix.SOCK_STREAM
	}
	fd, err := unix.Socket(domain, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	// Connections in TIME_WAIT do not count.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	return errors.Is(unix.Bind(fd, sockaddr), unix.EADDRINUSE)
}

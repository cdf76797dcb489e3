package rootless

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// isHeld reports whether some process in this network namespace holds socket.
// It binds but never listens, so no client can reach the test.
func isHeld(socket localhostproxy.Socket) bool {
	kind := unix.SOCK_DGRAM
	if socket.Protocol == v1.ProtocolTCP {
		kind = unix.SOCK_STREAM
	}
	fd, err := unix.Socket(sockaddr.Domain(socket.Address), kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer func() { _ = unix.Close(fd) }()
	// Connections in TIME_WAIT do not count.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	err = syscall.Bind(fd, sockaddr.From(socket.Address))
	return errors.Is(err, unix.EADDRINUSE)
}

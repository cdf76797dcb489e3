package publish

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// CheckPrivilege returns an error for the first entry whose port this process
// may not bind. A pod that failed later would have replaced one that works.
func CheckPrivilege(entries []Entry) error {
	for _, e := range entries {
		if !mayBind(e.port) {
			return fmt.Errorf("--publish %q: binding port %d takes the capability CAP_NET_BIND_SERVICE, which the overlay deploy/publish grants", e, e.port)
		}
	}
	return nil
}

// mayBind asks the kernel, which checks the privilege before it checks whether
// the port is free. A socket that shares its address and never listens is in
// nobody's way.
func mayBind(port uint16) bool {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer func() { _ = unix.Close(fd) }()
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	err = syscall.Bind(fd, sockaddr.From(netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)))
	return !errors.Is(err, unix.EACCES)
}

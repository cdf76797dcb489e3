package publish

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// CheckPrivilege returns an error for the first entry whose port this process
// may not bind. A pod that failed later would have replaced one that works.
func CheckPrivilege(entries []Entry) error {
	for _, e := range entries {
		if !mayBind(e.port) {
			if raiseBindCapability(); !mayBind(e.port) {
				return fmt.Errorf("--publish %q: binding port %d takes the capability CAP_NET_BIND_SERVICE, which the overlay deploy/publish grants", e, e.port)
			}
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
	return !errors.Is(unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: int(port)}), unix.EACCES)
}

// raiseBindCapability makes CAP_NET_BIND_SERVICE effective if it is permitted.
//
// A container that is not root gets a capability only through its program file.
// The image marks this one as permitted but not effective, because the kernel
// refuses to run a file with an effective capability that the pod has dropped.
func raiseBindCapability() {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if unix.Capget(&header, &sets[0]) != nil {
		return
	}
	sets[0].Effective |= sets[0].Permitted & (1 << unix.CAP_NET_BIND_SERVICE)
	// Capabilities are per thread. This fails in a build with cgo, which the
	// image's is not; the caller finds out by trying to bind.
	_, _, _ = syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets[0])), 0)
}

package sock

// This file has the two calls that x/sys lacks.

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// memoryInfo returns a socket's counters, indexed by the SK_MEMINFO constants.
func memoryInfo(fd int) (info [unix.SK_MEMINFO_VARS]uint32, err error) {
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	if errno == 0 && uintptr(size) < unsafe.Sizeof(info) {
		// An emulator may know the option only as one number.
		errno = unix.ENOPROTOOPT
	}
	if errno != 0 {
		return info, os.NewSyscallError("getsockopt", errno)
	}
	return info, nil
}

// disconnect connects a socket to no address, which resets a TCP connection.
func disconnect(fd int) {
	none := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&none)), unsafe.Sizeof(none))
}

package sock

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// ErrDescriptorLimit says that a socket would have taken from the descriptors
// that are left for other Services, or for the rest of the process.
var ErrDescriptorLimit = errors.New("too few file descriptors are left")

// OpenFilesLimit returns RLIMIT_NOFILE.
func OpenFilesLimit() int {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	// If the limit cannot be read, the kernel still enforces it.
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return int(min(limit.Cur, 1<<30))
}

// Ceilings returns the lowest descriptor that a client may not keep, and the same
// for a port. Ports get more, so that a new Service is bound even while clients
// are being turned away.
//
// The kernel hands out the lowest free number, so a proxy that keeps no number
// above a ceiling leaves all those above it to the rest of the process. That
// needs no counting, and holds for any number of proxies together.
func Ceilings() (client, port int) {
	limit := OpenFilesLimit()
	reserve := min(max(limit/8, 64), 1024)
	return limit - reserve, limit - reserve/2
}

// FreeFrom returns how many descriptors are there for clients from fd up, which
// is about how many are free if fd is new.
func FreeFrom(fd int) int {
	ceiling, _ := Ceilings()
	return ceiling - fd
}

// IsOverLimit reports whether a call failed for lack of descriptors.
func IsOverLimit(err error) bool {
	return errors.Is(err, ErrDescriptorLimit) || errors.Is(err, unix.EMFILE)
}

var shortages = []error{
	ErrDescriptorLimit, unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS, unix.ENOSPC,
	// Out of ephemeral ports.
	unix.EADDRNOTAVAIL, unix.EADDRINUSE, unix.EAGAIN,
}

// IsLocal reports whether a dial failed for lack of something on this node, and
// so says nothing about the endpoint.
func IsLocal(err error) bool {
	return slices.ContainsFunc(shortages, func(shortage error) bool { return errors.Is(err, shortage) })
}

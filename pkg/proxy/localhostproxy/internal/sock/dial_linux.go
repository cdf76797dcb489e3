package sock

import (
	"errors"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// errSelfConnect is for a dial whose source is its destination. The kernel may pick
// that if the endpoint is on this node and nothing listens there. The socket would
// then echo the client's bytes.
var errSelfConnect = os.NewSyscallError("connect", unix.ECONNREFUSED)

// ErrSilent says that a SYN has had no answer.
var ErrSilent = os.NewSyscallError("connect", unix.ETIMEDOUT)

// StartConnect starts a TCP dial, and returns the socket and its source. The socket
// turns writable when the dial has ended. The kernel picks the source unless from is
// valid, which may be that of a Reusable socket in TIME_WAIT.
//
// net.Dialer will not do. If an endpoint accepts, answers and resets before the dial
// is noticed, that reports a failed dial and discards the answer.
func StartConnect(from, to netip.AddrPort, prepare func(fd int) error) (*Conn, netip.AddrPort, error) {
	fd, err := unix.Socket(sockaddr.Domain(to), unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, netip.AddrPort{}, os.NewSyscallError("socket", err)
	}
	source, err := connect(fd, from, to, prepare)
	if err != nil {
		_ = unix.Close(fd)
		return nil, netip.AddrPort{}, err
	}
	return FromFD(fd), source, nil
}

func connect(fd int, from, to netip.AddrPort, prepare func(fd int) error) (source netip.AddrPort, err error) {
	if FreeFrom(fd) <= 0 {
		return source, ErrDescriptorLimit
	}
	if err := errors.Join(prepareStream(fd), prepare(fd)); err != nil {
		return source, err
	}
	if from.IsValid() {
		Reusable(fd)
		if err := syscall.Bind(fd, sockaddr.From(from)); err != nil {
			return source, os.NewSyscallError("bind", err)
		}
	}
	err = syscall.Connect(fd, sockaddr.From(to))
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return source, os.NewSyscallError("connect", err)
	}
	capNewBuffer(fd)
	name, _ := syscall.Getsockname(fd)
	source = sockaddr.AddrPort(name)
	if source == to {
		return source, errSelfConnect
	}
	return source, nil
}

// Reusable lets a later dial take over the source of this one while it is in TIME_WAIT.
func Reusable(fd int) {
	// If this fails, so does that dial, and the kernel picks a source for it.
	_ = setReuse(fd, 1)
}

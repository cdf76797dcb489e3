package sock

import (
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// InheritPort takes over a socket that another process has bound, and gives it this
// process's options. It closes fd, even if there is an error.
func InheritPort(fd int, s link.Socket, filter link.Filter) (*Port, error) {
	file := os.NewFile(uintptr(fd), s.String())
	defer func() { _ = file.Close() }()
	p := &Port{Socket: s, filter: filter}
	if s.Protocol == link.TCP && !listens(fd) {
		// Its last owner may have shut it down twice. See Refuse.
		disconnect(fd)
	}
	if err := p.configure(fd); err != nil {
		return nil, err
	}
	if s.Protocol == link.UDP {
		conn, err := net.FilePacketConn(file)
		if err != nil {
			return nil, cause(err)
		}
		p.Conn = NewConn(conn.(pollable))
		return p, nil
	}
	unfixBuffers(fd)
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, cause(err)
	}
	p.Conn = NewConn(listener.(pollable))
	// Clients in the queue may be from a time when the port held.
	p.hasHeld.Store(p.Busy())
	return p, nil
}

// unfixBuffers leaves the kernel to size those of a listener's new clients, whatever the socket's
// last owner has set. Before Linux 5.14 that cannot be undone.
func unfixBuffers(fd int) {
	locks, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
	if locks != 0 {
		_ = setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, QuietBuffer/2)
		_ = setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0)
		_ = setOption(fd, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, 1<<30)
	}
}

// DiscardPort is [Port.Unbind] for a socket that another process has bound.
func DiscardPort(fd int) {
	(&Port{Conn: FromFD(fd)}).Unbind()
}

// Busy reports whether clients wait in the port's queue.
func (p *Port) Busy() bool {
	return Poll(p.FD, unix.POLLIN)&unix.POLLIN != 0
}

package sock

import (
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// InheritPort takes over a socket that another process has bound, and gives it this
// process's options. It closes fd, even if there is an error.
func InheritPort(fd int, s link.Socket, options PortOptions) (*Port, error) {
	file := os.NewFile(uintptr(fd), s.String())
	defer func() { _ = file.Close() }()
	p := &Port{Socket: s, options: options}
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
	listener, err := net.FileListener(file)
	if err != nil {
		return nil, cause(err)
	}
	p.Conn = NewConn(listener.(pollable))
	return p, nil
}

// DiscardPort is [Port.Unbind] for a socket that another process has bound.
func DiscardPort(fd int) {
	(&Port{Conn: FromFD(fd)}).Unbind()
}

// Busy reports whether clients wait in the port's queue.
func (p *Port) Busy() bool {
	return Poll(p.FD, unix.POLLIN)&unix.POLLIN != 0
}

package sock

import (
	"context"
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// loopbackSegment stands in for loopback's 64 KiB, of which a small buffer could not hold one.
// The kernel still passes segments on in large packets.
const loopbackSegment = 16 << 10

// Port is a bound socket, which takes clients or refuses them.
type Port struct {
	*Conn
	link.Socket
	// Accepted counts the TCP clients so far.
	Accepted atomic.Uint64
	filter   link.Filter
	// hasHeld is set once Hold has been used.
	hasHeld atomic.Bool
}

// Bind returns a port that takes clients. Its address need not be assigned yet.
// A TCP port listens even if it is about to refuse: only then does the kernel check
// later binds against it.
func Bind(s link.Socket, filter link.Filter) (*Port, error) {
	p := &Port{Socket: s, filter: filter}
	conn, err := p.bind(func(int) error { return nil })
	if err != nil {
		return nil, err
	}
	p.Conn = conn
	return p, nil
}

func (p *Port) bind(prepare func(fd int) error) (*Conn, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	config.Control = control(func(fd int) error {
		if _, ceiling := Ceilings(); fd >= ceiling {
			return ErrDescriptorLimit
		}
		return errors.Join(p.configure(fd), prepare(fd))
	})
	if p.Protocol == link.UDP {
		return p.bindUDP(config)
	}
	listener, err := config.Listen(context.Background(), "tcp", p.Address.String())
	if err != nil {
		return nil, cause(err)
	}
	return NewConn(listener.(*net.TCPListener)), nil
}

// configure sets every option of a port, whether or not it is bound yet. A TCP client's socket inherits them.
func (p *Port) configure(fd int) error {
	err := errors.Join(
		setOption(fd, unix.IPPROTO_IP, unix.IP_FREEBIND, 1),
		p.filter.PreparePort(p.Socket, fd),
	)
	if p.Protocol == link.UDP {
		return errors.Join(err, setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, udpQueueSize))
	}
	if p.Address.Addr().IsLoopback() {
		// Loopback has no congestion, yet BBR would pace each packet with a timer.
		// Reno is in every kernel. Where it is forbidden, streams are only slower.
		_ = unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
		err = errors.Join(err, setOption(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG, loopbackSegment))
	}
	return errors.Join(err, prepareStream(fd))
}

// Accept waits for a TCP client, and returns its socket and address.
func (p *Port) Accept() (*Conn, netip.AddrPort, error) {
	conn, err := p.file.(*net.TCPListener).AcceptTCP()
	if err != nil {
		return nil, netip.AddrPort{}, cause(err)
	}
	p.Accepted.Add(1)
	accepted := NewConn(conn)
	capNewBuffer(accepted.FD)
	p.unhold(accepted.FD)
	return accepted, conn.RemoteAddr().(*net.TCPAddr).AddrPort(), nil
}

// Queued returns how many TCP clients wait for Accept.
func (p *Port) Queued() int {
	// That is what the field means for a listener.
	return int(tcpInfo(p.FD).Unacked)
}

// Refuse makes the kernel turn clients away, and keeps the port.
func (p *Port) Refuse() error {
	if p.Protocol == link.UDP {
		return p.refuseUDP()
	}
	err := setReuse(p.FD, 0)
	// Later clients would inherit a second shutdown, and seem to have closed their side.
	if !listens(p.FD) {
		return err
	}
	// This resets the clients in the queue.
	_ = unix.Shutdown(p.FD, unix.SHUT_RD)
	// It also makes the kernel forget TCP_MAXSEG.
	return errors.Join(err, p.configure(p.FD))
}

func listens(fd int) bool {
	accepts, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
	return accepts != 0
}

// Reopen undoes Refuse.
func (p *Port) Reopen() error {
	if err := setReuse(p.FD, 1); err != nil {
		return err
	}
	if p.Protocol == link.UDP {
		return p.reopenUDP()
	}
	// The kernel cuts the backlog down to net.core.somaxconn.
	return os.NewSyscallError("listen", unix.Listen(p.FD, math.MaxInt32))
}

// setReuse must be on while a TCP socket listens, or connections in TIME_WAIT
// would keep the next process from binding. It must be off while the socket
// refuses, or any program could bind over it.
func setReuse(fd, on int) error {
	return setOption(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, on)
}

// Seal makes a TCP port refuse new clients for good, and keeps those in its queue,
// which closing it would reset. It ties the socket to a device that does not exist.
func (p *Port) Seal() {
	// Before Linux 5.7 this takes CAP_NET_RAW. Without it, a client that comes just as
	// the port closes may be reset in place of being refused.
	_ = setOption(p.FD, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, math.MaxInt32)
}

// Unbind closes the port. A child process may hold its socket too, between its
// fork and its exec; a TCP socket stops taking clients all the same.
func (p *Port) Unbind() {
	_ = unix.Shutdown(p.FD, unix.SHUT_RD)
	p.Close()
}

package sock

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// udpQueueSize is asked for as a port's receive buffer, which all its clients
// share. The kernel cuts it down to net.core.rmem_max.
const udpQueueSize = 4 << 20

// ErrUnassigned says that a UDP port cannot refuse until the node has its address.
var ErrUnassigned = errors.New("the node does not have the address")

func (p *Port) bindUDP(config net.ListenConfig) (*Conn, error) {
	conn, err := config.ListenPacket(context.Background(), "udp", p.Address.String())
	if err != nil {
		return nil, cause(err)
	}
	return NewConn(conn.(*net.UDPConn)), nil
}

func (p *Port) refuseUDP() error {
	// Connected to itself it matches no client, so each gets "port unreachable".
	if err := syscall.Connect(p.FD, sockaddr.From(p.Address)); err != nil {
		return ErrUnassigned
	}
	return nil
}

// reopenUDP replaces p.Conn, because an IPv6 socket never forgets its peer. The two
// overlap, so that the port is never free.
func (p *Port) reopenUDP() error {
	replacement, err := p.bind(func(fd int) error { return setReuse(fd, 1) })
	if err != nil {
		return err
	}
	p.Close()
	p.Conn = replacement
	return setReuse(p.FD, 0)
}

// DialUDP returns a socket that exchanges datagrams with one address alone, and its
// source. The kernel picks that unless from is valid.
func DialUDP(from, to netip.AddrPort, prepare func(fd int) error) (*Conn, netip.AddrPort, error) {
	dialer := net.Dialer{Control: control(func(fd int) error {
		if FreeFrom(fd) <= 0 {
			return ErrDescriptorLimit
		}
		// Package net allows broadcasts, but an endpoint is one host.
		return errors.Join(setOption(fd, unix.SOL_SOCKET, unix.SO_BROADCAST, 0), prepare(fd))
	})}
	if from.IsValid() {
		dialer.LocalAddr = net.UDPAddrFromAddrPort(from)
	}
	conn, err := dialer.DialContext(context.Background(), "udp", to.String())
	if err != nil {
		return nil, netip.AddrPort{}, cause(err)
	}
	source := conn.LocalAddr().(*net.UDPAddr).AddrPort()
	if source == to {
		_ = conn.Close()
		return nil, netip.AddrPort{}, errSelfConnect
	}
	return NewConn(conn.(*net.UDPConn)), source, nil
}

// Datagram is room for the largest that there can be, and for what came with it.
type Datagram struct {
	Payload []byte
	Control []byte
	From    netip.AddrPort

	payload [64 << 10]byte
	control [64]byte
}

// Receive fills d with the next datagram, if one is queued.
func (c *Conn) Receive(d *Datagram) error {
	size, controlSize, _, from, err := syscall.Recvmsg(c.FD, d.payload[:], d.control[:], 0)
	if err != nil {
		return err
	}
	d.Payload = d.payload[:size]
	d.Control = d.control[:controlSize]
	d.From = sockaddr.AddrPort(from)
	return nil
}

// Send sends one datagram, or fails at once if there is no room for it. A connected
// socket takes the zero AddrPort. Any goroutine may call it, even while c is being closed.
func (c *Conn) Send(payload []byte, to netip.AddrPort) error {
	var err error
	closed := c.raw.Control(func(fd uintptr) {
		if to.IsValid() {
			err = syscall.Sendto(int(fd), payload, 0, sockaddr.From(to))
		} else {
			_, err = syscall.Write(int(fd), payload)
		}
	})
	if closed != nil {
		return net.ErrClosed
	}
	return err
}

// Drops returns the kernel's count of the datagrams that did not fit the queue.
func (c *Conn) Drops() (uint32, error) {
	info, err := memoryInfo(c.FD)
	return info[unix.SK_MEMINFO_DROPS], err
}

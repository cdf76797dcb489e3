package selfcheck

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// checkTimeout is how long a client may take to arrive.
const checkTimeout = time.Second

// outcome is what became of one client.
type outcome int

const (
	// unknown means that the client could not be sent, as for lack of descriptors, or may yet arrive.
	unknown outcome = iota
	arrived
	// These are failures, in the order of how much they tell.
	vanished
	refused
	answeredElsewhere
)

// check sends one client to a socket.
func check(ctx context.Context, proxy Proxy, socket localhostproxy.Socket) outcome {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var came <-chan struct{}
	forget := func() {}
	defer func() { forget() }()
	// The proxy must know the client's address before that connects.
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		var client netip.AddrPort
		if err := errors.Join(raw.Control(func(fd uintptr) { client, err = bindAnyPort(int(fd), socket.Address.Addr()) }), err); err != nil {
			return err
		}
		came, forget = proxy.Expect(localhostproxy.Socket{Address: client, Protocol: socket.Protocol})
		return nil
	}}
	conn, err := dialer.DialContext(ctx, strings.ToLower(string(socket.Protocol)), socket.Address.String())
	if came == nil {
		return unknown
	}
	if err == nil {
		defer func() { _ = conn.Close() }()
		if socket.Protocol == v1.ProtocolUDP {
			_, err = conn.Write(nil)
		}
	}
	if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.EPERM) {
		select {
		case <-came:
		case <-ctx.Done():
			// The client may be in the port's queue, or have found that full.
			if proxy.Busy(socket) {
				return unknown
			}
		}
	}
	select {
	case <-came:
		return arrived
	default:
	}
	if err == nil && socket.Protocol == v1.ProtocolUDP {
		// Any answer or refusal has come by now.
		_ = conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
		_, err = conn.Read(make([]byte, 1))
	}
	switch {
	case err == nil:
		return answeredElsewhere
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.EACCES):
		return refused
	default:
		return vanished
	}
}

// bindAnyPort fails for an address that the node does not have, where no client can come.
func bindAnyPort(fd int, addr netip.Addr) (netip.AddrPort, error) {
	// A reset leaves nothing in TIME_WAIT.
	if err := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}); err != nil {
		return netip.AddrPort{}, err
	}
	if err := syscall.Bind(fd, sockaddr.From(netip.AddrPortFrom(addr, 0))); err != nil {
		return netip.AddrPort{}, err
	}
	bound, err := syscall.Getsockname(fd)
	return sockaddr.AddrPort(bound), err
}

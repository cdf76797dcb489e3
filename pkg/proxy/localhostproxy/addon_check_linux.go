package localhostproxy

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/probe"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// Arrival is what has become of a client that was sent to a port.
type Arrival uint8

const (
	// Unknown means that nothing was learnt, as when the port was busy or did not accept.
	Unknown Arrival = iota
	Arrived
	// The others are failures, in the order of how much they tell.
	Vanished
	Refused
	AnsweredElsewhere
	// Diverted means that a cgroup's connect hook has changed its destination.
	Diverted
)

// A check is recognised by nothing that NAT changes.
const (
	// ownTTL is that of our TCP ports' answers. A pod's start with 64.
	ownTTL = math.MaxUint8
	// checkPrefix begins the datagram of a UDP check, for whoever finds one in a pod's log.
	checkPrefix = "localhost-nodeport-proxy self-check "
)

var checks = probe.NewQueue()

// Check sends one client to a port, which is neither relayed nor counted. If another program's
// rules lead it to a pod, that accepts no TCP connection, but does get the datagram of a UDP check.
func (a *Addon) Check(ctx context.Context, port Socket) Arrival {
	before := a.table.Inspect(port.inner())
	if !before.Accepting {
		return Unknown
	}
	var arrival Arrival
	if port.Protocol == v1.ProtocolUDP {
		arrival = a.checkUDP(ctx, port.Address)
	} else {
		arrival = checkTCP(ctx, port.Address)
	}
	after := a.table.Inspect(port.inner())
	if arrival == Arrived || after.Accepted > before.Accepted {
		return Arrived
	}
	// The port may have turned the client away on purpose, or for lack of room in its queue.
	if after.Changes != before.Changes || after.Busy || ctx.Err() != nil {
		return Unknown
	}
	return arrival
}

// markAnswers lets a check tell a TCP port's answer from a pod's.
func markAnswers(port link.Socket, fd int) error {
	if port.Protocol != link.TCP {
		return nil
	}
	level, option := forFamily(port.Address, unix.IP_TTL, unix.IPV6_UNICAST_HOPS)
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, ownTTL))
}

func checkTCP(ctx context.Context, port netip.AddrPort) Arrival {
	// This fails for an address that the node does not have, where no client can come.
	bind := func(fd int) error {
		return syscall.Bind(fd, sockaddr.From(netip.AddrPortFrom(port.Addr(), 0)))
	}
	hearOnlyUs := func(fd int) error {
		level, option := forFamily(port, unix.IP_MINTTL, unix.IPV6_MINHOPCOUNT)
		return errors.Join(bind(fd), unix.SetsockoptInt(fd, level, option, ownTTL))
	}
	_, err := probeInTurn(ctx, checks, port, hearOnlyUs)
	if err == nil {
		return Arrived
	}
	if !errors.Is(err, sock.ErrSilent) {
		return failureOf(err)
	}
	// The second probe hears everyone.
	if _, err := probeInTurn(ctx, checks, port, bind); err != nil {
		return failureOf(err)
	}
	return AnsweredElsewhere
}

func (a *Addon) checkUDP(ctx context.Context, port netip.AddrPort) Arrival {
	conn, err := net.DialUDP("udp", &net.UDPAddr{IP: port.Addr().AsSlice()}, net.UDPAddrFromAddrPort(port))
	if err != nil {
		return Unknown
	}
	defer func() { _ = conn.Close() }()
	datagram := checkPrefix + rand.Text()
	arrived, forget := a.filter.expect(datagram)
	defer forget()

	// A rule that rejects the datagram makes this fail, and then sends its refusal all the same.
	if _, err := conn.Write([]byte(datagram)); sock.IsLocal(err) {
		return Unknown
	}
	select {
	case <-arrived:
		return Arrived
	case <-ctx.Done():
		return Unknown
	case <-time.After(answerTimeout):
	}
	// Any answer or refusal has come by now.
	_ = conn.SetReadDeadline(time.Now().Add(10 * time.Millisecond))
	if _, err := conn.Read(make([]byte, 1)); err != nil {
		return failureOf(err)
	}
	return AnsweredElsewhere
}

func failureOf(err error) Arrival {
	switch {
	case sock.IsLocal(err):
		return Unknown
	case errors.Is(err, unix.ECONNREFUSED), errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.EACCES):
		return Refused
	case errors.Is(err, unix.EINVAL):
		// A socket that is bound to 127.0.0.1 has no route to anywhere else.
		return Diverted
	default:
		return Vanished
	}
}

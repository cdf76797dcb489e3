package localhostproxy

import (
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func probingEverySecond(probes int) option {
	return func(s *settings) {
		s.Relay.KeepAlive = sock.KeepAlive{Idle: time.Second, Interval: time.Second, Probes: probes}
	}
}

func socketOption(t testing.TB, fd, level, name int) int {
	t.Helper()
	value, err := unix.GetsockoptInt(fd, level, name)
	check(t, err)
	return value
}

func TestKeepAliveDefaultsOutlastAnOutageAsLongAsRetransmissionsDo(t *testing.T) {
	// With the default tcp_retries2, a busy connection is given up after this many seconds.
	const retransmitting = 925
	f := start(t)
	client, server := f.pair()
	f.passSeconds(1)
	for _, fd := range []int{otherEnd(t, client), otherEnd(t, server)} {
		wantEqual(t, "SO_KEEPALIVE", 1, socketOption(t, fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE))
		wantEqual(t, "TCP_NODELAY", 1, socketOption(t, fd, unix.IPPROTO_TCP, unix.TCP_NODELAY))
		idle := socketOption(t, fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)
		interval := socketOption(t, fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL)
		probes := socketOption(t, fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT)
		// At worst, the outage begins just before the first probe.
		if span := (probes - 1) * interval; span < retransmitting {
			t.Errorf("the probes span %d s, so an outage of %d s can swallow them all", span, retransmitting)
		}
		if bound := idle + probes*interval; bound > 17*60 {
			t.Errorf("a vanished peer is kept for %d s, want 17 minutes at most", bound)
		}
	}
}

func TestShortConnectionIsSparedTheOptionsOfALongOne(t *testing.T) {
	f := start(t)
	tuned := func(server net.Conn) bool {
		return socketOption(t, otherEnd(t, server), unix.SOL_SOCKET, unix.SO_KEEPALIVE) == 1
	}
	// Each has until the next round of upkeep, which a slow machine may reach.
	eventually(t, "a new connection has no keep-alive", func() bool {
		_, server := f.pair()
		return !tuned(server)
	})
	client, server := f.pair()
	f.transfer(server, client, randomBytes(1<<20))
	wantEqual(t, "a connection that has carried much is tuned", true, tuned(server))
}

func TestIdleConnectionSurvivesLostProbes(t *testing.T) {
	alone(t, func() {
		f := start(t, probingEverySecond(ports.DefaultOptions(streamMemory).Relay.KeepAlive.Probes))
		client, server := f.pair()
		nettest.Mute(t, client)
		nettest.Mute(t, server)
		// More probes are lost than in 150 s at the default interval.
		for _, fd := range []int{otherEnd(t, client), otherEnd(t, server)} {
			eventually(t, "eleven probes are lost", func() bool {
				info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
				check(t, err)
				return info.Probes >= 11
			})
		}
		nettest.Unmute(t, client)
		nettest.Unmute(t, server)
		wantRelayed(t, client, server)
	})
}

func TestVanishedPeerIsFreed(t *testing.T) {
	alone(t, func() {
		f := start(t, probingEverySecond(2))
		client, server := f.pair()
		var readers []*net.TCPConn
		for _, orient := range []orientation{asIs, swapped} {
			for _, halfClosed := range []string{"neither", "the one that vanishes", "the one that stays"} {
				vanishes, stays := orient(f.pair())
				if halfClosed == "the one that vanishes" {
					halfClose(t, vanishes, stays)
				} else {
					readers = append(readers, stays)
				}
				if halfClosed == "the one that stays" {
					halfClose(t, stays, vanishes)
				}
				awaitAcknowledged(t, vanishes)
				nettest.Mute(t, vanishes)
			}
		}
		for _, reader := range readers {
			wantEnd(t, reader, unix.ECONNRESET)
		}
		f.wantMetric("active_connections", 1)
		wantRelayed(t, client, server)
	})
}

func halfClose(t *testing.T, near, far *net.TCPConn) {
	t.Helper()
	check(t, near.CloseWrite())
	wantEnd(t, far, io.EOF)
}

func TestClientsOfAStuckEndpointLeaveNothingBehind(t *testing.T) {
	alone(t, func() {
		// The kernel answers probes for a closed client until this runs out.
		sysctl(t, "net.ipv4.tcp_fin_timeout", "1")
		f := start(t, withoutParallelDials, probingEverySecond(8), func(s *settings) { s.Relay.ResetGrace = never })
		// The pod accepts nothing, so its connections take no descriptor here.
		addr := f.set(f.service(), f.passivePod())
		f.awaitProbes()
		before := len(descriptors(t))
		var clients [1000]*net.TCPConn
		for i := range clients {
			clients[i] = f.dial(addr)
			send(t, clients[i], []byte("request"))
		}
		f.wantMetric("bytes_total", len(clients)*len("request"))
		open := func() int { return len(descriptors(t)) - before }

		for _, c := range clients[:500] {
			abort(t, c)
		}
		eventuallyEqual(t, "descriptors after the aborts", 3*500, open)
		for _, c := range clients[500:] {
			check(t, c.Close())
		}
		f.wantMetric("active_connections", 0)
		wantEqual(t, "descriptors after the closes", 0, open())
	})
}

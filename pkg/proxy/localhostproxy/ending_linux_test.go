package localhostproxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func TestHalfCloseStillDeliversALateReply(t *testing.T) {
	inBothDirections(t, func(t *testing.T, orient orientation) {
		f := start(t)
		asker, replier := orient(f.pair())
		f.transfer(asker, replier, randomBytes(1<<20))
		halfClose(t, asker, replier)
		wantIdle(t)
		f.advance(time.Hour)
		f.transfer(replier, asker, randomBytes(1<<20))
		check(t, replier.Close())
		wantEnd(t, asker, io.EOF)
		f.wantMetric("active_connections", 0)
	})
}

// slowClient arranges for 512 KiB to leave the endpoint but not to reach a client
// that is not reading. It waits either in the proxy's socket to the client or,
// if that is narrow, in its socket from the endpoint.
func (f *fixture) slowClient(narrow bool) (client, server *net.TCPConn, body []byte) {
	sysctl(f.t, "net.ipv4.tcp_rmem", "4096 4194304 4194304")
	if narrow {
		sysctl(f.t, "net.ipv4.tcp_wmem", "4096 131072 131072")
	} else {
		sysctl(f.t, "net.ipv4.tcp_wmem", "4096 4194304 4194304")
	}
	f.setClientBuffer(64 << 10)
	client, server = f.pair()
	body = randomBytes(512 << 10)
	send(f.t, server, body)
	awaitAcknowledged(f.t, server)
	return client, server, body
}

func withEitherBuffer(t *testing.T, test func(t *testing.T, narrow bool)) {
	t.Run("bytes wait to be sent", func(t *testing.T) { test(t, false) })
	t.Run("bytes wait to be read", func(t *testing.T) { test(t, true) })
}

// closeAndProvoke closes server cleanly, then has its kernel send a reset, as
// happens when a client writes once more before it has read to the end.
func closeAndProvoke(t *testing.T, client, server *net.TCPConn) {
	check(t, server.CloseWrite())
	awaitAcknowledged(t, server)
	check(t, server.Close())
	send(t, client, []byte("goodbye"))
}

func wantBytesSlowly(t *testing.T, c net.Conn, want []byte) {
	t.Helper()
	for chunk := len(want) / 8; len(want) > 0; want = want[chunk:] {
		time.Sleep(15 * time.Millisecond)
		wantBytes(t, c, want[:chunk])
	}
}

func TestCleanCloseLosesNoByteAfterTheProxyHasLetGo(t *testing.T) {
	f := start(t)
	client, server, body := f.slowClient(false)
	check(t, errors.Join(client.CloseWrite(), server.CloseWrite()))
	f.wantMetric("active_connections", 0)
	wantBytes(t, client, body)
	wantEnd(t, client, io.EOF)
}

func TestCleanCloseLosesNoByteToALaterReset(t *testing.T) {
	withEitherBuffer(t, func(t *testing.T, narrow bool) {
		f := start(t, func(s *settings) { s.Relay.ResetGrace = time.Millisecond })
		client, server, body := f.slowClient(narrow)
		closeAndProvoke(t, client, server)
		wantBytesSlowly(t, client, body)
		wantEnd(t, client, io.EOF)
		f.wantMetric("active_connections", 0)
	})
}

func TestReaderThatStallsAfterACleanCloseIsLetGo(t *testing.T) {
	withEitherBuffer(t, func(t *testing.T, narrow bool) {
		f := start(t, func(s *settings) { s.Relay.StallTimeout, s.Relay.ResetGrace = 50*time.Millisecond, never })
		client, server, body := f.slowClient(narrow)
		closeAndProvoke(t, client, server)
		f.wantMetric("active_connections", 0)
		if narrow {
			_, err := io.Copy(io.Discard, client)
			wantError(t, "the end of a stream that was cut", err, unix.ECONNRESET)
			return
		}
		wantBytes(t, client, body)
		wantEnd(t, client, io.EOF)
	})
}

func TestAbortAfterHalfABodyIsAReset(t *testing.T) {
	inBothDirections(t, func(t *testing.T, orient orientation) {
		f := start(t, func(s *settings) { s.Relay.ResetGrace = never })
		for _, size := range []int{0, 100, 1 << 20} {
			near, far := orient(f.pair())
			f.transfer(near, far, randomBytes(size))
			abort(t, near)
			wantEnd(t, far, unix.ECONNRESET)
		}
	})
}

func TestAbortIsAResetWithTrafficFlowingBothWays(t *testing.T) {
	inBothDirections(t, func(t *testing.T, orient orientation) {
		f := start(t)
		for round := range 10 {
			near, far := orient(f.pair())
			chunk := make([]byte, []int{512, 64 << 10}[round%2])
			flowing := make(chan struct{}, 2)
			var nearEnds, farEnds [2]error
			ends := append(f.flood(near, chunk, flowing, &nearEnds), f.flood(far, chunk, flowing, &farEnds)...)
			nettest.Await(t, "traffic one way", flowing)
			nettest.Await(t, "traffic the other way", flowing)
			abort(t, near)
			for _, end := range ends {
				<-end
			}
			// Only one call gets the error. After a FIN it would be EPIPE.
			wantError(t, fmt.Sprint("round ", round), errors.Join(farEnds[:]...), unix.ECONNRESET)
		}
	})
}

// flood writes to c and reads from it until each fails.
func (f *fixture) flood(c net.Conn, chunk []byte, flowing chan<- struct{}, errs *[2]error) []<-chan struct{} {
	return []<-chan struct{}{
		f.background(func() {
			for errs[0] == nil {
				_, errs[0] = c.Write(chunk)
			}
		}),
		f.background(func() {
			buffer := make([]byte, 4*len(chunk))
			_, errs[1] = io.ReadFull(c, buffer)
			flowing <- struct{}{}
			for errs[1] == nil {
				_, errs[1] = c.Read(buffer)
			}
		}),
	}
}

// The proxy's write takes the socket's error here, so that its reads see the
// answer and then what looks like a clean end.
func TestAnswerJustBeforeAResetArrives(t *testing.T) {
	inBothDirections(t, func(t *testing.T, orient orientation) {
		for _, upload := range []int{100, 48 << 10} {
			f := start(t, func(s *settings) { s.Relay.ResetGrace = never })
			near, far := orient(f.pair())
			f.transfer(far, near, make([]byte, upload))
			resume := f.pause()
			send(t, far, make([]byte, upload))
			send(t, near, []byte("401 Unauthorized"))
			abort(t, near)
			resume()
			wantBytes(t, far, []byte("401 Unauthorized"))
			wantEnd(t, far, unix.ECONNRESET)
			stopNow(f.proxy)
		}
	})
}

func TestAnswerArrivesFromAnEndpointThatResetsBeforeTheDialIsNoticed(t *testing.T) {
	alone(t, func() {
		f := start(t, withoutParallelDials)
		p := f.silentPod()
		client := f.dial(f.set(f.service(), p))
		eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
		resume := f.pause()
		nettest.Unmute(t, p.tcp)
		server := f.accept(p)
		send(t, server, []byte("421 Too busy"))
		abort(t, server)
		resume()
		wantBytes(t, client, []byte("421 Too busy"))
		wantEnd(t, client, unix.ECONNRESET)
		f.wantMetric("dial_failures_total", 0)
	})
}

func TestBytesBeforeAResetReachASlowReader(t *testing.T) {
	withEitherBuffer(t, func(t *testing.T, narrow bool) {
		f := start(t, func(s *settings) { s.Relay.ResetGrace = never })
		client, server, body := f.slowClient(narrow)
		abort(t, server)
		wantBytesSlowly(t, client, body)
		wantEnd(t, client, unix.ECONNRESET)
	})
}

func TestResetWaitsOnlySoLongForAReader(t *testing.T) {
	withEitherBuffer(t, func(t *testing.T, narrow bool) {
		f := start(t, func(s *settings) { s.Relay.ResetGrace = 20 * time.Millisecond })
		client, server, _ := f.slowClient(narrow)
		abort(t, server)
		f.wantMetric("active_connections", 0)
		_, err := io.Copy(io.Discard, client)
		wantError(t, "the end of the stream", err, unix.ECONNRESET)
	})
}

func TestResetWaitsForNobodyOnceTheReaderHasGoneToo(t *testing.T) {
	f := start(t, func(s *settings) { s.Relay.ResetGrace = never })
	client, server, _ := f.slowClient(true)
	abort(t, server)
	abort(t, client)
	f.wantMetric("active_connections", 0)
}

func TestResetAfterAHalfCloseIsPassedOn(t *testing.T) {
	inBothDirections(t, func(t *testing.T, orient orientation) {
		f := start(t, func(s *settings) { s.Relay.ResetGrace, s.Relay.KeepAlive.Idle = never, time.Hour })
		near, far := orient(f.pair())
		check(t, near.CloseWrite())
		wantEnd(t, far, io.EOF)
		abort(t, near)
		eventuallyEqual[error](t, "the far socket's error", unix.EPIPE, func() (pending error) {
			nettest.Control(t, far, func(fd int) error {
				pending = sock.TakeError(fd)
				return nil
			})
			return pending
		})

		near, far = orient(f.pair())
		check(t, near.CloseWrite())
		wantEnd(t, far, io.EOF)
		abort(t, far)
		wantEnd(t, near, unix.ECONNRESET)
		f.wantMetric("active_connections", 0)
	})
}

func TestKilledProxyResetsBothSides(t *testing.T) {
	const addressesVariable = "LOCALHOSTPROXY_TEST_ADDRESSES"
	f := start(t)
	if os.Getenv(nettest.RoleVariable) == roleVictim {
		nodePort, endpoint, _ := strings.Cut(os.Getenv(addressesVariable), " ")
		f.set(newService("web", netip.MustParseAddrPort(nodePort).Port()), pod{addr: netip.MustParseAddrPort(endpoint)})
		time.Sleep(2 * patience)
		return
	}

	service, p := f.service(), f.passivePod()
	victim := nettest.Child(roleVictim, 0, "-test.run=^"+t.Name()+"$")
	victim.Env = append(victim.Env, fmt.Sprint(addressesVariable, "=", f.addr(service), " ", p.addr))
	check(t, victim.Start())
	kill := func() { _, _ = victim.Process.Kill(), victim.Wait() }
	defer kill()
	var client net.Conn
	eventually(t, "the victim listens", func() bool {
		var err error
		client, err = f.dialer.Dial("tcp", f.addr(service).String())
		return err == nil
	})
	f.keep(client, nil)
	server := f.accept(p)
	wantRelayed(t, client, server)

	kill()
	wantEnd(t, client, unix.ECONNRESET)
	wantEnd(t, server, unix.ECONNRESET)
	wantEqual(t, "the successor's answer", "new", f.who(f.set(service, f.pod("new"))))
}

package tcp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/dial"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func TestMain(m *testing.M) { nettest.Main(m) }

// The test's clock alone reaches these.
const parallelDelay, dialTimeout = time.Hour, 20 * time.Hour

// fixture is a Server with one port. It notes what it is told as lines of text.
type fixture struct {
	t      *testing.T
	server *Server
	clock  nettest.Clock
	addr   netip.AddrPort
	pool   pool.Pool
	told   chan string
}

func (f *fixture) Holds(s link.Socket) bool               { return s.Address == f.addr }
func (f *fixture) Lists(link.Link) bool                   { return true }
func (f *fixture) Destroyed(*sock.Port)                   { f.told <- "destroyed" }
func (f *fixture) AcceptFailed(_ netip.AddrPort, e error) { f.told <- e.Error() }
func (f *fixture) Crowded(link.Service, netip.AddrPort)   { f.told <- "crowded" }
func (f *fixture) EndpointFailed(l link.Link, err error)  { f.told <- fmt.Sprint(l.Endpoint, " ", err) }
func (f *fixture) TurnedAway(l link.Link, err error)      { f.told <- fmt.Sprint(l.Service.Name, ": ", err) }
func (f *fixture) HeldBack(link.Service)                  {}
func (f *fixture) Sent(link.Direction, int)               {}
func (f *fixture) Ended(link.Link, relay.Ending)          {}
func (f *fixture) Active(change int)                      { f.told <- fmt.Sprintf("%+d", change) }
func (f *fixture) Connected(l link.Link, took time.Duration) {
	f.told <- fmt.Sprint(l.Endpoint, " won after ", took.Truncate(parallelDelay), ", timed: ", took > 0)
}

func (f *fixture) ReviewSoon(*pool.Pool) <-chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}

func start(t *testing.T, endpoints ...netip.AddrPort) *fixture {
	f := &fixture{t: t, addr: nettest.FreeAddress(t), told: make(chan string, 1000)}
	f.pool.Service.Name = "web"
	f.pool.Update(pool.Route{Preferred: endpoints})
	var err error
	f.server, err = New(Config{
		Dial:        dial.Options{ParallelDelay: parallelDelay, StickyDelay: parallelDelay, Timeout: dialTimeout},
		Relay:       relay.Options{Memory: share.NewBudget(1 << 30)},
		Clock:       &f.clock,
		Filter:      link.NoFilter{},
		Observer:    f,
		Owner:       f,
		Descriptors: &share.Ledger{},
	})
	nettest.Check(t, err)
	port, err := sock.Bind(link.Socket{Address: f.addr, Protocol: link.TCP}, link.NoFilter{})
	nettest.Check(t, err)
	f.server.Serve(port, &f.pool)
	t.Cleanup(func() {
		f.server.Withdraw(port)
		port.Unbind()
		f.server.Pause()
		f.server.Close()
	})
	return f
}

func (f *fixture) want(lines ...string) {
	f.t.Helper()
	for _, want := range lines {
		if got := nettest.Await(f.t, want, f.told); got != want {
			f.t.Fatalf("told %q, want %q", got, want)
		}
	}
}

func (f *fixture) connect() net.Conn {
	f.t.Helper()
	c := nettest.Dial(f.t, "tcp", f.addr)
	f.want("+1")
	return c
}

func (f *fixture) wait(delays int) {
	for range delays {
		f.clock.Advance(parallelDelay)
	}
}

func good(t *testing.T) netip.AddrPort {
	addr, _, _ := nettest.Listen(t)
	return addr
}

func silent(t *testing.T) netip.AddrPort {
	addr, listener, _ := nettest.Listen(t)
	nettest.Mute(t, listener)
	return addr
}

func TestRefusingEndpointIsSkippedAtOnceAndASilentOneAfterTheDelay(t *testing.T) {
	refusing, silent, good := nettest.FreeAddress(t), silent(t), good(t)
	f := start(t, refusing, silent, good)
	f.connect()
	f.want(refusing.String() + " connect: connection refused")
	f.wait(1)
	f.want(silent.String()+" connection timed out", good.String()+" won after 1h0m0s, timed: true")
}

func TestDialToThisNodeTakesSomeTime(t *testing.T) {
	good := good(t)
	f := start(t, good)
	f.connect()
	f.want(good.String() + " won after 0s, timed: true")
}

func TestSilentEndpointsCostAClientTheDialTimeoutAndNoMore(t *testing.T) {
	a, b := silent(t), silent(t)
	f := start(t, a, b)
	client := f.connect()
	f.wait(19)
	if len(f.told) > 0 {
		t.Fatalf("told %q before the timeout", <-f.told)
	}
	f.wait(1)
	f.want(a.String()+" connection timed out", b.String()+" connection timed out", "web: connect: connection timed out", "-1")
	if _, err := client.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the client got %v, want a reset", err)
	}
}

func TestGoodEndpointIsFoundBehindMoreSilentOnesThanThereAreDelays(t *testing.T) {
	var endpoints []netip.AddrPort
	for range 60 {
		endpoints = append(endpoints, silent(t))
	}
	addr, listener, _ := nettest.Listen(t)
	f := start(t, append(endpoints, addr)...)
	f.connect()
	f.wait(19)
	server, err := listener.Accept()
	nettest.Check(t, err)
	nettest.Check(t, server.Close())
}

func TestEndpointThatArrivesIsTriedBeforeTheClientIsTurnedAway(t *testing.T) {
	refusing, arriving := nettest.FreeAddress(t), good(t)
	slow, listener, _ := nettest.Listen(t)
	nettest.Mute(t, listener)
	f := start(t, refusing, slow, good(t))
	f.connect()
	f.want(refusing.String() + " connect: connection refused")
	nettest.Settle()
	f.pool.Update(pool.Route{Preferred: []netip.AddrPort{arriving}})
	// The dial's second SYN is refused.
	nettest.Check(t, listener.Close())
	f.want(slow.String()+" connect: connection refused", arriving.String()+" won after 0s, timed: true")
}

func TestOwnListenerIsNoEndpoint(t *testing.T) {
	f := start(t)
	f.pool.Update(pool.Route{Preferred: []netip.AddrPort{f.addr}})
	// The reset may come before connect has returned.
	if c, err := net.Dial("tcp", f.addr.String()); err == nil {
		defer func() { _ = c.Close() }()
	}
	f.want("+1", "web: "+pool.ErrNoEndpoint.Error(), "-1")
}

func TestDrainWaitsOnlyForTheClientsBeforeIt(t *testing.T) {
	good := good(t)
	f := start(t, good)
	won := good.String() + " won after 0s, timed: true"
	early := f.connect().(*net.TCPConn)
	f.want(won)
	_, drained := f.server.Drain()
	f.connect()
	f.want(won)
	nettest.Check(t, errors.Join(early.SetLinger(0), early.Close()))
	nettest.Await(t, "the drain", drained)
	if open, _ := f.server.Drain(); open != 1 {
		t.Errorf("%d clients were open when the drain ended, want the late one", open)
	}
}

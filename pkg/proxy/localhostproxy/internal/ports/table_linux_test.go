package ports

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

func TestMain(m *testing.M) { nettest.Main(m) }

// fixture is a Table that notes what happens to its ports as lines of text.
type fixture struct {
	*Table
	t     *testing.T
	clock nettest.Clock
	told  chan string
	pool  *pool.Pool
}

func (f *fixture) StateChanged(p Port, from State) {
	f.told <- fmt.Sprint(p.Service.Name, ": ", from, " to ", p.State)
}
func (f *fixture) Moved(p Port)    { f.told <- p.Service.Name + ": moved here" }
func (f *fixture) BindFailed(Port) {}
func (f *fixture) Overdue(ports []Port) {
	f.told <- fmt.Sprint(ports[0].Service.Name, ": ", ports[0].Cause)
}

// unobserved ignores the traffic.
type unobserved struct{}

func (unobserved) Active(int)                           {}
func (unobserved) AcceptFailed(netip.AddrPort, error)   {}
func (unobserved) EndpointFailed(link.Link, error)      {}
func (unobserved) AllFailing(link.Link, error)          {}
func (unobserved) TurnedAway(link.Link, error)          {}
func (unobserved) Connected(link.Link, time.Duration)   {}
func (unobserved) Opened(link.Link)                     {}
func (unobserved) HeldBack(link.Service)                {}
func (unobserved) Evicted()                             {}
func (unobserved) Sent(link.Direction, int)             {}
func (unobserved) Dropped(udp.Drop, int)                {}
func (unobserved) Ended(link.Link, relay.Ending)        {}
func (unobserved) Crowded(link.Service, netip.AddrPort) {}

func start(t *testing.T) *fixture {
	nettest.RequireNamespace(t)
	f, options := &fixture{t: t, told: make(chan string, 100)}, DefaultOptions(share.NewBudget(1<<30))
	options.BindGrace, options.Clock = time.Hour, &f.clock
	var err error
	f.Table, err = New(options, Observers{Ports: f, TCP: unobserved{}, UDP: unobserved{}})
	nettest.Check(t, err)
	t.Cleanup(func() {
		f.Release()
		f.Stop()
	})
	return f
}

// lead makes the socket the only one, and gives its Service these endpoints.
func (f *fixture) lead(socket link.Socket, service string, endpoints ...netip.AddrPort) {
	if f.pool == nil || f.pool.Service.Name != service {
		f.pool = &pool.Pool{Service: link.Service{Name: service}}
	}
	f.pool.Update(pool.Route{Preferred: endpoints})
	f.Apply(Plan{socket: {Pool: f.pool, HasEndpoints: len(endpoints) > 0}})
}

// wantTold wants these lines to have been told, and no other.
func (f *fixture) wantTold(want ...string) {
	f.t.Helper()
	var got []string
	for len(f.told) > 0 {
		got = append(got, <-f.told)
	}
	if fmt.Sprintf("%q", got) != fmt.Sprintf("%q", want) {
		f.t.Fatalf("told %q, want %q", got, want)
	}
}

func TestPortFollowsItsEndpointsAndItsService(t *testing.T) {
	for _, protocol := range []link.Protocol{link.TCP, link.UDP} {
		f, socket := start(t), link.Socket{Address: nettest.FreeAddress(t), Protocol: protocol}
		endpoint, _, _ := nettest.Listen(t)
		f.lead(socket, "a")
		f.lead(socket, "a", endpoint)
		f.lead(socket, "a", endpoint)
		f.lead(socket, "b", endpoint)
		f.lead(socket, "c")
		held := f.Holds(socket)
		f.Apply(nil)
		f.wantTold("a: closed to refusing", "a: refusing to serving", "b: moved here", "c: moved here", "c: serving to refusing", "c: refusing to closed")
		if !held || f.Holds(socket) {
			t.Errorf("%s is held before its removal: %t, and after: %t", socket, held, f.Holds(socket))
		}
	}
}

func TestBusyPortIsOverdueOnceAndBoundWithinASecondOfItsRelease(t *testing.T) {
	addr, squatter, _ := nettest.Listen(t)
	f := start(t)
	f.lead(link.Socket{Address: addr, Protocol: link.TCP}, "a")
	f.clock.Advance(time.Hour / 2)
	f.wantTold("a: closed to unbound")
	for range 3 {
		f.clock.Advance(time.Hour)
	}
	f.wantTold("a: bind: address already in use")
	nettest.Check(t, squatter.Close())
	f.clock.Advance(time.Second)
	f.wantTold("a: unbound to refusing")
}

func TestClientsNeverWaitForAChange(t *testing.T) {
	f := start(t)
	endpoint, tcpEndpoint, udpEndpoint := nettest.Listen(t)
	addr := nettest.FreeAddress(t)
	to, route := Target{Pool: &pool.Pool{}, HasEndpoints: true}, pool.Route{Preferred: []netip.AddrPort{endpoint}}
	to.Pool.Update(route)
	plan := Plan{{Address: addr, Protocol: link.TCP}: to, {Address: addr, Protocol: link.UDP}: to}
	f.Apply(plan)

	// This is what a change that takes long would do.
	f.changing.Lock()
	defer f.changing.Unlock()
	stream, flow := nettest.Dial(t, "tcp", addr), nettest.Dial(t, "udp", addr)
	server, err := tcpEndpoint.Accept()
	nettest.Check(t, err)
	defer func() { _ = server.Close() }()
	nettest.Check(t, server.SetDeadline(time.Now().Add(nettest.Patience)))
	for client, endpoint := range map[net.Conn]io.Reader{stream: server, flow: udpEndpoint} {
		_, writeErr := client.Write([]byte("?"))
		_, readErr := endpoint.Read(make([]byte, 1))
		nettest.Check(t, errors.Join(writeErr, readErr))
	}
}

func TestTableWithoutAPortHasNoGoroutine(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	f := start(t)
	f.Apply(nil)
	f.wantTold()
}

package udp

import (
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func TestMain(m *testing.M) { nettest.Main(m) }

const idleTimeout = time.Hour

// fixture is a Server with one port, which leads to an endpoint that is left to the test.
type fixture struct {
	t        *testing.T
	server   *Server
	clock    nettest.Clock
	addr     netip.AddrPort
	endpoint *net.UDPConn

	port *sock.Port

	active, opened, evicted atomic.Int64
}

func (f *fixture) Active(change int)                     { f.active.Add(int64(change)) }
func (f *fixture) Opened(link.Link)                      { f.opened.Add(1) }
func (f *fixture) Evicted()                              { f.evicted.Add(1) }
func (f *fixture) Sent(link.Direction, int)              {}
func (f *fixture) EndpointFailed(_ link.Link, err error) { f.t.Error(err) }
func (f *fixture) AllFailing(_ link.Link, err error)     { f.t.Error(err) }
func (f *fixture) TurnedAway(_ link.Link, err error)     { f.t.Error(err) }
func (f *fixture) Dropped(why Drop, datagrams int) {
	if datagrams > 0 && why != QueueFull {
		f.t.Errorf("%d datagrams were dropped for reason %d", datagrams, why)
	}
}

func start(t *testing.T, maxFlows int) *fixture {
	endpointAddr, _, endpoint := nettest.Listen(t)
	f := &fixture{t: t, addr: nettest.FreeAddress(t), endpoint: endpoint}
	endpoints := &pool.Pool{}
	endpoints.Update(pool.Route{Preferred: []netip.AddrPort{endpointAddr}})
	f.server = New(Config{
		Options: Options{
			Timeouts:   func(Timeouts) Timeouts { return Timeouts{idleTimeout, idleTimeout} },
			MaxFlows:   maxFlows,
			MaxSources: 1000,
		},
		Clock:       &f.clock,
		Filter:      link.NoFilter{},
		Observer:    f,
		Descriptors: &share.Ledger{},
		IsOwn:       func(link.Socket) bool { return false },
	})
	var err error
	f.port, err = sock.Bind(link.Socket{Address: f.addr, Protocol: link.UDP}, link.NoFilter{})
	nettest.Check(t, err)
	f.server.Serve(f.port, endpoints)
	t.Cleanup(func() {
		f.server.Withdraw(f.port)
		f.port.Unbind()
		if flows := f.active.Load(); flows != 0 {
			t.Errorf("%d flows outlived their port", flows)
		}
	})
	return f
}

// ask returns where the endpoint sees the client's datagram come from.
func (f *fixture) ask(client net.Conn) netip.AddrPort {
	f.t.Helper()
	_, err := client.Write([]byte("?"))
	nettest.Check(f.t, err)
	_, from, err := f.endpoint.ReadFromUDPAddrPort(make([]byte, 1))
	nettest.Check(f.t, err)
	return from
}

// answer sends replies to a flow, and wants the client to get them in order.
func (f *fixture) answer(flow netip.AddrPort, client net.Conn, replies int) {
	f.t.Helper()
	// During the pause, they form a queue.
	f.server.Pause()
	for i := range replies {
		if _, err := f.endpoint.WriteToUDPAddrPort([]byte{byte(i)}, flow); err != nil {
			f.t.Error(err)
		}
	}
	f.server.Resume()
	for i := range replies {
		got := make([]byte, 2)
		if n, err := client.Read(got); n != 1 || got[0] != byte(i) {
			f.t.Fatalf("reply %d is %v, %v", i, got[:n], err)
		}
	}
}

func (f *fixture) wantFlows(active, opened, evicted int64) {
	f.t.Helper()
	nettest.Settle()
	if got, want := [...]int64{f.active.Load(), f.opened.Load(), f.evicted.Load()}, [...]int64{active, opened, evicted}; got != want {
		f.t.Fatalf("active, opened and evicted flows are %v, want %v", got, want)
	}
}

func TestQueuedRepliesLeaveInOrder(t *testing.T) {
	f := start(t, 10)
	client := nettest.Dial(t, "udp", f.addr)
	f.answer(f.ask(client), client, 2*batchSize+1)
}

func TestTrafficEitherWayKeepsAFlowAlive(t *testing.T) {
	f := start(t, 10)
	talker, listener, idler := nettest.Dial(t, "udp", f.addr), nettest.Dial(t, "udp", f.addr), nettest.Dial(t, "udp", f.addr)
	talkers, listeners := f.ask(talker), f.ask(listener)
	f.ask(idler)
	for range 3 {
		f.clock.Advance(idleTimeout * 3 / 4)
		if now := f.ask(talker); now != talkers {
			t.Fatalf("the talker's flow moved from %s to %s", talkers, now)
		}
		f.answer(listeners, listener, 1)
	}
	f.wantFlows(2, 3, 0)
	f.clock.Advance(idleTimeout)
	f.wantFlows(0, 3, 0)
	f.ask(idler)
	f.wantFlows(1, 4, 0)
	f.clock.Advance(idleTimeout)
	f.wantFlows(0, 4, 0)
}

func TestLongestIdleFlowMakesRoomAtTheCap(t *testing.T) {
	f := start(t, 3)
	regular := nettest.Dial(t, "udp", f.addr)
	flow := f.ask(regular)
	for range 10 {
		f.ask(nettest.Dial(t, "udp", f.addr))
		if now := f.ask(regular); now != flow {
			t.Fatalf("the regular client's flow moved from %s to %s", flow, now)
		}
	}
	f.wantFlows(3, 11, 8)
}

func TestNoQueuedDatagramReachesThePortsNextService(t *testing.T) {
	f := start(t, 10)
	client := nettest.Dial(t, "udp", f.addr)
	// During the pause, these fill the queue.
	f.server.Pause()
	for range maxQueued {
		_, _ = client.Write([]byte("old"))
	}
	f.server.Withdraw(f.port)
	f.server.Resume()
	addr, _, endpoint := nettest.Listen(t)
	heir := &pool.Pool{}
	heir.Update(pool.Route{Preferred: []netip.AddrPort{addr}})
	f.server.Serve(f.port, heir)
	_, err := client.Write([]byte("new"))
	nettest.Check(t, err)

	got := make([]byte, 3)
	if _, err := endpoint.Read(got); string(got) != "new" {
		t.Errorf("the heir got %q, %v", got, err)
	}
}

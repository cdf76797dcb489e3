package localhostproxy

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/component-base/metrics/legacyregistry"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func TestStalledStreamHoldsFourMebibytesAtMost(t *testing.T) {
	for name, sysctls := range map[string]map[string]string{
		"buffers that grow":       {"net.ipv4.tcp_rmem": "4096 131072 33554432", "net.ipv4.tcp_wmem": "4096 16384 33554432"},
		"buffers that start huge": {"net.ipv4.tcp_rmem": "4096 16777216 16777216", "net.ipv4.tcp_wmem": "4096 16777216 16777216"},
		"tcp_notsent_lowat":       {"net.ipv4.tcp_rmem": "4096 8388608 33554432", "net.ipv4.tcp_notsent_lowat": "16384"},
	} {
		t.Run(name, func(t *testing.T) {
			for name, value := range sysctls {
				sysctl(t, name, value)
			}
			f := start(t)
			client, server := f.pair()
			chunk, heap := make([]byte, 1<<20), liveHeap()
			for _, end := range []net.Conn{client, server} {
				f.background(func() {
					for err := error(nil); err == nil; {
						_, err = end.Write(chunk)
					}
				})
			}
			for _, end := range []net.Conn{client, server} {
				_, err := io.CopyN(io.Discard, end, 64<<20)
				check(t, err)
			}
			wantIdle(t)

			a, b := otherEnd(t, client), otherEnd(t, server)
			held := liveHeap() - heap + sock.Held(a, b) + sock.Held(b, a)
			if held > 4<<20 || held < 1<<20 {
				t.Errorf("the stream holds %d KiB", held>>10)
			}
		})
	}
}

// stall has from send until nothing on its way takes any more.
func stall(t *testing.T, from ...*net.TCPConn) {
	chunk := make([]byte, 256<<10)
	for calm := 0; calm < 3; calm++ {
		for _, c := range from {
			nettest.Control(t, c, func(fd int) error {
				n, err := unix.Write(fd, chunk)
				if n > 0 {
					calm = 0
				}
				if sock.WouldBlock(err) {
					return nil
				}
				return err
			})
		}
		time.Sleep(20 * time.Millisecond)
	}
}

// keepOwnEndsSmall keeps the test's own sockets from filling the machine's memory.
func (f *fixture) keepOwnEndsSmall(p pod) {
	small := func(fd int) error {
		return errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 64<<10),
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 32<<10),
		)
	}
	nettest.Control(f.t, p.tcp, small)
	f.dialer.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		controlErr := raw.Control(func(fd uintptr) { err = small(int(fd)) })
		return errors.Join(controlErr, err)
	}
}

// distantPod returns one whose segments are as small as those that cross a network.
func (f *fixture) distantPod() pod {
	p := f.passivePod()
	p.addr = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), p.addr.Port())
	assign(f.t, p.addr.Addr())
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_V4, &netlink.Route{Table: unix.RT_TABLE_LOCAL}, netlink.RT_FILTER_TABLE)
	check(f.t, err)
	route := routes[slices.IndexFunc(routes, func(r netlink.Route) bool { return r.Dst.IP.String() == "192.0.2.1" })]
	route.AdvMSS = 1460
	check(f.t, netlink.RouteReplace(&route))
	return f.open(p)
}

func streamMemoryInUse(t *testing.T) int {
	return int(gatherFrom(t, legacyregistry.DefaultGatherer)["stream_memory_bytes "])
}

func TestTwoThousandStalledStreamsStayWithinTheBudgetAndLeaveAnotherServiceItsWindow(t *testing.T) {
	alone(t, func() {
		inBothDirections(t, func(t *testing.T, orient orientation) {
			const streams = 2000
			f := start(t, withoutParallelDials)
			greedy, p := f.service(), f.distantPod()
			addr := f.set(greedy, p)
			f.keepOwnEndsSmall(p)
			heap := liveHeap()
			var senders, readers []*net.TCPConn
			for range streams {
				sender, reader := orient(f.connect(addr, p))
				senders, readers = append(senders, sender), append(readers, reader)
			}
			stall(t, senders...)
			// Each stream is looked at once a second. The fixture's own waits take minutes with so many goroutines.
			time.Sleep(3 * time.Second)

			held := liveHeap() - heap
			for _, s := range kernelSockets(t) {
				if s.Address == addr && s.remote.IsValid() || s.remote == p.addr {
					held += sock.Held(s.fd, s.fd)
				}
			}
			counted := streamMemoryInUse(t)
			t.Logf("the streams hold %d MiB, and count as %d", held>>20, counted>>20)
			if held > defaultStreamMemory*8/9 || held > counted*9/8 || counted > defaultStreamMemory {
				t.Errorf("the streams hold %d MiB, and count as %d", held>>20, counted>>20)
			}
			eventually(t, "the log tells of it", func() bool { return len(f.loggedSoFar("small buffers")) > 0 })
			wantMentions(t, strings.Join(f.loggedSoFar("small buffers"), ""), "shop/"+greedy.Name)

			sender, reader := orient(f.pair())
			stall(t, sender)
			if window := sock.Held(otherEnd(t, sender), otherEnd(t, reader)); window < 512<<10 {
				t.Errorf("another Service's stream gets only %d KiB", window>>10)
			}
			f.wantMetric("active_connections", streams+1)
			// Each goes on, beyond what was on its way.
			var resumed sync.WaitGroup
			data, deadline := make([]byte, 384<<10), time.Now().Add(4*patience)
			for i, reader := range readers {
				check(t, errors.Join(reader.SetDeadline(deadline), senders[i].SetDeadline(deadline)))
				f.background(func() { _, _ = senders[i].Write(data) })
				resumed.Go(func() {
					if _, err := io.CopyN(io.Discard, struct{ io.Reader }{reader}, int64(len(data))); err != nil {
						t.Error("a stream was cut:", err)
					}
				})
			}
			resumed.Wait()
		})
	})
}

func withStreamMemory(t *testing.T, bytes int) {
	SetStreamMemory(bytes)
	t.Cleanup(func() { SetStreamMemory(defaultStreamMemory) })
}

func TestServiceThatHasItsShareOfTheMemoryGetsNoNewClientsUntilItsStreamsCalmDown(t *testing.T) {
	withStreamMemory(t, 4<<20)
	f := start(t, withoutParallelDials)
	greedy, p := f.service(), f.passivePod()
	addr, other := f.set(greedy, p), f.set(f.service(), f.pod("other"))
	f.keepOwnEndsSmall(p)
	var clients, servers []*net.TCPConn
	for streamMemoryInUse(t) < 4<<20*8/9 {
		client, server := f.connect(addr, p)
		clients, servers = append(clients, client), append(servers, server)
		stall(t, client)
	}
	f.wantReset(addr)
	f.wantMetric("connections_total result=over_limit", 1)
	wantMentions(t, strings.Join(f.logged("away at its share of the memory"), ""), "shop/"+greedy.Name)
	wantEqual(t, "another Service's answer", "other", f.who(other))

	for _, server := range servers {
		f.background(func() { _, _ = io.Copy(io.Discard, struct{ io.Reader }{server}) })
	}
	eventuallyEqual(t, "memory in use", 0, func() int {
		f.passSeconds(1)
		return streamMemoryInUse(t)
	})
	f.wantMetric("active_connections", len(clients))
	client, server := f.connect(addr, p)
	wantRelayed(t, client, server)
}

func TestNewStreamsStartSmallOnceTheirServiceHasSpentItsLargeBuffers(t *testing.T) {
	withStreamMemory(t, 4<<20)
	f := start(t, withoutParallelDials)
	greedy, p := f.service(), f.distantPod()
	addr := f.set(greedy, p)
	f.keepOwnEndsSmall(p)
	for streamMemoryInUse(t) < 4<<20/3 {
		_, server := f.connect(addr, p)
		stall(t, server)
		// From then on it counts as what it holds, which may be less than it was allowed.
		f.passSeconds(1)
	}
	wantMentions(t, strings.Join(f.logged("small buffers"), ""), "shop/"+greedy.Name)

	bufferOf := func(client, server *net.TCPConn) int {
		wantRelayed(t, client, server)
		return socketOption(t, otherEnd(t, server), unix.SOL_SOCKET, unix.SO_RCVBUF)
	}
	if size := bufferOf(f.connect(addr, p)); size > sock.QuietBuffer/2 {
		t.Errorf("its new stream has a buffer of %d KiB", size>>10)
	}
	if size := bufferOf(f.pair()); size < sock.QuietBuffer {
		t.Errorf("another Service's has only %d KiB", size>>10)
	}
}

func TestStreamThatHasCalmedDownGetsItsWindowBack(t *testing.T) {
	f := start(t)
	client, server := f.pair()
	fd := otherEnd(t, server)
	f.transfer(server, client, make([]byte, 32<<20))
	eventuallyEqual(t, "memory in use", 0, func() int {
		f.passSeconds(1)
		return streamMemoryInUse(t)
	})
	wantEqual(t, "the quiet buffer", sock.QuietBuffer, socketOption(t, fd, unix.SOL_SOCKET, unix.SO_RCVBUF))
	stall(t, server)
	if held := sock.Held(fd, otherEnd(t, client)); held < 2<<20 {
		t.Errorf("the stream gets only %d KiB", held>>10)
	}
}

func TestTrickleToAStalledReaderHoldsFourMebibytesAtMost(t *testing.T) {
	sysctl(t, "net.ipv4.tcp_wmem", "4096 16777216 16777216")
	f := start(t)
	p := f.passivePod()
	f.keepOwnEndsSmall(p)
	client, server := f.connect(f.set(f.service(), p), p)
	eventually(t, "the dial no longer counts", func() bool { return streamMemoryInUse(t) == 0 })
	// Each piece is passed on by itself, so no batch is large.
	for sent := 0; streamMemoryInUse(t) == 0; sent += 8 << 10 {
		if sent > 4<<20 {
			t.Fatal("the stream does not count in the budget")
		}
		send(t, server, make([]byte, 8<<10))
		nettest.Settle()
	}
	wantBytes(t, client, make([]byte, 8<<10))
}

func TestClientsThatWaitForADialStayWithinTheBudget(t *testing.T) {
	withStreamMemory(t, 8<<20)
	f := start(t, withoutParallelDials)
	addr := f.set(f.service(), f.silentPod())
	for range 100 {
		f.dial(addr)
	}
	eventually(t, "the rest are left in the queue", func() bool { return len(f.logged("in the accept queue")) > 0 })
	if taken := f.metric("active_connections"); taken*sock.QuietBuffer > 2<<20 {
		t.Errorf("%d clients were taken, each of which may fill a buffer", taken)
	}
	wantEqual(t, "memory in use, by two descriptors each", f.metric("active_connections")*2*64<<10, streamMemoryInUse(t))
}

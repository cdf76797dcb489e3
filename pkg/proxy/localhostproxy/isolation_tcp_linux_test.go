package localhostproxy

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// silentPods returns n pods that drop SYNs, for the price of one socket.
func (f *fixture) silentPods(n int) []pod {
	pods, port := make([]pod, n), f.refusingPod().addr.Port()
	nettest.Mute(f.t, f.listenTCP(netip.AddrPortFrom(netip.IPv4Unspecified(), port)))
	for i := range pods {
		pods[i].addr = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 2, byte(i >> 8), byte(i)}), port)
	}
	return pods
}

func connectAll(t *testing.T, clients []int, addr netip.AddrPort) {
	for _, fd := range clients {
		if err := syscall.Connect(fd, sockaddr.From(addr)); err != nil {
			wantError(t, "connecting", err, unix.ECONNRESET)
		}
	}
}

func TestServiceWhoseEndpointsAreSilentHoldsAQuarterOfTheDescriptorsAtMost(t *testing.T) {
	alone(t, func() {
		clients := clientsAboveTheLimit(t, 300)
		f := start(t, func(s *settings) { s.Dial.ParallelDelay, s.Dial.Timeout = time.Hour, 20*time.Hour })
		sick := f.service()
		sickAddr, healthy := f.set(sick, f.silentPods(1000)...), f.set(f.service(), f.pod("healthy"))
		for round := range 15 {
			connectAll(t, clients[20*round:][:20], sickAddr)
			f.advance(time.Hour)
			wantEqual(t, "answers", tally{"healthy": 5}, f.survey(healthy, 5))
			held := 0
			for _, s := range kernelSockets(t) {
				if s.fd < lowLimit && (s.state == unix.BPF_TCP_SYN_SENT && !s.isProbe || s.Address == sickAddr && s.remote.IsValid()) {
					held++
				}
			}
			if held > lowLimit/4 || held < lowLimit/16 {
				t.Fatalf("waiting clients hold %d of %d descriptors", held, lowLimit)
			}
		}
		wantEqual(t, "clients that were turned away", 0, f.metric("connections_total")-f.metric("connections_total result=connected"))
		f.wantLogged(1, "ERROR")
		f.wantLogged(1, "shop/"+sick.Name)
	})
}

func TestBusyServiceLeavesDescriptorsForAnother(t *testing.T) {
	alone(t, func() {
		clients := clientsAboveTheLimit(t, 200)
		f := start(t, withUDP, withoutParallelDials)
		busy := f.service()
		busyAddr, other := f.set(busy, f.passivePod()), f.set(f.service(overBoth), f.pod("other"))
		connectAll(t, clients, busyAddr)
		f.wantMetric("connections_total", len(clients))
		f.wantAtLeast("connections_total result=over_limit", 1)
		f.wantLogged(1, "shop/"+busy.Name)
		// Each of these takes two more for the test's own ends.
		for range 3 {
			_, err := readGreeting(f.dial(other))
			check(t, err)
		}
		wantEqual(t, "UDP answer", "other", f.whoUDP(f.dialUDP(other)))
	})
}

func TestWaitingClientHasFourDialsAtMostAndNoneOnceItHasReset(t *testing.T) {
	f := start(t, func(s *settings) { s.Dial.ParallelDelay, s.Dial.Timeout = time.Hour, 20*time.Hour })
	client := f.dial(f.set(f.service(), f.silentPods(1000)...))
	eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
	for range 3 {
		f.advance(time.Hour)
		wantEqual(t, "dials under way", 4, f.dialsUnderWay())
	}
	abort(t, client)
	f.advance(time.Hour)
	wantEqual(t, "dials under way", 0, f.dialsUnderWay())
	f.wantMetric("active_connections", 0)
}

func TestQueuedClientNeverReachesThePortsNextService(t *testing.T) {
	alone(t, func() {
		client := clientsAboveTheLimit(t, 1)[0]
		f := start(t)
		first, heirsPod := f.service(), f.passivePod()
		addr := f.set(first, f.passivePod())
		f.awaitProbes()
		_, release := takeAllDescriptors(t)
		check(t, syscall.Connect(client, sockaddr.From(addr)))
		f.delete(first)
		f.set(newService("heir", addr.Port()), heirsPod)
		release()

		later, server := f.connect(addr, heirsPod)
		f.wantMetric("connections_total", 1)
		wantRelayed(t, later, server)
		_, _, err := unix.Recvfrom(client, make([]byte, 1), unix.MSG_DONTWAIT)
		wantError(t, "the queued client", err, unix.ECONNRESET)
		check(t, unix.Close(client))
	})
}

// closeFirst makes n connections that the client closes first, and returns from how
// many ports the pod saw them come.
func (f *fixture) closeFirst(n int) (ports int) {
	p := f.refusingPod()
	p.addr = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), p.addr.Port())
	assign(f.t, p.addr.Addr())
	p = f.open(p)
	addr, seen := f.set(f.service(), p), map[int]bool{}
	for range n {
		client, err := f.dialer.Dial("tcp", addr.String())
		check(f.t, errors.Join(err, p.tcp.SetDeadline(time.Now().Add(patience))))
		server, err := p.tcp.Accept()
		check(f.t, errors.Join(err, client.Close()))
		wantEnd(f.t, server, io.EOF)
		check(f.t, server.Close())
		seen[server.RemoteAddr().(*net.TCPAddr).Port] = true
	}
	f.wantMetric("connections_total result=connected", n)
	return len(seen)
}

// The kernel's search for a port turns slow once 14,116 are in TIME_WAIT.
func TestShortConnectionsLeaveFewPortsInTimeWait(t *testing.T) {
	alone(t, func() {
		sysctl(t, "net.ipv4.tcp_tw_reuse", "2")
		if ports := start(t, withoutParallelDials).closeFirst(14500); ports > 10000 {
			t.Errorf("the connections came from %d ports", ports)
		}
	})
}

func TestShortConnectionsWorkWhereTimeWaitCannotBeTakenOver(t *testing.T) {
	alone(t, func() {
		sysctl(t, "net.ipv4.tcp_timestamps", "0")
		wantEqual(t, "ports", 5000, start(t, withoutParallelDials).closeFirst(5000))
	})
}

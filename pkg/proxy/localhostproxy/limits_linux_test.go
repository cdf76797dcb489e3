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

const lowLimit = 256

// clientsAboveTheLimit returns sockets whose numbers are above lowLimit, and
// then lowers the limit on open files to that. They stay usable, and cost the
// proxy nothing, as if they were another process's.
func clientsAboveTheLimit(t *testing.T, n int) []int {
	var clients []int
	for range n {
		low, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		check(t, err)
		high, err := unix.FcntlInt(uintptr(low), unix.F_DUPFD_CLOEXEC, lowLimit)
		check(t, errors.Join(err, unix.Close(low)))
		clients = append(clients, high)
	}
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: lowLimit, Max: lowLimit}))
	return clients
}

// takeAllDescriptors uses up what is left, as the rest of the process might.
func takeAllDescriptors(t *testing.T) (count int, release func()) {
	var taken []int
	for {
		fd, err := unix.Dup(0)
		if err != nil {
			wantError(t, "taking descriptors", err, unix.EMFILE)
			break
		}
		taken = append(taken, fd)
	}
	return len(taken), func() {
		for _, fd := range taken {
			_ = unix.Close(fd)
		}
	}
}

func TestConnectionLimitLeavesRoomAndStaysQuiet(t *testing.T) {
	alone(t, func() {
		clients := clientsAboveTheLimit(t, 500)
		// Whatever started the tests may have passed down high descriptors.
		inherited := 0
		for fd := range descriptors(t) {
			if fd >= lowLimit-64 && fd < lowLimit {
				inherited++
			}
		}
		f := start(t, withoutParallelDials)
		// The passive pod accepts nothing, so its ends take no descriptor either.
		service, good := f.service(), f.pod("good")
		addr := f.set(service, f.passivePod())
		var turnedAway int
		for _, fd := range clients {
			if err := syscall.Connect(fd, sockaddr.From(addr)); err != nil {
				wantError(t, "connecting", err, unix.ECONNRESET)
				turnedAway++
			}
		}
		f.wantMetric("connections_total", len(clients))
		held := f.metric("connections_total result=connected")
		if held < lowLimit/4 {
			t.Errorf("only %d connections fit in %d descriptors", held, lowLimit)
		}
		f.wantMetric("connections_total result=over_limit", len(clients)-held)
		for _, fd := range clients {
			if _, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_DONTWAIT); err != nil && !errors.Is(err, unix.EAGAIN) {
				wantError(t, "a client over the limit", err, unix.ECONNRESET)
				turnedAway++
			}
		}
		wantEqual(t, "clients that were reset", len(clients)-held, turnedAway)
		f.wantMetric("dial_failures_total", 0)

		wantIdle(t)
		f.wantLogged(1, "ERROR")
		f.wantLogged(1, "RLIMIT_NOFILE")
		reserve, release := takeAllDescriptors(t)
		release()
		if reserve+inherited < 64 {
			t.Errorf("%d descriptors are left for the rest of the process, want 64", reserve)
		}

		// A new Service is still bound, but listeners too leave a reserve.
		for range 64 {
			f.put(f.service())
		}
		f.sync()
		// Each retry borrows a descriptor for a moment.
		resume := f.pause()
		reserve, release = takeAllDescriptors(t)
		release()
		resume()
		f.set(service, good)
		if bound := len(f.proxy.Sockets()); bound < 16 || reserve+inherited < 32 {
			t.Errorf("%d ports are bound, and %d descriptors left", bound, reserve)
		}
		wantMentions(t, nettest.Await(t, "a warning", f.recorder.Events), "Warning", "RLIMIT_NOFILE")
		// Now not even the client's own socket fits.
		f.wantReset(addr)

		for _, fd := range clients {
			check(t, errors.Join(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), unix.Close(fd)))
		}
		f.wantAnswerWithinASecond(addr)
		f.wantMetric("listeners", 65)
	})
}

func TestFailingAcceptBacksOff(t *testing.T) {
	alone(t, func() {
		fds := clientsAboveTheLimit(t, 2)
		f := start(t)
		// A running pod's own accept would fail too.
		service, a := f.service(), f.passivePod()
		addr := f.set(service, a)
		f.awaitProbes()
		_, release := takeAllDescriptors(t)
		check(t, syscall.Connect(fds[0], sockaddr.From(addr)))
		eventually(t, "the failure is logged", func() bool { return len(f.logged("too many open files")) > 0 })
		wantIdle(t)
		wantIdle(t)
		f.wantLogged(1, "ERROR")

		// A listener that is resting can be made to refuse, and to serve again.
		f.set(service)
		wantError(t, "connecting", syscall.Connect(fds[1], sockaddr.From(addr)), unix.ECONNREFUSED)
		f.set(service, a)
		check(t, syscall.Connect(fds[1], sockaddr.From(addr)))
		wantIdle(t)

		release()
		check(t, a.tcp.SetDeadline(time.Now().Add(time.Second)))
		f.keep(a.tcp.Accept())
		check(t, errors.Join(unix.Close(fds[0]), unix.Close(fds[1])))
	})
}

func TestShortageOfEphemeralPortsIsNotBlamedOnEndpoints(t *testing.T) {
	alone(t, func() {
		sysctl(t, "net.ipv4.ip_local_port_range", "40000 40199")
		sysctl(t, "net.ipv4.tcp_tw_reuse", "0")
		f := start(t, withoutParallelDials)
		addr := f.set(f.service(), f.pod("a"), f.pod("b"))
		served := 0
		for i := range 2000 {
			// The clients' own ports are not from the short range.
			f.dialer.LocalAddr = &net.TCPAddr{Port: 50000 + i}
			c, err := f.dialer.Dial("tcp", addr.String())
			if err == nil {
				if _, err = readGreeting(c); err == nil {
					// Closing first leaves the proxy's port in TIME_WAIT.
					check(t, c.(*net.TCPConn).CloseWrite())
					wantEnd(t, c, io.EOF)
					served++
				}
				check(t, c.Close())
			}
			if err != nil {
				wantError(t, "a client that is not served", err, unix.ECONNRESET)
			}
		}
		if served < 400 || served > 1000 {
			t.Fatalf("%d clients were served, want about 200 for each endpoint", served)
		}
		f.wantMetric("connections_total result=local_error", 2000-served)
		f.wantMetric("connections_total result=endpoints_failed", 0)
		f.wantMetric("dial_failures_total", 0)
		f.wantLogged(1, "ERROR")
		f.wantLogged(1, "ip_local_port_range")

		// This ends TIME_WAIT after a second, not a minute.
		sysctl(t, "net.ipv4.tcp_tw_reuse", "1")
		f.dialer.LocalAddr = nil
		seen := tally{}
		eventually(t, "both endpoints serve again", func() bool {
			if name, err := f.ask(addr); err == nil {
				seen[name]++
			}
			return len(seen) == 2
		})
	})
}

func TestUDPFlowsCannotStarveTCP(t *testing.T) {
	alone(t, func() {
		clientsAboveTheLimit(t, 0)
		f := start(t, withUDP)
		p := f.passivePod()
		addr := f.set(f.service(overBoth), p)
		f.sendOneShots(addr, p, 1000)
		if flows := f.metric("active_connections protocol=UDP"); flows > lowLimit/8 {
			t.Errorf("%d flows hold more than an eighth of %d descriptors", flows, lowLimit)
		}
		// With the test's own ends, these take half of the descriptors.
		for range lowLimit / 8 {
			client, server := f.connect(addr, p)
			wantRelayed(t, client, server)
		}
	})
}

// sendOneShots sends one datagram from each of n clients with addresses of their
// own, and has the passive pod p receive them all.
func (f *fixture) sendOneShots(addr netip.AddrPort, p pod, n int) {
	const batch = 100
	source := netip.MustParseAddr("127.1.0.0")
	for range n / batch {
		for range batch {
			source = source.Next()
			fd, err := openSocket(udpAt(addr))
			check(f.t, err)
			check(f.t, errors.Join(
				syscall.Bind(fd, sockaddr.From(netip.AddrPortFrom(source, 5353))),
				syscall.Sendto(fd, []byte("once"), 0, sockaddr.From(addr)),
				unix.Close(fd)))
		}
		for range batch {
			f.receive(p.udp)
		}
	}
}

package localhostproxy

import (
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

func TestCheckArrivesAndIsNeitherRelayedNorCounted(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := startAddon(t, family, withUDP)
		p := f.pod("a")
		addr := f.set(f.service(overBoth), p)
		for _, port := range []Socket{tcpAt(addr), udpAt(addr)} {
			wantEqual(t, "the check of "+port.String(), Arrived, f.addon.Check(t.Context(), port))
		}
		nettest.Settle()
		wantEqual(t, "clients", 0, f.metric("connections_total")+int(p.clients.Load()))
	})
}

func TestCheckTellsAnotherServersAnswerFromOursAndGivesThatNoClient(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := startAddon(t, family)
		p := f.pod("a")
		wantEqual(t, "at another server", AnsweredElsewhere, checkTCP(t.Context(), p.addr))
		wantEqual(t, "its clients", 0, p.clients.Load())
	})
}

func TestCheckLearnsNothingAtAPortThatTurnsClientsAwayOnPurpose(t *testing.T) {
	f := startAddon(t)
	empty, refusing := f.set(f.service()), f.set(f.service(), f.refusingPod())
	holding := f.set(f.service(), f.silentPod())
	f.wantMetric(failingPorts, 2)
	for _, port := range []Socket{tcpAt(empty), tcpAt(refusing), tcpAt(holding)} {
		wantEqual(t, "the check of "+port.String(), Unknown, f.addon.Check(t.Context(), port))
	}
}

func TestCheckOfAPortThatFlapsNeverFails(t *testing.T) {
	f := startAddon(t)
	service, p := f.service(), f.pod("a")
	addr := f.set(service, p)
	f.awaitProbes()
	f.muteListener(addr)
	var arrival Arrival
	checked := f.background(func() { arrival = f.addon.Check(t.Context(), tcpAt(addr)) })
	eventually(t, "the check is under way", f.isProbing)
	f.set(service)
	f.set(service, p)
	nettest.Await(t, "the check", checked)
	wantEqual(t, "the check", Unknown, arrival)
	wantEqual(t, "the check once the port is steady", Vanished, f.addon.Check(t.Context(), tcpAt(addr)))
}

func TestCheckThatIsLostAmongClientsThatArriveIsNoFailure(t *testing.T) {
	f := startAddon(t)
	addr := f.set(f.service(), f.pod("a"))
	f.awaitProbes()
	// This is what a rule that rewrites TTLs would do to the port's answers.
	check(t, unix.SetsockoptInt(f.listenerAt(addr), unix.IPPROTO_IP, unix.IP_TTL, 64))
	var arrival Arrival
	checked := f.background(func() { arrival = f.addon.Check(t.Context(), tcpAt(addr)) })
	eventually(t, "the check is under way", f.isProbing)
	f.who(addr)
	nettest.Await(t, "the check", checked)
	wantEqual(t, "the check", Arrived, arrival)
}

func TestCheckLearnsNothingAtAPortWhoseQueueIsFull(t *testing.T) {
	alone(t, func() {
		sysctl(t, "net.core.somaxconn", "4")
		clients := clientsAboveTheLimit(t, 100)
		f := startAddon(t, withoutParallelDials)
		addr := f.set(f.service(), f.silentPod())
		for _, fd := range clients {
			check(t, unix.SetNonblock(fd, true))
			_ = syscall.Connect(fd, sockaddr.From(addr))
			nettest.Settle()
		}
		wantEqual(t, "the check", Unknown, f.addon.Check(t.Context(), tcpAt(addr)))
	})
}

func (f *fixture) listenerAt(addr netip.AddrPort) (fd int) {
	sockets := kernelSockets(f.t)
	return sockets[slices.IndexFunc(sockets, func(s kernelSocket) bool { return s.Socket == tcpAt(addr) && s.state == unix.BPF_TCP_LISTEN })].fd
}

// muteListener has our own port drop SYNs, as a firewall rule would.
func (f *fixture) muteListener(addr netip.AddrPort) {
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	check(f.t, unix.SetsockoptSockFprog(f.listenerAt(addr), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll))
}

func (f *fixture) isProbing() bool {
	return slices.ContainsFunc(kernelSockets(f.t), func(s kernelSocket) bool { return s.isProbe })
}

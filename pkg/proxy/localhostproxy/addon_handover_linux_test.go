package localhostproxy

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

// successor starts a Proxy that has synced to the same cluster.
func (f *addonFixture) successor(options ...option) *addonFixture {
	next := startAnotherAddon(f.t, options...)
	next.cluster = f.cluster
	next.sync()
	return next
}

// moveTo calls meanwhile while nobody serves the sockets.
func (f *addonFixture) moveTo(next *addonFixture, meanwhile func()) {
	f.t.Helper()
	s := f.addon.Pause()
	if next == f {
		meanwhile()
		f.addon.Resume()
		return
	}
	for i, fd := range s.Descriptors {
		var err error
		s.Descriptors[i], err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		check(f.t, err)
	}
	takeOver, err := next.addon.Prepare(s)
	f.addon.Relinquish()
	check(f.t, err)
	meanwhile()
	takeOver(!next.stale)
	stopNow(f.proxy)
}

func TestEverythingCarriesOnAfterAMove(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		for name, moveBack := range map[string]bool{"to a successor": false, "back into the same Proxy": true} {
			t.Run(name, func(t *testing.T) {
				f := startAddon(t, family, withUDP, withoutParallelDials, withMaxFlows(2))
				p, slow, empty := f.passivePod(), f.silentPod(), f.service(overBoth)
				addr, emptyAddr := f.set(f.service(overBoth), p), f.set(empty)
				idle, idleServer := f.connect(addr, p)
				halfClosed, halfClosedServer := f.connect(addr, p)
				halfClose(t, halfClosed, halfClosedServer)
				stalled, stalledServer := f.connect(addr, p)
				data := randomBytes(16 << 20)
				f.background(func() { _, _ = stalledServer.Write(data) })
				wantBytes(t, stalled, data[:1<<20])
				aborting, abortingServer := f.connect(addr, p)
				dialling := f.dial(f.set(f.service(), slow))
				eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
				evicted, flow := f.dialUDP(addr), f.dialUDP(addr)
				evictedSource, source := f.sourceOf(evicted, p), f.sourceOf(flow, p)
				f.sourceOf(f.dialUDP(addr), p)

				next := f
				if !moveBack {
					next = f.successor(family, withUDP, withoutParallelDials)
				}
				var queued *net.TCPConn
				f.moveTo(next, func() {
					queued = f.dial(addr)
					send(t, abortingServer, []byte("last words"))
					abort(t, abortingServer)
					send(t, flow, []byte("queued"))
					_, err := p.udp.WriteToUDP([]byte("late"), source)
					check(t, err)
					f.wantRefused(emptyAddr)
					wantError(t, "taking a port that refuses", tryToTake(tcpAt(emptyAddr)), unix.EADDRINUSE)
				})

				wantRelayed(t, idle, idleServer)
				wantRelayed(t, queued, f.accept(p))
				halfClose(t, halfClosedServer, halfClosed)
				wantBytes(t, stalled, data[1<<20:])
				wantBytes(t, aborting, []byte("last words"))
				wantEnd(t, aborting, unix.ECONNRESET)
				nettest.Unmute(t, slow.tcp)
				wantRelayed(t, dialling, f.accept(slow))
				datagram, from := f.receive(p.udp)
				wantEqual(t, "the queued datagram", "queued from "+source.String(), datagram+" from "+from.String())
				wantBytes(t, flow, []byte("late"))
				wantEqual(t, "the source of a flow that had no socket", evictedSource, f.sourceOf(evicted, p))
				f.wantRefusedUDP(f.dialUDP(emptyAddr))
				next.set(empty, f.pod("a"))
				wantEqual(t, "answers", "aa", f.who(emptyAddr)+f.whoUDP(f.dialUDP(emptyAddr)))
				f.wantMetric("active_connections protocol=TCP", 4)
				f.wantMetric("listeners", 5)
			})
		}
	})
}

func TestPortsOfDeadServicesGoOnRefusingAndHoldingAfterAMove(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		for name, moveBack := range map[string]bool{"to a successor": false, "back into the same Proxy": true} {
			t.Run(name, func(t *testing.T) {
				f := startAddon(t, family)
				down, silent, good := f.refusingPod(), f.mute(f.pod("silent")), f.pod("good")
				refusing, holding, serving := f.set(f.service(), down), f.set(f.service(), silent), f.set(f.service(), good)
				f.wantMetric(failingPorts, 2)

				next := f
				if !moveBack {
					// Its own probes would not find the silence, and it agrees without an API server.
					next = f.successor(family, neverHolding)
					next.stale = true
				}
				f.moveTo(next, func() {
					// A release that knows nothing of holding would take the socket as it is now.
					abort(t, f.dial(holding))
					// Only a probe could find this out.
					good.crash()
				})
				for _, addr := range []netip.AddrPort{refusing, holding} {
					wantEqual(t, "the state", EndpointsFailing, next.port(addr).State)
				}
				f.wantRefusedAtConnect(refusing)
				f.wantHeld(holding)

				f.run("back", down)
				nettest.Unmute(t, silent.tcp)
				next.awaitProbes()
				wantEqual(t, "answers", "back silent", f.who(refusing)+" "+f.who(holding))
				wantEqual(t, "the state of a port that nobody has used since it worked", Serving, next.port(serving).State)
			})
		}
	})
}

func TestPortsRefuseAgainIfTheSuccessorThatTheyListenedForFails(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := startAddon(t, family)
		s := f.service()
		addr := f.set(s)

		wantEqual(t, "whether a port refuses", true, f.addon.Pause().Refusing)
		f.addon.StopRefusing()
		queued := f.dial(addr)
		f.addon.Resume()
		_, err := readGreeting(queued)
		wantError(t, "a client that came meanwhile", err, unix.ECONNRESET)
		f.wantRefusedAtConnect(addr)

		f.set(s, f.pod("late"))
		wantEqual(t, "the answer", "late", f.who(addr))
		wantEqual(t, "whether a port refuses", false, f.addon.Pause().Refusing)
		f.addon.Resume()
	})
}

func TestSuccessorThatWantsOtherPortsKeepsTheStreams(t *testing.T) {
	f := startAddon(t, withUDP)
	service, p := f.service(overBoth), f.passivePod()
	addr := f.set(service, p)
	client, server := f.connect(addr, p)
	f.sourceOf(f.dialUDP(addr), p)
	next := f.successor(func(s *settings) { s.Addresses = parseAddrs("127.0.1.1") })
	f.moveTo(next, func() {})
	wantEqual(t, "sockets", map[Socket]bool{tcpAt(nodePortOn(next.config.Addresses[0], service)): true}, boundPorts(t))
	wantRelayed(t, client, server)
	check(t, server.Close())
	wantEnd(t, client, io.EOF)
}

func TestSuccessorFollowsItsOwnViewOfTheEndpoints(t *testing.T) {
	f := startAddon(t, withUDP, withoutParallelDials)
	a, b, gone := f.pod("a"), f.pod("b"), f.passivePod()
	tied, flowing, emptied, filled := f.service(sticky), f.service(overUDP), f.service(overBoth), f.service(overBoth)
	// One of these is not what the hash would choose.
	tiedToo := f.service(sticky)
	wantEqual(t, "answers", "ab", f.who(f.set(tied, a))+f.who(f.set(tiedToo, b)))
	flow := f.dialUDP(f.set(flowing, a))
	wantEqual(t, "answer", "a", f.whoUDP(flow))
	client, server := f.connect(f.set(emptied, gone), gone)
	f.set(filled)

	f.put(tied, a, b)
	f.put(tiedToo, a, b)
	f.put(flowing, a.terminating(), b)
	f.put(emptied)
	f.put(filled, b)
	next := f.successor(withUDP, withoutParallelDials)
	f.moveTo(next, func() {})
	wantEqual(t, "sticky clients' answers", "ab", f.who(f.addr(tied))+f.who(f.addr(tiedToo)))
	wantEqual(t, "answers to the old flow and to a new one", "ab", f.whoUDP(flow)+f.whoUDP(f.dialUDP(f.addr(flowing))))
	f.wantRefused(f.addr(emptied))
	f.wantRefusedUDP(f.dialUDP(f.addr(emptied)))
	wantEqual(t, "answers", "bb", f.who(f.addr(filled))+f.whoUDP(f.dialUDP(f.addr(filled))))

	wantRelayed(t, client, server)
	nettest.Mute(t, server)
	send(t, client, []byte("anyone?"))
	next.passSeconds(13)
	check(t, client.SetDeadline(time.Now().Add(5*time.Second)))
	wantEnd(t, client, unix.ECONNRESET)
}

func TestSuccessorWithFewerAddressesKeepsAffinity(t *testing.T) {
	f := startAddon(t, func(s *settings) { s.Addresses = parseAddrs("127.0.0.1 127.0.1.1 127.0.1.2") })
	a, b := f.pod("a"), f.pod("b")
	var addrs []netip.AddrPort
	for range 10 {
		for _, first := range []pod{a, b} {
			service := f.service(sticky)
			f.who(f.set(service, first))
			addrs = append(addrs, f.set(service, a, b))
		}
	}
	f.moveTo(f.successor(), func() {})
	for pair := range slices.Chunk(addrs, 2) {
		wantEqual(t, "sticky clients' answers", "ab", f.who(pair[0])+f.who(pair[1]))
	}
}

func TestSuccessorThatHearsOfAnEndpointLateDoesNotTakeItForGone(t *testing.T) {
	alone(t, func() {
		f := startAddon(t, withoutParallelDials)
		service, p := f.service(), f.passivePod()
		addr := f.set(service, p)
		busy, busyServer := f.connect(addr, p)
		idle, idleServer := f.connect(addr, p)
		f.put(service, f.pod("a"))
		next := f.successor(withoutParallelDials)
		f.moveTo(next, func() {})
		next.passSeconds(1)
		next.set(service, p)

		nettest.Mute(t, busyServer)
		send(t, busy, []byte("anyone?"))
		next.passSeconds(13)
		nettest.Unmute(t, busyServer)
		wantBytes(t, busyServer, []byte("anyone?"))
		wantSurvivesOutage(t, 14*time.Second, idle, idleServer)
	})
}

func TestNewClientsOfAnInheritedPortGetTheSuccessorsOptions(t *testing.T) {
	f := startAddon(t, withUDP)
	p := f.passivePod()
	addr := f.set(f.service(overBoth), p)
	port := func(socket Socket) int {
		sockets := kernelSockets(t)
		return sockets[slices.IndexFunc(sockets, func(s kernelSocket) bool { return s.Socket == socket })].fd
	}
	// The UDP port is left as by a low rmem_max, and the TCP port as by a release that fixes its buffers.
	queue := socketOption(t, port(udpAt(addr)), unix.SOL_SOCKET, unix.SO_RCVBUF)
	for _, socket := range []Socket{udpAt(addr), tcpAt(addr)} {
		check(t, unix.SetsockoptInt(port(socket), unix.SOL_SOCKET, unix.SO_RCVBUF, 4096))
	}
	check(t, unix.SetsockoptInt(port(tcpAt(addr)), unix.SOL_SOCKET, unix.SO_OOBINLINE, 0))

	next := f.successor(withUDP, probingEverySecond(77))
	f.moveTo(next, func() {})
	client, server := f.connect(addr, p)
	wantRelayed(t, client, server)
	next.passSeconds(1)
	fd := otherEnd(t, client)
	wantEqual(t, "the buffers that are fixed", 0, socketOption(t, fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK))
	wantEqual(t, "SO_OOBINLINE", 1, socketOption(t, fd, unix.SOL_SOCKET, unix.SO_OOBINLINE))
	wantEqual(t, "the keep-alive probes", 77, socketOption(t, fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT))
	wantEqual(t, "the UDP port's queue", queue, socketOption(t, port(udpAt(addr)), unix.SOL_SOCKET, unix.SO_RCVBUF))
}

// A successor need not set any option on a connection.
func TestConnectionLeavesWithItsOptionsHoweverYoung(t *testing.T) {
	f := startAddon(t)
	_, server := f.pair()
	f.moveTo(f, func() {
		fd := otherEnd(t, server)
		wantEqual(t, "SO_KEEPALIVE", 1, socketOption(t, fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE))
	})
}

func TestSuccessorWithAStaleViewNeitherRefusesNorMisleadsAClient(t *testing.T) {
	f := startAddon(t)
	a, deleted := f.pod("a"), f.pod("deleted")
	steady, filled, gone, added := f.service(), f.service(), f.service(), f.service()
	f.put(steady, a)
	f.put(filled)
	f.set(gone, deleted)
	next := f.successor()
	next.stale = true

	// The successor hears of none of this.
	heir := newService("heir", f.addr(gone).Port())
	f.delete(gone)
	for _, service := range []*v1.Service{filled, heir, added} {
		f.set(service, a)
	}
	f.moveTo(next, func() {})
	wantEqual(t, "the answer at a port that both agree on", "a", f.who(f.addr(steady)))
	waiting := []*net.TCPConn{f.dial(f.addr(filled)), f.dial(f.addr(heir)), f.dial(f.addr(added))}
	wantEqual(t, "ports left", 3, next.addon.Settle(false))

	next.sync()
	wantEqual(t, "ports left once it has caught up", 0, next.addon.Settle(false))
	for _, client := range waiting {
		name, err := readGreeting(client)
		check(t, err)
		wantEqual(t, "answer", "a", name)
	}
}

func TestSuccessorThatTurnsOutToBeRightFollowsItsOwnView(t *testing.T) {
	f := startAddon(t)
	service := f.service()
	addr := f.set(service, f.pod("a"))
	f.delete(service)
	next := f.successor()
	next.stale = true
	f.moveTo(next, func() {})
	wantEqual(t, "ports left", 1, next.addon.Settle(false))
	wantEqual(t, "ports left once its view is known to be current", 0, next.addon.Settle(true))
	f.wantRefused(addr)
}

// The two sizes should take the same time.
func BenchmarkHandOver(b *testing.B) {
	for _, endpoints := range []int{10, 5000} {
		b.Run(fmt.Sprint("endpoints=", endpoints), func(b *testing.B) {
			f := startAddon(b)
			service, p := f.service(sticky), f.passivePod()
			addr := f.set(service, p)
			for range 1000 {
				f.connect(addr, p)
			}
			f.set(service, append(unroutablePods(endpoints-1), p)...)
			for b.Loop() {
				b.StopTimer()
				next := f.successor()
				b.StartTimer()
				f.moveTo(next, func() {})
				f = next
			}
		})
	}
}

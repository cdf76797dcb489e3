package localhostproxy

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

const (
	failingPorts = "unserved_ports reason=endpoints_failing"
	// recoveryTime is how soon a port must accept again.
	recoveryTime = 2 * time.Second
)

// connectOnly is a client that never reads, such as a TCP health check.
func connectOnly(addr netip.AddrPort, timeout time.Duration) error {
	c, err := net.DialTimeout("tcp", addr.String(), timeout)
	if err != nil {
		return err
	}
	return c.Close()
}

func (f *fixture) wantRefusedAtConnect(addr netip.AddrPort) {
	f.t.Helper()
	wantError(f.t, "connecting to "+addr.String(), connectOnly(addr, patience), unix.ECONNREFUSED)
}

func (f *fixture) wantHeld(addr netip.AddrPort) {
	f.t.Helper()
	if err := connectOnly(addr, 200*time.Millisecond); !os.IsTimeout(err) {
		f.t.Fatalf("connecting to %s: got error %v, want a timeout", addr, err)
	}
}

// passRecoveryTime moves the clock by half of that, and waits for the probes that are then due.
func (f *fixture) passRecoveryTime() {
	f.t.Helper()
	f.advance(recoveryTime / 2)
	f.awaitProbes()
}

func TestPortRefusesOnceItsPodsHaveStoppedAndAcceptsWhenOneIsBack(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family, withoutParallelDials)
		service, a, b := f.service(), f.pod("a"), f.pod("b")
		addr := f.set(service, a, b)
		f.awaitProbes()
		a.crash()
		b.crash()

		f.wantReset(addr)
		for range 9 {
			f.wantRefusedAtConnect(addr)
		}
		wantError(t, "taking the port", tryToTake(tcpAt(addr)), unix.EADDRINUSE)
		f.wantMetric("connections_total result=endpoints_failed", 1)
		f.wantMetric(failingPorts, 1)
		f.wantLogged(1, "ERROR")
		wantMentions(t, f.logged("ERROR")[0], "shop/"+service.Name, "connection refused")

		// However long the outage has lasted.
		for range 20 {
			f.advance(time.Hour)
		}
		b = f.run("b", b)
		f.passRecoveryTime()
		wantEqual(t, "connections that probes made", 0, a.clients.Load()+b.clients.Load())
		wantEqual(t, "answers", tally{"b": 4}, f.survey(addr, 4))
		f.wantMetric(failingPorts, 0)
	})
}

func TestClientsAreHeardAfterAPodHasCrashedTurnedUnreadyAndBeenReplaced(t *testing.T) {
	f := start(t)
	service, crashed, replacement := f.service(), f.refusingPod(), f.passivePod()
	f.set(service, crashed)
	f.wantMetric(failingPorts, 1)
	f.set(service, crashed.unready())

	client, server := f.connect(f.set(service, replacement), replacement)
	f.transfer(server, client, []byte("greeting"))
	f.transfer(client, server, []byte("request"))
}

func TestPortLearnsOfItsFirstEndpointsWithoutAClient(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family)
		refusing := f.set(f.service(), f.refusingPod(), f.refusingPod())
		silent := f.set(f.service(), f.refusingPod(), f.silentPod())
		f.wantMetric(failingPorts, 2)
		f.wantRefusedAtConnect(refusing)
		f.wantHeld(silent)
		f.wantMetric("connections_total", 0)
		f.wantLogged(1, "the port refuses clients")
		f.wantLogged(1, "the port holds clients back")
	})
}

func TestPortAcceptsAsSoonAsASyncHasGivenItAnotherEndpoint(t *testing.T) {
	withBothSyncs(t, func(t *testing.T, f *fixture) {
		for _, bad := range []pod{f.refusingPod(), f.silentPod()} {
			service := f.service()
			addr := f.set(service, bad)
			f.wantMetric(failingPorts, 1)
			f.set(service, bad)
			wantEqual(t, "failing ports after a sync with no news", 1, f.metric(failingPorts))
			f.set(service, bad, f.pod("new"))
			wantEqual(t, "failing ports", 0, f.metric(failingPorts))
			wantEqual(t, "answer", "new", f.who(addr))
		}
	})
}

func TestPortHoldsClientsBackOnceItsPodFallsSilentAndTheyConnectLate(t *testing.T) {
	alone(t, func() {
		f := start(t)
		p := f.pod("a")
		addr := f.set(f.service(sticky), p)
		f.awaitProbes()
		stream := f.dial(addr)
		_, err := readGreeting(stream)
		check(t, err)
		f.mute(p)

		// This client is too impatient to stay for a verdict.
		impatient := f.dial(addr)
		eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
		abort(t, impatient)
		f.wantMetric(failingPorts, 1)
		f.wantHeld(addr)
		send(t, stream, []byte("still open"))
		wantBytes(t, stream, []byte("still open"))

		var answer string
		late := f.background(func() { answer, err = f.ask(addr) })
		nettest.Settle()
		nettest.Unmute(t, p.tcp)
		nettest.Await(t, "the late client", late)
		check(t, err)
		wantEqual(t, "answer", "a", answer)
	})
}

func TestWorkingPortIsNotProbed(t *testing.T) {
	f := start(t, withoutParallelDials)
	service, good := f.service(), f.pod("good")
	addr := f.set(service, good)
	f.awaitProbes()
	before := activeOpens(t)
	f.set(service, good, f.refusingPod(), f.refusingPod())
	for range 10 {
		f.advance(time.Minute)
		f.who(addr)
	}
	f.wantMetric("connections_total result=connected", 10)
	wantEqual(t, "SYNs besides those of clients and their dials", 0, activeOpens(t)-before-2*10-f.metric("dial_failures_total"))
}

func TestOldFailureOfAnEndpointTurnsNoClientAway(t *testing.T) {
	f := start(t, withoutParallelDials, func(s *settings) { s.verbosity = 2 })
	service, a, b := f.service(), f.refusingPod(), f.pod("b")
	addr := f.setUnprobed(service, b, a)
	f.survey(addr, 2)
	f.wantMetric("dial_failures_total", 1)
	f.set(service, f.run("a", a))
	wantEqual(t, "answer", "a", f.who(addr))
	f.wantLogged(0, "refusing")
}

func TestPortHoldsClientsBackLongBeforeOneHasTriedAllItsSilentPods(t *testing.T) {
	f := start(t, func(s *settings) { s.Dial.Timeout = never })
	var pods []pod
	for range 100 {
		pods = append(pods, f.passivePod())
	}
	addr := f.set(f.service(), pods...)
	f.awaitProbes()
	for _, p := range pods {
		f.mute(p)
	}

	f.dial(addr)
	f.wantMetric(failingPorts, 1)
	f.wantHeld(addr)
}

func TestOneGoodEndpointAmongAThousandSilentOnesKeepsThePortOpen(t *testing.T) {
	alone(t, func() {
		f := start(t, func(s *settings) { s.verbosity = 2 })
		var pods []pod
		for range 1000 {
			pods = append(pods, f.silentPod())
		}
		// It comes last in the turns of clients and of probes.
		addr := f.set(f.service(), append(pods, f.pod("good"))...)
		for range 5 {
			wantEqual(t, "answer", "good", f.who(addr))
		}
		f.wantLogged(0, "holding")
	})
}

func TestClientsOfAPodWhoseQueueIsFullForSixSecondsAreAllServed(t *testing.T) {
	alone(t, func() {
		f := start(t)
		p := f.passivePod()
		addr := f.set(f.service(), p)
		f.awaitProbes()
		nettest.Control(t, p.tcp, func(fd int) error { return unix.Listen(fd, 0) })
		f.dial(p.addr)

		const clients = 12
		answers := make(chan error, clients)
		for range clients {
			f.background(func() {
				_, err := f.ask(addr)
				answers <- err
			})
			time.Sleep(6 * time.Second / clients)
		}
		f.wantMetric(failingPorts, 1)
		nettest.Control(t, p.tcp, func(fd int) error { return unix.Listen(fd, 128) })
		f.accept(p)
		for range clients {
			server := f.accept(p)
			send(t, server, make([]byte, greetingSize))
			check(t, nettest.Await(t, "an answer", answers))
		}
	})
}

func TestClientsOfAFlappingPodAreServedWheneverItHasBeenBackForTheRecoveryTime(t *testing.T) {
	f := start(t, withoutParallelDials)
	p := f.pod("a")
	addr := f.set(f.service(), p)
	f.awaitProbes()
	for flap := range 12 {
		p.crash()
		f.wantReset(addr)
		for range flap {
			f.advance(300 * time.Millisecond)
			f.wantRefusedAtConnect(addr)
		}
		p = f.run("a", p)
		f.passRecoveryTime()
		wantEqual(t, "answers", tally{"a": 3}, f.survey(addr, 3))
	}
	f.wantLogged(1, "ERROR")
}

func TestPortThatCannotProbeForLackOfDescriptorsAccepts(t *testing.T) {
	alone(t, func() {
		client := clientsAboveTheLimit(t, 1)[0]
		f := start(t)
		p := f.refusingPod()
		addr := f.set(f.service(), p)
		f.wantMetric(failingPorts, 1)

		// Probes stay below the descriptors that are kept for the rest of the process.
		check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: lowLimit}))
		f.wantMetric(failingPorts, 0)
		p = f.open(p)
		check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: lowLimit, Max: lowLimit}))
		check(t, syscall.Connect(client, sockaddr.From(addr)))
		f.accept(p)
		check(t, unix.Close(client))
	})
}

func TestPortThatCannotProbeForLackOfEphemeralPortsAccepts(t *testing.T) {
	alone(t, func() {
		f := start(t)
		p := f.refusingPod()
		addr := f.set(f.service(), p)
		f.wantMetric(failingPorts, 1)

		taken := f.listenTCP(netip.MustParseAddrPort("127.0.0.1:40000"))
		sysctl(t, "net.ipv4.ip_local_port_range", "40000 40000")
		f.wantMetric(failingPorts, 0)
		f.run("a", p)
		check(t, taken.Close())
		sysctl(t, "net.ipv4.ip_local_port_range", "40000 50000")
		wantEqual(t, "answer", "a", f.who(addr))
	})
}

func TestHandshakeThatEndsWhileThePortHoldsMakesAWorkingConnection(t *testing.T) {
	f := start(t)
	p := f.mute(f.pod("a"))
	addr := f.set(f.service(), p)
	f.wantMetric(failingPorts, 1)

	// Only a client that sends with the highest TTL can be made to get through just then.
	setTTL := func(ttl int) func(fd int) error {
		return func(fd int) error { return unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TTL, ttl) }
	}
	f.dialer.Control = func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = setTTL(255)(int(fd)) }), err)
	}
	client := f.dial(addr)
	nettest.Control(t, client, setTTL(64))
	nettest.Unmute(t, p.tcp)
	_, err := readGreeting(client)
	check(t, err)
	send(t, client, []byte("heard"))
	wantBytes(t, client, []byte("heard"))
}

func TestPortThatIsBoundLateIsProbed(t *testing.T) {
	f := start(t)
	service := f.service()
	holder := f.listenTCP(f.addr(service))
	addr := f.set(service, f.refusingPod())

	check(t, holder.Close())
	f.wantMetric(failingPorts, 1)
	f.wantRefusedAtConnect(addr)
}

func TestPortIsProbedAfterAClientHasFailedWithoutTryingEveryEndpoint(t *testing.T) {
	f := start(t, withoutParallelDials)
	service, good := f.service(), f.pod("good")
	// No client is sent to one of our own ports.
	addr := f.setUnprobed(service, good, pod{addr: f.addr(service)})
	f.awaitProbes()

	good.crash()
	f.wantReset(addr)
	f.wantMetric(failingPorts, 1)
}

func TestPortRefusesSteadilyWhileItsPodHasGoneFromTheLink(t *testing.T) {
	alone(t, func() {
		// The kernel then searches for 2 s, which is longer than a pod may be silent.
		addEmptyLink(t, "pods", "192.0.2.1/24")
		sysctl(t, "net.ipv4.neigh.pods.mcast_solicit", "2")
		f := start(t, func(s *settings) { s.verbosity = 2 })
		addr := f.set(f.service(), pod{addr: netip.MustParseAddrPort("192.0.2.2:80")})

		eventually(t, "the port refuses", func() bool { return len(f.logged("refusing like its endpoints")) > 0 })
		eventually(t, "it stays so for a whole search", func() bool {
			before := len(f.logged("changed state"))
			time.Sleep(3 * time.Second)
			return len(f.logged("changed state")) == before
		})
		f.wantRefusedAtConnect(addr)
		f.wantMetric("connections_total", 0)
	})
}

// addEmptyLink adds an interface on which no other host answers.
func addEmptyLink(t *testing.T, name, prefix string) {
	near := &netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: name}, PeerName: name + "-peer"}
	if err := netlink.LinkAdd(near); err != nil {
		nettest.CannotRun(t, "this takes the kernel's veth module: "+err.Error())
	}
	far, err := netlink.LinkByName(near.PeerName)
	check(t, err)
	addr, err := netlink.ParseAddr(prefix)
	check(t, err)
	check(t, errors.Join(netlink.AddrAdd(near, addr), netlink.LinkSetUp(near), netlink.LinkSetUp(far)))
}

func TestProbeOfASilentPodGivesItsDescriptorBack(t *testing.T) {
	alone(t, func() {
		f := start(t)
		f.set(f.service(), f.silentPod())
		var first kernelSocket
		eventually(t, "a probe is under way", func() bool {
			sockets := kernelSockets(t)
			i := slices.IndexFunc(sockets, func(s kernelSocket) bool { return s.isProbe })
			if i >= 0 {
				first = sockets[i]
			}
			return i >= 0
		})
		eventually(t, "it has ended", func() bool { return !slices.Contains(kernelSockets(t), first) })
	})
}

// slowProbeRate is what a process gets that starts with lowLimit descriptors.
const slowProbeRate = lowLimit / 32

// startWithSlowProbes returns a Proxy with a port that refuses, and that port's pod. It needs a process of its own.
func startWithSlowProbes(t *testing.T) (*fixture, netip.AddrPort, pod) {
	var limit unix.Rlimit
	check(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: lowLimit, Max: limit.Max}))
	f := start(t)
	p := f.refusingPod()
	addr := f.set(f.service(), p)
	f.wantMetric(failingPorts, 1)
	check(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	return f, addr, p
}

func TestProbesKeepToTheRateThatTheLimitOnDescriptorsAllows(t *testing.T) {
	alone(t, func() {
		f, _, _ := startWithSlowProbes(t)
		var pods []pod
		for range 500 {
			pods = append(pods, f.refusingPod())
		}
		began, before := time.Now(), activeOpens(t)
		f.set(f.service(), pods...)
		eventually(t, "there have been 20 probes", func() bool { return activeOpens(t) >= before+20 })

		probes := activeOpens(t) - before
		if took := time.Since(began); float64(probes) > slowProbeRate*(took.Seconds()+1) {
			t.Errorf("there were %d probes in %s", probes, took)
		}
	})
}

func TestBacklogOfNewPortsDoesNotDelayARecovery(t *testing.T) {
	alone(t, func() {
		const newPorts = 200
		f, addr, returning := startWithSlowProbes(t)
		good := f.pod("good")
		for range newPorts {
			f.put(f.service(), good)
		}
		f.sync()
		nettest.Settle()

		// The first recovery may be owed to a probe that was in line already.
		before := activeOpens(t)
		for range 2 {
			returning = f.run("back", returning)
			f.wantMetric(failingPorts, 0)
			returning.crash()
			f.wantReset(addr)
			f.wantMetric(failingPorts, 1)
		}
		if probes := activeOpens(t) - before; probes > newPorts/2 {
			t.Errorf("the port recovered only after %d probes", probes)
		}
	})
}

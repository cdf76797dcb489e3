package selfcheck

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/events"
	"k8s.io/klog/v2/ktesting"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

func portAt(address netip.AddrPort) localhostproxy.Port {
	return localhostproxy.Port{Socket: localhostproxy.Socket{Address: address, Protocol: v1.ProtocolTCP}}
}

func TestSamplesTakeWholePortNumbersInTurn(t *testing.T) {
	const numbers, rounds = 250, 5
	var ports []localhostproxy.Port
	for number := range uint16(numbers) {
		for _, addr := range []string{"127.0.0.1", "::1"} {
			ports = append(ports, portAt(netip.AddrPortFrom(netip.MustParseAddr(addr), 30000+number)))
		}
	}
	var last uint16
	checks := map[localhostproxy.Socket]int{}
	for range rounds {
		for _, port := range next(ports, &last) {
			checks[port.Socket]++
		}
	}
	for _, port := range ports {
		if got := checks[port.Socket]; got != 2 {
			t.Fatalf("%s was checked %d times in %d rounds, want 2", port.Socket, got, rounds)
		}
	}
}

// fixture is a Checker whose ports' checks end as the test says.
type fixture struct {
	*Checker
	t        *testing.T
	ports    []localhostproxy.Port
	unbound  []localhostproxy.Port
	node     node
	clock    *clocktesting.FakePassiveClock
	recorder *events.FakeRecorder

	mu          sync.Mutex
	arrivals    map[v1.Protocol]localhostproxy.Arrival
	checks      map[v1.Protocol]int
	intercepted []localhostproxy.Socket
	fixes       map[localhostproxy.Socket]string
}

func (f *fixture) Check(_ context.Context, port localhostproxy.Socket) localhostproxy.Arrival {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.checks[port.Protocol]++
	return f.arrivals[port.Protocol]
}

func (f *fixture) SetIntercepted(sockets []localhostproxy.Socket) { f.intercepted = sockets }

func (f *fixture) SetFixesForHeld(fixes map[localhostproxy.Socket]string) { f.fixes = fixes }

func start(t *testing.T, ports ...localhostproxy.Port) *fixture {
	f := &fixture{
		t:        t,
		ports:    ports,
		clock:    clocktesting.NewFakePassiveClock(time.Now()),
		recorder: events.NewFakeRecorder(100),
		arrivals: map[v1.Protocol]localhostproxy.Arrival{},
		checks:   map[v1.Protocol]int{},
	}
	logger, _ := ktesting.NewTestContext(t)
	f.Checker = New(logger, Config{
		Proxy:    f,
		Recorder: f.recorder,
		Ports:    func() []localhostproxy.Port { return slices.Clone(f.ports) },
		Unbound:  func() []localhostproxy.Port { return f.unbound },
	})
	f.Checker.clock = f.clock
	f.inspectNode = func(context.Context) node { return f.node }
	return f
}

// pass has the rounds of so long a time.
func (f *fixture) pass(d time.Duration) {
	for range d / interval {
		f.clock.SetTime(f.clock.Now().Add(interval))
		f.round(f.t.Context())
	}
}

func (f *fixture) wantIntercepted(want int) {
	f.t.Helper()
	if got := sets.New(f.intercepted...).Len(); got != want {
		f.t.Errorf("%d ports are intercepted, want %d", got, want)
	}
}

func TestUndecidedUntilChecksAgree(t *testing.T) {
	f := start(t)
	wantUndecided := func(when string, want bool) {
		t.Helper()
		if got := f.Undecided(); got != want {
			t.Errorf("Undecided is %t %s, want %t", got, when, want)
		}
	}
	f.pass(interval)
	wantUndecided("without a port", false)
	f.ports = append(f.ports, portAt(netip.AddrPortFrom(netip.IPv6Loopback(), 30000)))
	wantUndecided("before the first check", true)
	f.arrivals[v1.ProtocolTCP] = localhostproxy.Arrived
	f.pass(interval)
	wantUndecided("after a check has arrived", false)
	f.arrivals[v1.ProtocolTCP] = localhostproxy.Refused
	f.pass(interval)
	wantUndecided("after one failure", true)
	f.pass(interval)
	wantUndecided("after two failures", false)
	f.wantIntercepted(1)
}

func TestManyFaultsMakeFewEventsOnce(t *testing.T) {
	const faults = 30
	f := start(t)
	for number := range uint16(faults) {
		f.ports = append(f.ports, portAt(netip.AddrPortFrom(netip.IPv6Loopback(), 30000+number)))
	}
	expectRound := func(intercepted int, want map[string]int) {
		t.Helper()
		f.pass(interval)
		reasons := map[string]int{}
		for len(f.recorder.Events) > 0 {
			reasons[strings.Fields(<-f.recorder.Events)[1]]++
		}
		if diff := cmp.Diff(want, reasons); diff != "" {
			t.Errorf("Events (-want +got):\n%s", diff)
		}
		f.wantIntercepted(intercepted)
	}
	f.arrivals[v1.ProtocolTCP] = localhostproxy.Refused
	expectRound(0, map[string]int{})
	expectRound(faults, map[string]int{reasonIntercepted: 11})
	expectRound(faults, map[string]int{})
	f.arrivals[v1.ProtocolTCP] = localhostproxy.Unknown
	expectRound(faults, map[string]int{})
	f.arrivals[v1.ProtocolTCP] = localhostproxy.Arrived
	expectRound(0, map[string]int{localhostproxy.ReasonRecovered: 10})
}

var (
	tcp4 = portAt(netip.MustParseAddrPort("127.0.0.1:30000"))
	udp4 = localhostproxy.Port{Socket: localhostproxy.Socket{Address: tcp4.Address, Protocol: v1.ProtocolUDP}}
)

func TestPodGetsFewDatagramsFromChecksYetTheFaultsEndIsSeenSoon(t *testing.T) {
	for name, mend := range map[string]func(*fixture){
		"kube-proxy's settings change": func(f *fixture) { f.node.takesLoopback = false },
		"a TCP port's fault ends":      func(f *fixture) { f.arrivals[v1.ProtocolTCP] = localhostproxy.Arrived },
		"a client arrives":             func(f *fixture) { f.ports[1].LastDatagram = f.clock.Now().Add(interval / 2) },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, tcp4, udp4)
			f.node = node{routeLocalnet: true, mode: kubeproxyconfig.ProxyModeIPTables, takesLoopback: true}
			f.arrivals[v1.ProtocolTCP], f.arrivals[v1.ProtocolUDP] = localhostproxy.AnsweredElsewhere, localhostproxy.Vanished
			f.pass(55 * time.Minute)
			f.wantIntercepted(2)
			if got := f.checks[v1.ProtocolUDP]; got != 2+5 {
				t.Errorf("%d datagrams were sent, want two at first and then one in ten minutes", got)
			}

			f.arrivals[v1.ProtocolUDP] = localhostproxy.Arrived
			mend(f)
			f.pass(2 * interval)
			if slices.Contains(f.intercepted, udp4.Socket) {
				t.Error("the UDP port is still intercepted")
			}
		})
	}
}

func TestUDPPortWhoseChecksReachNoPodIsCheckedInEveryRound(t *testing.T) {
	f := start(t, udp4)
	f.arrivals[v1.ProtocolUDP] = localhostproxy.Vanished
	f.pass(time.Minute)
	f.wantIntercepted(1)
	f.arrivals[v1.ProtocolUDP] = localhostproxy.Arrived
	f.pass(interval)
	f.wantIntercepted(0)
}

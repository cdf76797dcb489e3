package selfcheck

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/events"
	"k8s.io/klog/v2/ktesting"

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

// bystander is a Proxy at which clients arrive only if it is told so.
type bystander struct {
	arrivals    chan struct{}
	intercepted []localhostproxy.Socket
	busy        bool
}

func (b *bystander) Expect(localhostproxy.Socket) (<-chan struct{}, func()) {
	return b.arrivals, func() {}
}
func (b *bystander) SetIntercepted(sockets []localhostproxy.Socket) { b.intercepted = sockets }
func (b *bystander) Busy(localhostproxy.Socket) bool                { return b.busy }

func TestManyFaultsMakeFewEventsOnce(t *testing.T) {
	const faults = 30
	var ports []localhostproxy.Port
	for range faults {
		other, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = other.Close() })
		ports = append(ports, portAt(netip.MustParseAddrPort(other.Addr().String())))
	}
	logger, ctx := ktesting.NewTestContext(t)
	proxy, recorder := &bystander{arrivals: make(chan struct{})}, events.NewFakeRecorder(2*faults)
	checker := New(logger, Config{Proxy: proxy, Recorder: recorder, Ports: func() []localhostproxy.Port { return ports }})
	expectRound := func(intercepted int, want map[string]int) {
		t.Helper()
		checker.round(ctx)
		reasons := map[string]int{}
		for len(recorder.Events) > 0 {
			reasons[strings.Fields(<-recorder.Events)[1]]++
		}
		if diff := cmp.Diff(want, reasons); diff != "" {
			t.Errorf("Events (-want +got):\n%s", diff)
		}
		if got := sets.New(proxy.intercepted...).Len(); got != intercepted {
			t.Errorf("%d ports are intercepted, want %d", got, intercepted)
		}
	}
	expectRound(0, map[string]int{})
	expectRound(faults, map[string]int{reasonIntercepted: 11})
	expectRound(faults, map[string]int{})
	close(proxy.arrivals)
	expectRound(0, map[string]int{localhostproxy.ReasonRecovered: 10})
}

func TestCheckThatWaitsInAPortsQueueIsNoFailure(t *testing.T) {
	unaccepted, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unaccepted.Close() }()
	port := portAt(netip.MustParseAddrPort(unaccepted.Addr().String()))
	if got := check(t.Context(), &bystander{arrivals: make(chan struct{}), busy: true}, port.Socket); got != unknown {
		t.Errorf("the outcome is %d", got)
	}
}

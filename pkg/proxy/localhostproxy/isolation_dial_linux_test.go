package localhostproxy

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func TestClientThatResetsDuringASlowDialHasNoEndpointBlamed(t *testing.T) {
	f := start(t, neverHolding, func(s *settings) { s.Dial.ParallelDelay, s.Dial.Timeout = time.Hour, 20*time.Hour })
	client := f.dial(f.set(f.service(), f.silentPod()))
	eventuallyEqual(t, "dials under way", 1, f.dialsUnderWay)
	f.advance(time.Hour)
	abort(t, client)
	f.advance(time.Hour)
	f.wantMetric("active_connections", 0)
	wantEqual(t, "clients counted", 0, f.metric("connections_total"))
	wantEqual(t, "failed dials", 0, f.metric("dial_failures_total"))
	f.wantLogged(0, "ERROR")
}

// unroutablePods returns n pods to which the node has no route.
func unroutablePods(n int) []pod {
	pods := make([]pod, n)
	for i := range pods {
		pods[i].addr = netip.AddrPortFrom(netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}), 80)
	}
	return pods
}

// setAmongKnownFailures syncs a Service with a good pod, and n others that a client has found to fail.
func (f *fixture) setAmongKnownFailures(good pod, n int) netip.AddrPort {
	service, first, bad := f.service(), f.pod("first"), unroutablePods(n)
	addr := f.setUnprobed(service, first, bad...)
	first.crash()
	f.wantReset(addr)
	f.wantMetric("dial_failures_total", n+1)
	f.who(f.set(service, append(bad, good)...))
	return addr
}

func TestClientsCostDoesNotGrowWithTheEndpointsKnownToFail(t *testing.T) {
	const endpoints, clients = 1000, 100
	f := start(t, withUDP, withoutParallelDials)
	last := f.pod("last")
	addr := f.setAmongKnownFailures(last, endpoints)
	last.crash()
	udpAddr := f.set(f.service(overUDP), unroutablePods(endpoints)...)
	send(t, f.dialUDP(udpAddr), []byte("lost"))
	f.wantMetric("dial_failures_total protocol=UDP", endpoints)

	// It makes no difference whether the back-offs have ended.
	for _, wait := range []time.Duration{0, 2 * time.Second, time.Hour} {
		f.advance(wait)
		f.baseline = gather(t)
		for range clients {
			// Clients are reset until they and the probes have tried every endpoint again, and then refused.
			if _, err := f.ask(addr); !errors.Is(err, unix.ECONNREFUSED) {
				wantError(t, "a client", err, unix.ECONNRESET)
			}
			send(t, f.dialUDP(udpAddr), []byte("lost"))
		}
		f.wantMetric("connections_total protocol=UDP result=endpoints_failed", clients)
		if dials := f.metric("dial_failures_total"); dials > 20*clients {
			t.Errorf("after %s, %d clients of each protocol made %d dials", wait, clients, dials)
		}
	}
}

func TestOneGoodEndpointAmongAThousandServesEveryClientAtLittleCost(t *testing.T) {
	f := start(t, withoutParallelDials)
	addr := f.setAmongKnownFailures(f.pod("good"), 1000)
	f.baseline = gather(t)
	for range 20 {
		f.advance(2 * time.Second)
		wantEqual(t, "answers", tally{"good": 10}, f.survey(addr, 10))
	}
	if dials := f.metric("dial_failures_total"); dials > 100 {
		t.Errorf("200 clients made %d dials that failed", dials)
	}
}

// stuckDials holds up each dial for one Service, as a connect that takes long would.
type stuckDials struct {
	link.NoFilter
	service        string
	stuck, release chan struct{}
}

func (s stuckDials) PrepareDial(l link.Link, _ int) error {
	if l.Service.Name == s.service {
		s.stuck <- struct{}{}
		<-s.release
	}
	return nil
}

func TestClientThatIsStuckHoldsUpNoOtherClientAndNoSync(t *testing.T) {
	filter := stuckDials{service: "sick", stuck: make(chan struct{}, 2), release: make(chan struct{})}
	f := start(t, func(s *settings) { s.Filter = filter })
	defer close(filter.release)
	a := f.pod("a")
	sick, other := newService(filter.service, nextNodePort()), f.service()
	f.put(other, a)
	f.set(sick, a)
	for range 2 {
		f.dial(f.addr(sick))
		nettest.Await(t, "a dial", filter.stuck)
	}
	wantEqual(t, "answer", "a", f.who(f.addr(other)))
	for _, service := range []*v1.Service{other, sick} {
		f.delete(service)
		nettest.Await(t, "the sync", f.background(f.sync))
		f.wantRefused(f.addr(service))
	}
}

func TestBurstThatOutrunsThePodsWaitsInTheQueue(t *testing.T) {
	alone(t, func() {
		// Under half of these can wait for a dial at once, but all fit once they are connected.
		clients := clientsAboveTheLimit(t, 60)
		f := start(t, neverHolding)
		// The pods accept nothing, so their ends take no descriptor.
		pods := []pod{f.silentPod(), f.silentPod(), f.silentPod()}
		connectAll(t, clients, f.set(f.service(), pods...))
		eventually(t, "the wait is logged", func() bool { return len(f.logged("in the accept queue")) > 0 })
		for _, p := range pods {
			nettest.Unmute(t, p.tcp)
		}
		f.wantMetric("connections_total result=connected", len(clients))
	})
}

func TestTimeInTheQueueCountsTowardsAClientsWait(t *testing.T) {
	alone(t, func() {
		const timeout = 2 * time.Second
		f := start(t, neverHolding, func(s *settings) { s.Dial.ParallelDelay, s.Dial.Timeout = never, timeout })
		addr := f.set(f.service(), f.silentPod())
		resume := f.pause()
		f.dial(addr)
		// The kernel keeps this time.
		time.Sleep(timeout + timeout/10)
		resume()
		eventually(t, "the client is taken", func() bool { return f.metric("active_connections")+f.metric("connections_total") > 0 })
		f.advance(0)
		wantEqual(t, "clients turned away", 1, f.metric("connections_total result=endpoints_failed"))
	})
}

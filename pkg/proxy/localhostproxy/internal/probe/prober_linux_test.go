package probe

import (
	"context"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/flowcontrol"
	testingclock "k8s.io/utils/clock/testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func TestEndpointIsProbedEverySecondHoweverLongItHasFailed(t *testing.T) {
	defer func(usual func() flowcontrol.RateLimiter) { limiter = usual }(limiter)
	limiter = flowcontrol.NewFakeAlwaysRateLimiter
	addr := nettest.FreeAddress(t)
	endpoints := &pool.Pool{}
	endpoints.Update(pool.Route{Preferred: []netip.AddrPort{addr}})
	// This clock stands still, so a probe that is due later never comes.
	clock := testingclock.NewFakeClock(time.Now())
	prober := &Prober{Patience: nettest.Never, Clock: clock, IsOwn: func(link.Socket) bool { return false }}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { prober.Run(ctx, endpoints) })
	defer running.Wait()
	defer cancel()
	awaitCondition := func(want pool.Condition) {
		t.Helper()
		isReached := func(context.Context) (bool, error) { return endpoints.Condition() == want, nil }
		if err := wait.PollUntilContextTimeout(ctx, time.Millisecond, nettest.Patience, true, isReached); err != nil {
			t.Fatalf("the pool is still %+v, want %+v", endpoints.Condition(), want)
		}
	}

	refused := pool.Condition{Verdict: pool.Refused, InDoubt: true}
	awaitCondition(refused)
	for range 10 {
		endpoints.Forget(addr)
		clock.Step(time.Second)
		awaitCondition(refused)
	}

	listener, err := net.Listen("tcp", addr.String())
	nettest.Check(t, err)
	defer func() { _ = listener.Close() }()
	clock.Step(time.Second)
	awaitCondition(pool.Condition{Verdict: pool.Hopeful})
}

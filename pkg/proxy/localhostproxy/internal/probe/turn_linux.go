package probe

import (
	"context"
	"sync"
	"time"

	"k8s.io/client-go/util/flowcontrol"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// maxPerSecond keeps a process whose every port fails at a few hundredths of a core.
	maxPerSecond = 200
	// A probe of a silent endpoint keeps its descriptor for seconds. Where those are few,
	// one probe a second is allowed for each filesPerProbe of them.
	filesPerProbe = 32
	// At the limit, probes go out in batches so far apart. Waking for each one would treble their cost.
	batchGap = 100 * time.Millisecond
)

var limiter = sync.OnceValue(func() flowcontrol.RateLimiter {
	perSecond := min(float32(sock.OpenFilesLimit())/filesPerProbe, maxPerSecond)
	return flowcontrol.NewTokenBucketRateLimiter(perSecond, 1+int(float64(perSecond)*batchGap.Seconds()))
})

// Queue is the probes of one purpose. Only its first waits at the limiter, so the queues
// take turns, and a long one does not hold up the others.
type Queue chan struct{}

// NewQueue returns an empty one.
func NewQueue() Queue {
	return make(Queue, 1)
}

// heads has the first of each Queue, so that they take turns within a batch too.
var heads = NewQueue()

// AwaitTurn returns nil when a probe may start.
func (q Queue) AwaitTurn(ctx context.Context) error {
	return q.inTurn(ctx, func(ctx context.Context) error { return heads.inTurn(ctx, awaitLimiter) })
}

func (q Queue) inTurn(ctx context.Context, wait func(context.Context) error) error {
	select {
	case q <- struct{}{}:
		defer func() { <-q }()
		return wait(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

func awaitLimiter(ctx context.Context) error {
	if limiter().TryAccept() {
		return nil
	}
	select {
	case <-time.After(batchGap):
		return limiter().Wait(ctx)
	case <-ctx.Done():
		return ctx.Err()
	}
}

package probe

import (
	"context"
	"math"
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
	// batchGap is how long probes wait once they have reached the limit. Waking the
	// process for each takes three times the CPU.
	batchGap = 100 * time.Millisecond
)

var limiter = sync.OnceValue(func() flowcontrol.RateLimiter {
	perSecond := min(float32(sock.OpenFilesLimit())/filesPerProbe, maxPerSecond)
	batch := math.Ceil(float64(perSecond) * batchGap.Seconds())
	return flowcontrol.NewTokenBucketRateLimiter(perSecond, int(batch)+1)
})

// firsts is where the first probes of all queues line up.
var firsts = NewQueue()

// Queue is the probes of one purpose. Only its first waits for the limit, so the queues
// take turns, and a long one does not hold up the others.
type Queue chan struct{}

// NewQueue returns an empty one.
func NewQueue() Queue {
	return make(Queue, 1)
}

// AwaitTurn returns nil when a probe may start.
func (q Queue) AwaitTurn(ctx context.Context) error {
	for _, line := range []Queue{q, firsts} {
		select {
		case line <- struct{}{}:
			defer func() { <-line }()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	for ctx.Err() == nil && !limiter().TryAccept() {
		select {
		case <-time.After(batchGap):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

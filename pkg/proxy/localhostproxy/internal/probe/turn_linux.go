package probe

import (
	"context"
	"sync"

	"k8s.io/client-go/util/flowcontrol"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// perSecond keeps a process whose every port fails at a few hundredths of a core.
const perSecond = 200

var limiter = flowcontrol.NewTokenBucketRateLimiter(perSecond, 1)

// open has a value for each probe that is under way. Those of silent endpoints last for
// seconds, and must leave the descriptors to clients.
var open = sync.OnceValue(func() chan struct{} {
	return make(chan struct{}, min(sock.OpenFilesLimit()/16, 1024))
})

// queue is the probes of one purpose. Only its first waits at the limiter, so the queues
// take turns, and a long one does not hold up the others.
type queue chan struct{}

func newQueue() queue {
	return make(queue, 1)
}

// awaitTurn returns when a probe may start. Unless it fails, endTurn must follow.
func (q queue) awaitTurn(ctx context.Context) error {
	select {
	case q <- struct{}{}:
		defer func() { <-q }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := limiter.Wait(ctx); err != nil {
		return err
	}
	select {
	case open() <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func endTurn() {
	<-open()
}

package probe

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func TestQueuesShareOneLimitAndALongOneHoldsUpNoOther(t *testing.T) {
	defer func(usual Queue) { firsts = usual }(firsts)
	synctest.Test(t, func(t *testing.T) {
		// A goroutine counts as waiting only at a channel that the test has made.
		firsts = NewQueue()
		long, short := NewQueue(), NewQueue()
		ctx, cancel := context.WithCancel(t.Context())
		var waiting sync.WaitGroup
		var turns atomic.Int64
		for range 10000 {
			waiting.Go(func() {
				if long.AwaitTurn(ctx) == nil {
					turns.Add(1)
				}
			})
		}
		time.Sleep(10 * time.Second)
		perSecond := min(200, float32(sock.OpenFilesLimit())/32)
		if got, want := float32(turns.Load()), 10*perSecond; got < 0.9*want || got > 1.1*want {
			t.Errorf("%v probes had their turn in ten seconds, want %v", got, want)
		}

		began := time.Now()
		if err := short.AwaitTurn(ctx); err != nil || time.Since(began) > 2*batchGap {
			t.Errorf("a probe of another queue waited for %s, and got error %v", time.Since(began), err)
		}
		cancel()
		waiting.Wait()
	})
}

package probe

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// Rounds start further and further apart, so that a short outage turns clients away
	// for little longer than it lasts.
	firstGap, longestGap = 50 * time.Millisecond, time.Second
	// usualTimeout is how long a probe listens for an answer. A distant pod may need longer than Patience.
	usualTimeout = 2 * time.Second
	// neighbourSearch is how long the kernel asks for a host on its own link before it gives up.
	neighbourSearch = 3 * time.Second
)

// When a process starts, every pool is in doubt. That must not delay a port's recovery.
var doubts, outages = NewQueue(), NewQueue()

// Prober finds out whether a pool's endpoints answer. Every field must be set.
type Prober struct {
	// Patience is how long an endpoint may take before it counts as silent.
	Patience time.Duration
	Clock    clock.WithDelayedExecution
	// IsOwn is true of our own ports, to which no client is sent.
	IsOwn func(link.Socket) bool
}

// Run probes each endpoint in turn, and tells the pool what it finds, until ctx is done.
func (p *Prober) Run(ctx context.Context, endpoints *pool.Pool) {
	var probes sync.WaitGroup
	defer probes.Wait()
	for gap := firstGap; ctx.Err() == nil; gap = min(2*gap, longestGap) {
		nextRound := p.Clock.NewTimer(gap)
		for _, addr := range endpoints.Members() {
			if err := queueFor(endpoints).AwaitTurn(ctx); err != nil {
				break
			}
			probes.Go(func() { p.probe(ctx, endpoints, addr) })
		}
		select {
		case <-nextRound.C():
		case <-ctx.Done():
			nextRound.Stop()
		}
	}
}

func queueFor(endpoints *pool.Pool) Queue {
	if endpoints.Condition().Verdict == pool.Hopeful {
		return doubts
	}
	return outages
}

func (p *Prober) probe(ctx context.Context, endpoints *pool.Pool, addr netip.AddrPort) {
	began := endpoints.Epoch()
	if !endpoints.Condition().InDoubt {
		return
	}
	down := func(cause error) {
		endpoints.Shun(addr, began, p.Clock.Now())
		endpoints.Down(addr, cause, began)
	}
	if p.IsOwn(link.Socket{Address: addr, Protocol: link.TCP}) {
		down(pool.ErrNoEndpoint)
		return
	}

	patience, timeout := p.Patience, usualTimeout
	if errors.Is(endpoints.CauseAt(addr), unix.EHOSTUNREACH) {
		// Its silence until the search for it fails again is no news.
		patience, timeout = patience+neighbourSearch, timeout+neighbourSearch
	}
	silence := p.Clock.AfterFunc(patience, func() { down(sock.ErrSilent) })
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	_, err := sock.Probe(ctx, addr, func(int) error { return nil })
	silence.Stop()
	switch {
	case err == nil:
		endpoints.Recover(addr)
	case errors.Is(err, sock.ErrSilent):
		// That has been told, unless the probe was cut short.
	case sock.IsLocal(err):
		// The endpoint may be back, and only a client's dial can tell.
		endpoints.Forget(addr)
	default:
		down(err)
	}
}

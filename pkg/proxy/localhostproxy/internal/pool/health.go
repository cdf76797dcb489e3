package pool

import (
	"net/netip"
	"time"
)

const (
	// An endpoint that fails waits firstBackoff for a trial, and twice as long after
	// each further failure.
	firstBackoff = time.Second
	maxBackoff   = 30 * time.Second
	// trialGap is the least time between two trials in a tier, unless the first succeeds.
	// So dead endpoints delay two clients a second at most, however many there are.
	trialGap = 500 * time.Millisecond
)

type penalty struct {
	backoff time.Duration
	until   time.Time
}

// Fail notes that an endpoint did not answer. Failures within one back-off count as one.
func (p *Pool) Fail(addr netip.AddrPort, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.tellIfChanged(p.condition())
	if e := p.member(addr); e != nil {
		e.penalise(now)
	}
}

func (e *endpoint) penalise(now time.Time) {
	switch {
	case e.penalty == nil:
		e.penalty = &penalty{backoff: firstBackoff}
		e.tier.working.moveTo(&e.tier.failing, e)
	case now.Before(e.penalty.until):
		return
	default:
		e.penalty.backoff = min(2*e.penalty.backoff, maxBackoff)
	}
	e.penalty.until = now.Add(e.penalty.backoff)
	if e.penalty.until.Before(e.tier.nextTrial) {
		e.tier.nextTrial = e.penalty.until
	}
}

// Recover notes that an endpoint has answered.
func (p *Pool) Recover(addr netip.AddrPort) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.tellIfChanged(p.condition())
	p.failure = nil
	e := p.member(addr)
	if e == nil {
		return
	}
	p.lastAnswered = addr
	p.endOutage()
	if e.penalty != nil {
		e.pardon()
		// The others may be back too.
		e.tier.nextTrial = time.Time{}
	}
}

func (e *endpoint) pardon() {
	e.penalty = nil
	e.tier.failing.moveTo(&e.tier.working, e)
}

// trial returns a failing endpoint whose back-off has ended, if it is time to try one.
func (t *tier) trial(now time.Time, usable Filter) *endpoint {
	if len(t.failing.endpoints) == 0 || now.Before(t.nextTrial) {
		return nil
	}
	soonest := now.Add(maxBackoff)
	e := t.failing.takeFunc(func(e *endpoint) bool {
		if e.penalty.until.Before(soonest) {
			soonest = e.penalty.until
		}
		return !now.Before(e.penalty.until) && usable(e.addr)
	})
	if e == nil {
		t.nextTrial = soonest
		return nil
	}
	t.nextTrial = now.Add(trialGap)
	// A one-way UDP flow never proves an endpoint good, so failures lapse.
	if now.Sub(e.penalty.until) > maxBackoff {
		e.pardon()
	}
	return e
}

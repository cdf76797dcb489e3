package pool

import (
	"net/netip"
	"slices"
	"time"
)

// Filter says whether an endpoint may be picked. It runs under the pool's lock.
type Filter func(netip.AddrPort) bool

// Choice is an endpoint to try. The zero Choice means that there is none.
type Choice struct {
	Address netip.AddrPort
	// Own is set if the client is sticky, and has reached this endpoint before.
	Own bool
	// Failing is set if the endpoint is known to fail.
	Failing bool
}

// Found is false of the zero Choice.
func (c Choice) Found() bool {
	return c.Address.IsValid()
}

func choiceOf(e *endpoint) Choice {
	if e == nil {
		return Choice{}
	}
	return Choice{Address: e.addr, Failing: e.penalty != nil}
}

// tier is a set of equally good endpoints. Those that are known to fail are kept
// apart, so that choosing among the others takes no longer for them.
type tier struct {
	working, failing rotation
	// nextTrial is the earliest time at which a failing endpoint may get a client
	// that has a better choice.
	nextTrial time.Time
}

func (t *tier) size() int {
	return len(t.working.endpoints) + len(t.failing.endpoints)
}

// rotation is endpoints that take turns.
type rotation struct {
	endpoints []*endpoint
	next      int
}

// Pick returns the endpoint that client should try first. A sticky client gets its
// own, however other clients have fared there.
func (p *Pool) Pick(client netip.Addr, now time.Time, usable Filter) Choice {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := p.clients[client]
	confirmed := known.confirmed.holds(now, p.affinity)
	if confirmed && usable(known.confirmed.endpoint) {
		return Choice{Address: known.confirmed.endpoint, Own: true}
	}
	if known.tentative.holds(now, min(holdTime, p.affinity)) {
		e := p.member(known.tentative.endpoint)
		if e != nil && e.penalty == nil && usable(e.addr) {
			return choiceOf(e)
		}
	}

	// A client whose affinity has timed out gets a fresh choice, as it does in the kernel.
	timedOut := known.confirmed.endpoint.IsValid() && !confirmed
	choose := (*rotation).take
	if p.affinity != 0 && !timedOut {
		choose = p.byHash(client)
	}
	e := p.first(now, usable, choose)
	if e != nil {
		known.tentative = pin{e.addr, now}
		p.remember(client, known)
	}
	return choiceOf(e)
}

// chooser returns one of a rotation's usable endpoints, or nil.
type chooser func(*rotation, Filter) *endpoint

func (p *Pool) first(now time.Time, usable Filter, choose chooser) *endpoint {
	for i := range p.tiers {
		if e := p.tiers[i].trial(now, usable); e != nil {
			return e
		}
		if e := choose(&p.tiers[i].working, usable); e != nil {
			return e
		}
	}
	return p.anyFailing(usable)
}

// Next returns the endpoint to try when a client's first does not answer. Those that
// are known to fail come last. It does not change whose turn it is to be picked.
func (p *Pool) Next(client netip.Addr, usable Filter) Choice {
	p.mu.Lock()
	defer p.mu.Unlock()
	choose := (*rotation).peek
	if p.affinity != 0 {
		choose = p.byHash(client)
	}
	for i := range p.tiers {
		if e := choose(&p.tiers[i].working, usable); e != nil {
			return choiceOf(e)
		}
	}
	if e := p.bestHope(usable); e != nil {
		return choiceOf(e)
	}
	return choiceOf(p.anyFailing(usable))
}

// LastAnswered returns the endpoint that was last known to work, if it is usable.
func (p *Pool) LastAnswered(usable Filter) Choice {
	p.mu.Lock()
	defer p.mu.Unlock()
	return choiceOf(p.bestHope(usable))
}

func (p *Pool) bestHope(usable Filter) *endpoint {
	e := p.member(p.lastAnswered)
	if e == nil || !usable(e.addr) {
		return nil
	}
	return e
}

// anyFailing has them take turns, so that clients who each try a few try them all together.
func (p *Pool) anyFailing(usable Filter) *endpoint {
	for i := range p.tiers {
		if e := p.tiers[i].failing.take(usable); e != nil {
			return e
		}
	}
	return nil
}

// take returns the next usable endpoint, or nil, and moves on past it.
func (r *rotation) take(usable Filter) *endpoint {
	return r.takeFunc(func(e *endpoint) bool { return usable(e.addr) })
}

// peek returns what take would.
func (r *rotation) peek(usable Filter) *endpoint {
	unmoved := *r
	return unmoved.take(usable)
}

func (r *rotation) takeFunc(matches func(*endpoint) bool) *endpoint {
	for i := range r.endpoints {
		at := (r.next + i) % len(r.endpoints)
		if matches(r.endpoints[at]) {
			r.next = at + 1
			return r.endpoints[at]
		}
	}
	return nil
}

// moveTo puts e last in the turns of another rotation.
func (r *rotation) moveTo(other *rotation, e *endpoint) {
	from := slices.Index(r.endpoints, e)
	r.endpoints = slices.Delete(r.endpoints, from, from+1)
	if from < r.next {
		r.next--
	}
	to := min(other.next, len(other.endpoints))
	other.endpoints = slices.Insert(other.endpoints, to, e)
	other.next = to + 1
}

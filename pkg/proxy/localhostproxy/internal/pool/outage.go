package pool

import (
	"net/netip"
	"os"
	"slices"
	"time"
)

// Verdict is what a TCP client would meet if it dialled every endpoint itself.
type Verdict uint8

const (
	// Hopeful means that an endpoint answers, or is yet to be tried.
	Hopeful Verdict = iota
	// Refused means that every endpoint refuses, or has no route.
	Refused
	// Silent means that no endpoint answers, and at least one does not even refuse.
	Silent
)

// Condition is what is known of a pool as a whole.
type Condition struct {
	Verdict Verdict
	// InDoubt is set while there are endpoints, and none is known to work.
	InDoubt bool
}

// Epoch counts a pool's answers. An attempt that began in an earlier one proves nothing
// about the present: a busy pod drops some SYNs, and answers others.
type Epoch uint64

// outage is what has been found since any endpoint last answered. An older failure does
// not count, because nobody may have tried that endpoint since.
type outage struct {
	causes map[netip.AddrPort]error
	// silent counts the causes that are timeouts.
	silent int
}

func (o *outage) set(addr netip.AddrPort, cause error) {
	o.forget(addr)
	if o.causes == nil {
		o.causes = map[netip.AddrPort]error{}
	}
	o.causes[addr] = cause
	if os.IsTimeout(cause) {
		o.silent++
	}
}

func (o *outage) forget(addr netip.AddrPort) {
	if os.IsTimeout(o.causes[addr]) {
		o.silent--
	}
	delete(o.causes, addr)
}

// OnChange has changed called whenever a dial or a probe has changed the Condition. That
// runs under the pool's lock. Nil stops the calls.
func (p *Pool) OnChange(changed func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.changed = changed
}

// Condition returns the present one.
func (p *Pool) Condition() Condition {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.condition()
}

func (p *Pool) condition() Condition {
	members := p.tiers[0].size() + p.tiers[1].size()
	switch {
	case members == 0:
		return Condition{}
	case len(p.outage.causes) < members:
		return Condition{Verdict: Hopeful, InDoubt: !p.proven || p.working() == 0}
	case p.outage.silent > 0:
		return Condition{Verdict: Silent, InDoubt: true}
	default:
		return Condition{Verdict: Refused, InDoubt: true}
	}
}

// tellIfChanged needs the lock.
func (p *Pool) tellIfChanged(before Condition) {
	if p.changed != nil && p.condition() != before {
		p.changed()
	}
}

// Epoch is to be asked before an attempt begins.
func (p *Pool) Epoch() Epoch {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.epoch
}

// Doubt notes that a client has not been answered in good time.
func (p *Pool) Doubt(began Epoch) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.tellIfChanged(p.condition())
	if began == p.epoch {
		p.proven = false
	}
}

// Down notes that an endpoint would serve no client. The cause is a timeout if it is silent.
func (p *Pool) Down(addr netip.AddrPort, cause error, began Epoch) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.tellIfChanged(p.condition())
	if began == p.epoch && p.member(addr) != nil {
		p.outage.set(addr, cause)
	}
}

// Shun is Fail for a probe. It never lengthens a back-off, since probes come
// often and cost no client anything.
func (p *Pool) Shun(addr netip.AddrPort, began Epoch, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.tellIfChanged(p.condition())
	e := p.member(addr)
	if e != nil && e.penalty == nil && began == p.epoch {
		e.penalise(now)
	}
}

// Forget undoes Down, for an endpoint that cannot be asked whether it is back.
func (p *Pool) Forget(addr netip.AddrPort) {
	p.mu.Lock()
	defer p.mu.Unlock()
	defer p.tellIfChanged(p.condition())
	p.outage.forget(addr)
}

// CauseAt returns why an endpoint is down, or nil.
func (p *Pool) CauseAt(addr netip.AddrPort) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.outage.causes[addr]
}

// Cause returns why one of the endpoints is down, a silent one if there is any, or nil.
func (p *Pool) Cause() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, cause := range p.outage.causes {
		if p.outage.silent == 0 || os.IsTimeout(cause) {
			return cause
		}
	}
	return nil
}

// Members returns the endpoints that may get new clients, the likeliest to answer first.
func (p *Pool) Members() []netip.AddrPort {
	p.mu.Lock()
	defer p.mu.Unlock()
	var members []netip.AddrPort
	for _, r := range []rotation{p.tiers[0].working, p.tiers[1].working, p.tiers[0].failing, p.tiers[1].failing} {
		for _, e := range r.endpoints {
			members = append(members, e.addr)
		}
	}
	if i := slices.Index(members, p.lastAnswered); i > 0 {
		members[0], members[i] = members[i], members[0]
	}
	return members
}

// endOutage follows an answer. It needs the lock.
func (p *Pool) endOutage() {
	p.proven = true
	p.epoch++
	p.outage = outage{}
}

// keepToMembers drops what is known of endpoints that get no new clients any more. It needs the lock.
func (p *Pool) keepToMembers() {
	if p.member(p.lastAnswered) == nil {
		p.proven = false
	}
	for addr := range p.outage.causes {
		if p.member(addr) == nil {
			p.outage.forget(addr)
		}
	}
}

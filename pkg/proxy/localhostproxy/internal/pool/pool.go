// Package pool chooses among a Service port's endpoints. A [Pool] owns their
// order, their health and its clients' affinity. It touches no socket, is told
// the time, and is safe for concurrent use.
package pool

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// ErrNoEndpoint is why a client is turned away when nothing can be picked.
var ErrNoEndpoint = errors.New("there is no endpoint that may be dialled")

// Route says which endpoints a pool may use, and how.
type Route struct {
	// Preferred is used in the order given.
	Preferred []netip.AddrPort
	// Fallback is used when every preferred endpoint fails, or there is none.
	Fallback []netip.AddrPort
	// Others has the Service port's other endpoints, each with its condition "serving".
	// They get no new client, but may have old ones.
	Others map[netip.AddrPort]bool
	// Affinity is how long a client stays with its endpoint. Zero means not at all.
	Affinity time.Duration
}

// Empty reports whether r has no endpoint for a new client.
func (r Route) Empty() bool {
	return len(r.Preferred)+len(r.Fallback) == 0
}

// Pool is empty until its first Update.
type Pool struct {
	Service link.Service
	// Node makes the first choice for a sticky client differ between nodes.
	Node string

	// mu guards the fields below.
	mu sync.Mutex
	// endpoints has all that the Service port lists, sorted by address. The tiers point into it.
	endpoints []endpoint
	// tiers holds the preferred endpoints, then the fallback.
	tiers    [2]tier
	affinity time.Duration
	clients  map[netip.Addr]pins
	// lastAnswered is the endpoint that was last known to work.
	lastAnswered netip.AddrPort
	// proven is set until there is reason to doubt that it does.
	proven  bool
	epoch   Epoch
	outage  outage
	changed func()
	// failure is why the last UDP client reached no endpoint, or nil.
	failure  error
	failedAt time.Time
}

type endpoint struct {
	addr netip.AddrPort
	// tier is nil if the endpoint gets no new client.
	tier *tier
	// serving is Kubernetes' condition of that name.
	serving bool
	// penalty is nil unless the endpoint is known to fail.
	penalty *penalty
}

// Update replaces the endpoints. Those that stay keep their health and clients.
func (p *Pool) Update(r Route) {
	p.mu.Lock()
	defer p.mu.Unlock()
	members := [...][]netip.AddrPort{r.Preferred, r.Fallback}
	endpoints := make([]endpoint, 0, len(r.Preferred)+len(r.Fallback)+len(r.Others))
	for i, addrs := range members {
		for _, addr := range addrs {
			e := endpoint{addr: addr, tier: &p.tiers[i], serving: true}
			known := p.member(addr)
			if known != nil {
				e.penalty = known.penalty
			}
			if known == nil {
				p.failure = nil
			}
			endpoints = append(endpoints, e)
		}
	}
	for addr, serving := range r.Others {
		endpoints = append(endpoints, endpoint{addr: addr, serving: serving})
	}
	slices.SortFunc(endpoints, func(a, b endpoint) int { return a.addr.Compare(b.addr) })
	p.endpoints = slices.CompactFunc(endpoints, func(a, b endpoint) bool { return a.addr == b.addr })

	for i, addrs := range members {
		p.fill(&p.tiers[i], addrs)
	}
	p.affinity = r.Affinity
	maps.DeleteFunc(p.clients, func(_ netip.Addr, known pins) bool {
		pinned := known.confirmed.endpoint
		return p.affinity == 0 || pinned.IsValid() && p.member(pinned) == nil
	})
	p.keepToMembers()
}

// fill keeps the places in the rotations, so that a sync does not favour the first endpoint.
func (p *Pool) fill(t *tier, addrs []netip.AddrPort) {
	t.working.endpoints = make([]*endpoint, 0, len(addrs))
	t.failing.endpoints = nil
	// Two addresses that are spelled differently can be the same.
	for _, addr := range slices.Compact(slices.Clone(addrs)) {
		e := p.find(addr)
		if e.penalty == nil {
			t.working.endpoints = append(t.working.endpoints, e)
		} else {
			t.failing.endpoints = append(t.failing.endpoints, e)
		}
	}
}

// find returns nil unless the Service port lists addr.
func (p *Pool) find(addr netip.AddrPort) *endpoint {
	i, found := slices.BinarySearchFunc(p.endpoints, addr, func(e endpoint, addr netip.AddrPort) int {
		return e.addr.Compare(addr)
	})
	if !found {
		return nil
	}
	return &p.endpoints[i]
}

// member returns nil unless addr may get new clients.
func (p *Pool) member(addr netip.AddrPort) *endpoint {
	e := p.find(addr)
	if e == nil || e.tier == nil {
		return nil
	}
	return e
}

// Lists reports whether the Service port has an endpoint at addr, in whatever condition.
func (p *Pool) Lists(addr netip.AddrPort) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.find(addr) != nil
}

// Keeps reports whether the clients of the endpoint at addr may stay, even if it gets no new ones.
func (p *Pool) Keeps(addr netip.AddrPort) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	e := p.find(addr)
	return e != nil && e.serving
}

// Working counts the endpoints that may get new clients, and are not known to fail.
func (p *Pool) Working() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.working()
}

func (p *Pool) working() int {
	return len(p.tiers[0].working.endpoints) + len(p.tiers[1].working.endpoints)
}

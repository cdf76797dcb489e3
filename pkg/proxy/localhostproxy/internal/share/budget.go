package share

import (
	"errors"
	"math/bits"
	"sync"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// ErrMemoryLimit says that a Service port has no spare memory.
var ErrMemoryLimit = errors.New("too little of the memory for streams is left")

// Budget divides the memory for streams among Service ports. One port alone may spend a
// fifth of it on large buffers, which its busy streams share evenly. With small buffers it
// may reach eight ninths, and then gets no new clients. Each further port gets the same
// parts of what is left. It is safe for concurrent use.
type Budget struct {
	// mu guards the fields below, and every Claim.
	mu          sync.Mutex
	limit, used int
	// spenders has no entry for a Service port that uses nothing.
	spenders map[link.Service]spender
}

type spender struct {
	used, claims int
}

// Claim is the part of a Budget for one direction of a busy stream. It starts with only its Service set.
type Claim struct {
	Service link.Service
	// It counts as the larger of these: buffers that shrink do not lose what they hold.
	allowed, held int
}

func (c *Claim) size() int {
	return max(c.allowed, c.held)
}

// NewBudget returns one of so many bytes.
func NewBudget(limit int) *Budget {
	return &Budget{limit: limit, spenders: map[link.Service]spender{}}
}

// SetLimit changes the size of the Budget.
func (b *Budget) SetLimit(limit int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limit = limit
}

// Use returns how many bytes are spoken for, and of how many.
func (b *Budget) Use() (used, limit int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used, b.limit
}

// Spare returns how many more bytes a Service port may use. It gets no new client without any.
func (b *Budget) Spare(service link.Service) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.limit - b.used - b.spenders[service].used/8
}

// Add notes bytes that a Service port has taken without a Claim, or if negative has given back.
func (b *Budget) Add(service link.Service, bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.add(service, spender{used: bytes})
}

// Allow returns how many bytes a stream may hold from now on: what it wants if its Service has
// room, and least in any case. least must be above 0.
func (b *Budget) Allow(c *Claim, least, wanted int) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.allowed == 0 {
		b.add(c.Service, spender{claims: 1})
	}
	s := b.spenders[c.Service]
	forLargeBuffers := b.forLargeBuffers(s)
	evenShare := forLargeBuffers / s.claims
	unspent := forLargeBuffers - (s.used - c.size())
	room := min(evenShare, unspent)
	if room < wanted {
		// In steps, so that buffers are not resized whenever another stream comes or goes.
		wanted = powerOfTwoBelow(room)
	}
	b.resize(c, max(wanted, least), c.held)
	return c.allowed
}

// HasLargeBuffers reports whether a Service port has yet to spend what it may on those.
func (b *Budget) HasLargeBuffers(service link.Service) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.spenders[service]
	return s.used < b.forLargeBuffers(s)
}

func (b *Budget) forLargeBuffers(s spender) int {
	return (b.limit - b.used + s.used) / 5
}

// Hold notes how many bytes a stream was found to hold.
func (b *Budget) Hold(c *Claim, held int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.resize(c, c.allowed, held)
}

// Release ends a Claim, until the next Allow.
func (b *Budget) Release(c *Claim) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.allowed != 0 {
		b.add(c.Service, spender{claims: -1})
	}
	b.resize(c, 0, 0)
}

func (b *Budget) resize(c *Claim, allowed, held int) {
	before := c.size()
	c.allowed, c.held = allowed, held
	if c.size() != before {
		b.add(c.Service, spender{used: c.size() - before})
	}
}

func (b *Budget) add(service link.Service, change spender) {
	b.used += change.used
	s := b.spenders[service]
	s.used += change.used
	s.claims += change.claims
	if s == (spender{}) {
		delete(b.spenders, service)
	} else {
		b.spenders[service] = s
	}
}

// powerOfTwoBelow returns the largest that is no more than n, or 0.
func powerOfTwoBelow(n int) int {
	if n < 1 {
		return 0
	}
	return 1 << (bits.Len(uint(n)) - 1)
}

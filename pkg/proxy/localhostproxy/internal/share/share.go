// Package share keeps one Service port from taking all of something that every
// Service needs. A Ledger owns only its counts, and is safe for concurrent use.
package share

import (
	"sync"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// Ledger counts what each Service port has taken. The zero Ledger is empty.
type Ledger struct {
	// mu guards accounts, which has no entry for a Service port that has taken nothing.
	mu       sync.Mutex
	accounts map[link.Service]account
}

// Amount is a number of things, such as descriptors.
type Amount struct {
	// InUse carry traffic, and Waiting are for clients that have no endpoint yet.
	InUse, Waiting int
}

type account struct {
	Amount
	// eased is closed when Waiting next falls. It is nil unless somebody has asked.
	eased chan struct{}
}

// Add notes what a Service port has taken, or if negative has given back.
func (l *Ledger) Add(service link.Service, change Amount) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[service]
	a.InUse += change.InUse
	a.Waiting += change.Waiting
	if change.Waiting < 0 && a.eased != nil {
		close(a.eased)
		a.eased = nil
	}
	if a.Amount == (Amount{}) {
		delete(l.accounts, service)
		return
	}
	if l.accounts == nil {
		l.accounts = map[link.Service]account{}
	}
	l.accounts[service] = a
}

// Admits reports whether a Service port may use one more of the free ones. The more
// it uses, the more it must leave to the others: one port alone can use eight ninths,
// and each further one the same part of what is left.
func (l *Ledger) Admits(service link.Service, free int) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.accounts[service].spare(free) > 0
}

// Crowded returns nil if a Service port may have one more waiting, which it may while those take
// under a quarter, and are fewer than most. Otherwise the channel is closed when there are fewer.
func (l *Ledger) Crowded(service link.Service, free, most int) <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[service]
	if a.Waiting == 0 || a.Waiting < min(a.spare(free)/4, most) {
		return nil
	}
	if a.eased == nil {
		a.eased = make(chan struct{})
		l.accounts[service] = a
	}
	return a.eased
}

// spare is what the account need not leave to the others.
func (a account) spare(free int) int {
	return free - a.InUse/8
}

package pool

import (
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
)

const (
	// failureLapse is how long a failure is reported of a Service that nobody uses.
	failureLapse = time.Minute
	// rejectionGap is longer than the second that a host lets pass between two ICMP errors.
	rejectionGap = 2 * time.Second
)

// GiveUp notes that a UDP client has reached no endpoint.
func (p *Pool) GiveUp(cause error, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failure, p.failedAt = cause, now
}

// Failure returns the cause of the last GiveUp, unless an endpoint has answered or arrived
// since, or that was long ago. Many UDP servers never answer, so it also ends with
// a later datagram that was not rejected.
func (p *Pool) Failure(now, lastSent time.Time) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Sub(p.failedAt) > failureLapse || lastSent.Sub(p.failedAt) > rejectionGap {
		return nil
	}
	return p.failure
}

// Size counts the endpoints that may get new clients.
func (p *Pool) Size() (preferred, fallback int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.tiers[0].size(), p.tiers[1].size()
}

// ExportPins returns the clients' affinity.
func (p *Pool) ExportPins(now time.Time) []snapshot.Pin {
	p.mu.Lock()
	defer p.mu.Unlock()
	var pins []snapshot.Pin
	for client, known := range p.clients {
		if pin := known.confirmed; pin.endpoint.IsValid() {
			pins = append(pins, snapshot.Pin{Client: client, Endpoint: pin.endpoint, Idle: now.Sub(pin.since)})
		}
	}
	return pins
}

// ImportPins undoes ExportPins.
func (p *Pool) ImportPins(pins []snapshot.Pin, now time.Time) {
	for _, pin := range pins {
		p.Stick(pin.Client, pin.Endpoint, now.Add(-pin.Idle))
	}
}

// ExportHealth returns what is known of the pool as a whole.
func (p *Pool) ExportHealth() snapshot.Health {
	p.mu.Lock()
	defer p.mu.Unlock()
	var health snapshot.Health
	if !p.condition().InDoubt {
		health.Working = p.lastAnswered
		return health
	}
	for addr, cause := range p.outage.causes {
		// A cause that is not the kernel's is found again at once.
		if errno, ok := errors.AsType[syscall.Errno](cause); ok {
			health.Down = append(health.Down, snapshot.Down{Endpoint: addr, Errno: errno})
		}
	}
	return health
}

// ImportHealth undoes ExportHealth.
func (p *Pool) ImportHealth(health snapshot.Health, now time.Time) {
	p.Recover(health.Working)
	epoch := p.Epoch()
	for _, down := range health.Down {
		p.Shun(down.Endpoint, epoch, now)
		p.Down(down.Endpoint, os.NewSyscallError("connect", down.Errno), epoch)
	}
}

package pool

import (
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
)

// failureLapse outlasts the kubelet's longest wait between two pulls.
const failureLapse = 10 * time.Minute

// Failure returns the cause of the last GiveUp, unless an endpoint has answered or
// arrived since, or that was long ago.
func (p *Pool) Failure(now time.Time) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if now.Sub(p.failedAt) > failureLapse {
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

func (t *tier) size() int {
	return len(t.working.endpoints) + len(t.failing.endpoints)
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

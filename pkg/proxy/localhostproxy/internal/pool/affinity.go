package pool

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"net/netip"
	"slices"
	"time"
)

const (
	// holdTime is how long a client's other connections follow one that is
	// still being made.
	holdTime = time.Second
	// maxPins caps the clients remembered. On loopback there is nearly always one.
	maxPins = 1024
)

// pin ties a client to an endpoint. It has no expiry of its own, because the
// Service's timeout can change.
type pin struct {
	endpoint netip.AddrPort
	since    time.Time
}

func (p pin) holds(now time.Time, timeout time.Duration) bool {
	return p.endpoint.IsValid() && now.Sub(p.since) < timeout
}

// pins is a client's affinity. Only a success sets confirmed. tentative keeps
// parallel connections together until then.
type pins struct {
	confirmed, tentative pin
}

// Stick starts or renews client's affinity to an endpoint.
func (p *Pool) Stick(client netip.Addr, endpoint netip.AddrPort, now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	// A slow dial can end after the endpoint has left and the client has found another.
	if p.member(endpoint) != nil {
		p.remember(client, pins{confirmed: pin{endpoint, now}})
	}
}

// Unstick ends client's affinity to an endpoint, if it has that.
func (p *Pool) Unstick(client netip.Addr, endpoint netip.AddrPort) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.clients[client].confirmed.endpoint == endpoint {
		delete(p.clients, client)
	}
}

func (p *Pool) remember(client netip.Addr, known pins) {
	if p.affinity == 0 {
		return
	}
	if p.clients == nil {
		p.clients = map[netip.Addr]pins{}
	}
	_, remembered := p.clients[client]
	if !remembered && len(p.clients) >= maxPins {
		longestIdle := slices.MinFunc(slices.Collect(maps.Keys(p.clients)), func(a, b netip.Addr) int {
			return p.clients[a].confirmed.since.Compare(p.clients[b].confirmed.since)
		})
		delete(p.clients, longestIdle)
	}
	p.clients[client] = known
}

// byHash chooses the endpoint that hashes highest with the node and the client. So a
// new process makes the same choice, and another node or client makes its own.
// Changing the hash would move clients at an upgrade.
func (p *Pool) byHash(client netip.Addr) chooser {
	prefix := client.AppendTo([]byte(p.Node + " "))
	prefix = append(prefix, ' ')
	return func(r *rotation, usable Filter) (best *endpoint) {
		var highest uint64
		for _, e := range r.endpoints {
			sum := sha256.Sum256(e.addr.AppendTo(prefix))
			hash := binary.BigEndian.Uint64(sum[:])
			if hash >= highest && usable(e.addr) {
				best, highest = e, hash
			}
		}
		return best
	}
}

package ports

import (
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Ports returns the Socket, State and Cause of every port of the plan.
func (t *Table) Ports() map[link.Socket]Port {
	t.mu.RLock()
	defer t.mu.RUnlock()
	ports := make(map[link.Socket]Port, len(t.ports))
	for socket, p := range t.ports {
		ports[socket] = Port{Socket: socket, State: p.State, Cause: p.Cause}
	}
	return ports
}

// Doubt has the endpoints of a TCP port probed, until one answers.
func (t *Table) Doubt(socket link.Socket) {
	t.changing.Lock()
	defer t.changing.Unlock()
	if p := t.ports[socket]; p != nil {
		p.target.Pool.Doubt(p.target.Pool.Epoch())
	}
}

// LastDatagrams returns when each UDP port last had traffic.
func (t *Table) LastDatagrams() map[link.Socket]time.Time {
	return t.udp.LastUsed()
}

// Links returns those of the open connections and flows.
func (t *Table) Links() map[link.Protocol][]link.Link {
	return map[link.Protocol][]link.Link{link.TCP: t.tcp.Links(), link.UDP: t.udp.Links()}
}

// Inspection is what a port does at one moment.
type Inspection struct {
	Accepting bool
	// Busy is set while clients wait in its queue.
	Busy bool
	// Changes differs between two inspections if the port's state has changed meanwhile.
	Changes uint64
	// Accepted counts its TCP clients.
	Accepted uint64
}

// Inspect waits for a change that is under way.
func (t *Table) Inspect(socket link.Socket) Inspection {
	t.changing.Lock()
	defer t.changing.Unlock()
	p := t.ports[socket]
	if p == nil || p.State != Accepting {
		return Inspection{}
	}
	return Inspection{Accepting: true, Busy: p.bound.Busy(), Changes: p.changes, Accepted: p.bound.Accepted.Load()}
}

// Export describes all that a paused Table holds, and keeps it. Recall or Relinquish must follow.
func (t *Table) Export() *snapshot.Snapshot {
	s := &snapshot.Snapshot{}
	t.tcp.Export(s)
	t.udp.Export(s)
	now := t.options.Clock.Now()
	for _, p := range t.ports {
		if p.bound == nil {
			continue
		}
		// A release that never holds would leave the socket deaf. This cannot fail where holding did not.
		_ = p.hold(false)
		s.Ports = append(s.Ports, snapshot.Port{
			FD:       p.bound.FD,
			Address:  p.Socket.Address,
			Protocol: p.Socket.Protocol,
			Service:  snapshot.Service(p.Service),
			Refusing: !p.listening,
			// Each of a pool's ports has its pins, because the successor may want just one.
			Pins:   p.target.Pool.ExportPins(now),
			Health: p.target.Pool.ExportHealth(),
		})
	}
	return s
}

// StopRefusing makes the TCP ports of a paused Table listen. Nothing takes their clients.
func (t *Table) StopRefusing() {
	for _, p := range t.ports {
		if p.refusesTCP() {
			// If this fails, the socket is passed on as it was.
			_ = p.bound.Reopen()
		}
	}
}

func (p *port) refusesTCP() bool {
	return p.bound != nil && p.Socket.Protocol == link.TCP && !p.listening
}

// Recall ends a pause after an Export that nobody has taken over.
func (t *Table) Recall() {
	defer t.Resume()
	for _, p := range t.ports {
		// If this fails, clients wait for a dial in place of a handshake.
		_ = p.hold(p.State == Holding)
		if p.refusesTCP() {
			// The socket stops listening even if there is an error.
			_ = p.bound.Refuse()
		}
	}
}

// Relinquish ends a pause by closing every descriptor in a way that no peer notices.
func (t *Table) Relinquish() {
	defer t.Resume()
	t.tcp.Relinquish()
	t.udp.Close()
	for _, p := range t.ports {
		if p.bound != nil {
			t.withdraw(p)
			t.stopMirroring(p)
			p.bound.Close()
			p.bound = nil
		}
		t.remove(p)
	}
}

// Import takes over the sockets of a snapshot. It closes the ports that the plan does not ask for.
func (t *Table) Import(s *snapshot.Snapshot) {
	t.changing.Lock()
	defer t.changing.Unlock()
	// No datagram may be read before its flow is here.
	t.udp.Pause()
	defer t.udp.Resume()
	t.tcp.Import(s, t.poolOf)
	for _, inherited := range s.Ports {
		t.inherit(inherited)
	}
	t.udp.Import(s.Flows)
	t.startProbes()
}

// Agrees reports whether the plan has a port do what it did in the process that it comes from.
func (t *Table) Agrees(inherited snapshot.Port) bool {
	t.changing.Lock()
	defer t.changing.Unlock()
	p := t.ports[link.Socket{Address: inherited.Address, Protocol: inherited.Protocol}]
	hadEndpoints := !inherited.Refusing || len(inherited.Health.Down) > 0
	return p != nil && p.Service == link.Service(inherited.Service) && p.target.HasEndpoints == hadEndpoints
}

// inherit gives a port its socket, in the state that the plan asks for.
func (t *Table) inherit(inherited snapshot.Port) {
	p := t.ports[link.Socket{Address: inherited.Address, Protocol: inherited.Protocol}]
	if p == nil || p.bound != nil {
		sock.DiscardPort(inherited.FD)
		return
	}
	if p.Service == link.Service(inherited.Service) {
		now := t.options.Clock.Now()
		p.target.Pool.ImportPins(inherited.Pins, now)
		p.target.Pool.ImportHealth(inherited.Health, now)
	}
	bound, err := sock.InheritPort(inherited.FD, p.Socket, t.options.Filter)
	if err != nil {
		t.fail(p, err)
		return
	}
	t.adopt(p, bound, !inherited.Refusing)
}

// poolOf returns an empty one unless a TCP client's port still leads to its Service.
func (t *Table) poolOf(l link.Link) *pool.Pool {
	p := t.ports[link.Socket{Address: l.Port, Protocol: link.TCP}]
	if p == nil || p.Service != l.Service {
		return &pool.Pool{}
	}
	return p.target.Pool
}

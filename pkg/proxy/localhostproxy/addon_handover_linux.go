package localhostproxy

import (
	"slices"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
)

// Pause stops all traffic, and describes all that the Addon holds. Clients wait meanwhile,
// and lose nothing. The descriptors stay the Addon's. Resume or Relinquish must follow.
func (a *Addon) Pause() Snapshot {
	a.Settle(true)
	a.table.Pause()
	exported := a.table.Export()
	data, descriptors := exported.Encode()
	return Snapshot{
		Data:        data,
		Descriptors: descriptors,
		Refusing:    slices.ContainsFunc(exported.Ports, refusesTCP),
	}
}

func refusesTCP(p snapshot.Port) bool {
	return p.Refusing && p.Protocol == link.TCP
}

// StopRefusing makes every TCP port of a paused Addon listen, until Resume. It is for a
// successor that would shut down a socket that refuses already, which spoils it.
func (a *Addon) StopRefusing() {
	a.table.StopRefusing()
}

// Resume carries on from where Pause stopped.
func (a *Addon) Resume() {
	a.table.Recall()
}

// Relinquish is for a paused Addon whose sockets another has taken over. It closes its
// descriptors in a way that no peer notices, and opens no port again.
func (a *Addon) Relinquish() {
	a.table.Relinquish()
	a.release()
}

// Prepare checks a Snapshot, and touches none of its descriptors. Then takeOver, which
// cannot fail, makes those the Addon's and carries on. It closes the ports that the last
// sync did not ask for, and keeps their TCP connections.
//
// current says whether that sync can be trusted. If not, a port that it would close, refuse
// or lead to another Service than before is left to [Addon.Settle].
func (a *Addon) Prepare(s Snapshot) (takeOver func(current bool), err error) {
	decoded, err := snapshot.Decode(s.Data, s.Descriptors)
	if err != nil {
		return nil, err
	}
	return func(current bool) {
		a.syncMu.Lock()
		defer a.syncMu.Unlock()
		decoded.Ports = a.keepDisputed(decoded.Ports, current)
		a.table.Import(decoded)
	}, nil
}

// Settle takes up the ports that a take-over has left: all of them if the last sync can be
// trusted, and otherwise those that it agrees with. It returns how many are left. Their clients
// wait in their queues meanwhile, or are refused if they were before.
func (a *Addon) Settle(current bool) (left int) {
	a.syncMu.Lock()
	defer a.syncMu.Unlock()
	ports := a.disputed
	a.disputed = nil
	if settled := a.keepDisputed(ports, current); len(settled) > 0 {
		a.table.Import(&snapshot.Snapshot{Ports: settled})
	}
	return len(a.disputed)
}

// keepDisputed returns the others.
func (a *Addon) keepDisputed(ports []snapshot.Port, current bool) (settled []snapshot.Port) {
	for _, port := range ports {
		if current || a.table.Agrees(port) {
			settled = append(settled, port)
		} else {
			a.disputed = append(a.disputed, port)
		}
	}
	return settled
}

package ports

import (
	"context"
	"slices"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
)

// mirror is the bound TCP ports that lead to one pool. Our kernel completes a client's
// handshake before any pod has answered, so they must do what the pool's endpoints do.
type mirror struct {
	ports []*port
	// stopProbes is nil unless the pool is being probed.
	stopProbes context.CancelFunc
}

// startMirroring has a port that has just got its socket or its target reviewed from now on.
// The change must end with startProbes.
func (t *Table) startMirroring(p *port) {
	if p.Socket.Protocol != link.TCP {
		return
	}
	endpoints := p.target.Pool
	m := t.mirrors[endpoints]
	if m == nil {
		m = &mirror{}
		t.mirrors[endpoints] = m
		endpoints.OnChange(func() { t.ReviewSoon(endpoints) })
	}
	m.ports = append(m.ports, p)
}

// startProbes ends a change. In the middle of one, a probe could take a new port for a pod that answers.
func (t *Table) startProbes() {
	for endpoints, m := range t.mirrors {
		t.probeIfInDoubt(endpoints, m)
	}
}

// stopMirroring undoes startMirroring, if that was done.
func (t *Table) stopMirroring(p *port) {
	endpoints := p.target.Pool
	m := t.mirrors[endpoints]
	if m == nil {
		return
	}
	m.ports = slices.DeleteFunc(m.ports, func(other *port) bool { return other == p })
	if len(m.ports) == 0 {
		delete(t.mirrors, endpoints)
		endpoints.OnChange(nil)
		t.probeIfInDoubt(endpoints, m)
	}
}

// Review returns once the ports that lead to these pools mirror them.
func (t *Table) Review(pools ...*pool.Pool) {
	t.changing.Lock()
	defer t.changing.Unlock()
	for _, endpoints := range pools {
		m := t.mirrors[endpoints]
		if m == nil {
			continue
		}
		for _, p := range slices.Clone(m.ports) {
			t.follow(p)
		}
		t.probeIfInDoubt(endpoints, m)
	}
}

// ReviewSoon is Review for a caller that a change may be waiting for. The channel is closed when it is done.
func (t *Table) ReviewSoon(endpoints *pool.Pool) <-chan struct{} {
	done := make(chan struct{})
	t.background.Go(func() {
		defer close(done)
		t.Review(endpoints)
	})
	return done
}

// probeIfInDoubt starts or stops a pool's probes.
func (t *Table) probeIfInDoubt(endpoints *pool.Pool, m *mirror) {
	needed := len(m.ports) > 0 && endpoints.Condition().InDoubt
	switch {
	case needed && m.stopProbes == nil:
		ctx, cancel := context.WithCancel(context.Background())
		m.stopProbes = cancel
		t.background.Go(func() { t.prober.Run(ctx, endpoints) })
	case !needed && m.stopProbes != nil:
		m.stopProbes()
		m.stopProbes = nil
	}
}

func (p *port) hold(on bool) error {
	if p.holding == on {
		return nil
	}
	p.holding = on
	return p.bound.Hold(on)
}

package redirect

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// restFactor is how many times as long as reading the ports took, a change of state then waits.
// Thousands of ports whose pods fail change their state one by one.
const restFactor = 50

// Synced has Run read the ports at once, because one may now lead to another Service. It does not block.
func (r *Redirector) Synced() {
	signal(r.synced)
}

// Changed has Run read the ports soon, because one may have changed its state. It does not block.
func (r *Redirector) Changed() {
	signal(r.changed)
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (r *Redirector) followChanges(ctx context.Context) {
	const longestRest = 500 * time.Millisecond
	for ctx.Err() == nil {
		began := time.Now()
		r.follow()
		r.awaitChange(ctx, min(restFactor*time.Since(began), longestRest))
	}
}

// awaitChange returns after a sync, or after both the rest and a change of state.
func (r *Redirector) awaitChange(ctx context.Context, rest time.Duration) {
	rested := time.After(rest)
	var changed <-chan struct{}
	for {
		select {
		case <-rested:
			changed = r.changed
		case <-changed:
			return
		case <-r.synced:
			return
		case <-ctx.Done():
			return
		}
	}
}

// follow brings the targets in step with the ports.
func (r *Redirector) follow() {
	r.following.Lock()
	defer r.following.Unlock()
	ports := r.proxy.Ports()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.kernel == nil || r.closed {
		return
	}
	targets := make(map[netip.AddrPort]*target, len(r.targets))
	for _, port := range ports {
		if !isWorthChecking(port) {
			continue
		}
		t := r.targets[port.Address]
		if t == nil || t.route.ClusterIP != port.ClusterIP {
			t = newTarget(port.Address, port.ClusterIP, time.Now())
			r.due.Add(port.Address)
		}
		t.held = port.State == localhostproxy.Serving
		targets[port.Address] = t
	}
	for socket, t := range r.targets {
		if targets[socket] != t {
			t.drop()
		}
		r.apply(t)
	}
	r.targets = targets
}

// isWorthChecking includes a port that a predecessor still holds, which may hand over no routes.
func isWorthChecking(port localhostproxy.Port) bool {
	return isTCPOnLoopback(port) && port.ClusterIP.IsValid() &&
		(port.State == localhostproxy.Serving || port.State == localhostproxy.BindFailed)
}

// apply gives the hook the route that a target should have, or none.
func (r *Redirector) apply(t *target) {
	wanted, wasRouted := t.wantedRoute(), t.isRouted()
	if wanted == t.installed {
		return
	}
	if wanted != (route{}) {
		if err := r.kernel.put(wanted); err != nil {
			t.failure = fmt.Errorf("the hook does not take its route: %w", err)
			wanted = route{}
		}
	}
	t.installed = wanted
	socket := t.route.Socket
	switch {
	case t.isRouted() == wasRouted:
		return
	case wasRouted:
		r.kernel.remove(socket)
		meter(socket.Addr(), -1)
	default:
		meter(socket.Addr(), 1)
	}
	r.logger.V(2).Info("Changed where the kernel sends a port's clients",
		"socket", socket, "redirected", t.isRouted(), "clusterIP", t.route.ClusterIP, "err", t.failure)
}

// checkDue makes checks until the queue is shut down.
func (r *Redirector) checkDue(ctx context.Context) {
	for {
		socket, shutDown := r.due.Get()
		if shutDown {
			return
		}
		r.check(ctx, socket)
		r.due.Done(socket)
	}
}

func (r *Redirector) check(ctx context.Context, socket netip.AddrPort) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r.mu.Lock()
	t := r.targets[socket]
	if t == nil || ctx.Err() != nil {
		r.mu.Unlock()
		return
	}
	t.cancelCheck = cancel
	clusterIP := t.route.ClusterIP
	r.mu.Unlock()

	found := r.kernel.check(ctx, socket, clusterIP)
	if doubtful := r.note(ctx, t, found); doubtful {
		// Its pods may have died while no client was relayed.
		r.proxy.Doubt(localhostproxy.Socket{Address: socket, Protocol: v1.ProtocolTCP})
	}
}

// note acts on a finding, and reports whether a redirected port has failed its check.
func (r *Redirector) note(ctx context.Context, t *target, found finding) (doubtful bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if ctx.Err() != nil {
		return false
	}
	if found.unknown {
		r.due.AddAfter(t.route.Socket, slowestRetry)
		return false
	}
	doubtful = t.isRouted() && found.failure != nil
	t.note(found, time.Now())
	r.apply(t)
	r.due.AddAfter(t.route.Socket, t.untilNextCheck(time.Now(), len(r.targets)))

	r.proven = r.proven || found.failure == nil
	if isHooksFault(found.failure) && !r.blamed {
		r.blamed = true
		r.logger.Error(found.failure, "The kernel redirect would fail a port's clients, so they are relayed; the command status lists such ports")
		r.reviewInherited()
	}
	return doubtful
}

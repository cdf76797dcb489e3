// Package selfcheck finds the ports whose clients never arrive. A bound socket proves
// nothing: another program's rules can take, reject or drop them first.
package selfcheck

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/tools/events"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// A fault is two failures an interval apart. kube-proxy's rules may reject a new
	// Service for a moment, and a busy port may drop a datagram.
	interval = 10 * time.Second
	// sampleSize is how many port numbers a round takes in turn, and how many of those
	// that have failed, at all their addresses.
	sampleSize = 100
	// maxParallel keeps a round of checks that all time out within a few seconds.
	maxParallel = 128
)

// Proxy is what a Checker needs of the localhost proxies.
type Proxy interface {
	Expect(client localhostproxy.Socket) (arrived <-chan struct{}, forget func())
	SetIntercepted([]localhostproxy.Socket)
	// Busy reports whether clients wait in a port's queue.
	Busy(port localhostproxy.Socket) bool
}

// Redirect is the kernel redirect. It checks the way of its own clients, and gives a
// port back to the relay if that fails.
type Redirect interface {
	Redirects(localhostproxy.Socket) bool
	WhyNot(localhostproxy.Port) string
}

// Config says what a Checker checks, and whom it tells.
type Config struct {
	Proxy Proxy
	// Redirect is nil if it is off.
	Redirect Redirect
	// Ports returns those whose clients should arrive now.
	Ports    func() []localhostproxy.Port
	NodeName string
	Recorder events.EventRecorder
}

// Checker checks ports in rounds.
type Checker struct {
	logger klog.Logger
	config Config
	events localhostproxy.Events
	// lastInTurn and lastFailing are where the two samples ended.
	lastInTurn, lastFailing uint16
	// overflowed is set once the faults beyond MaxPortEvents have been reported.
	overflowed bool

	// mu lets Faults read failing, which has the sockets whose last check failed.
	mu      sync.Mutex
	failing map[localhostproxy.Socket]*record
}

type record struct {
	// result is the last failure, and fault is nil after just one.
	result   outcome
	fault    *Fault
	reported bool
}

// New returns a Checker, which does nothing until Run.
func New(logger klog.Logger, config Config) *Checker {
	events := localhostproxy.Events{Recorder: config.Recorder, NodeName: config.NodeName, Action: "Check"}
	return &Checker{logger: logger, config: config, events: events, failing: map[localhostproxy.Socket]*record{}}
}

// Run checks until ctx is done.
func (c *Checker) Run(ctx context.Context) {
	c.config.Proxy.SetIntercepted(nil)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			c.round(ctx)
		}
	}
}

// Faults returns those that last.
func (c *Checker) Faults() map[localhostproxy.Socket]Fault {
	c.mu.Lock()
	defer c.mu.Unlock()
	faults := map[localhostproxy.Socket]Fault{}
	for socket, r := range c.failing {
		if r.fault != nil {
			faults[socket] = *r.fault
		}
	}
	return faults
}

func (c *Checker) round(ctx context.Context) {
	ports := c.config.Ports()
	slices.SortFunc(ports, func(a, b localhostproxy.Port) int { return cmp.Compare(a.Address.Port(), b.Address.Port()) })
	var failing []localhostproxy.Port
	for _, port := range ports {
		if c.failing[port.Socket] != nil {
			failing = append(failing, port)
		}
	}
	sample := map[localhostproxy.Socket]localhostproxy.Port{}
	for _, port := range slices.Concat(next(ports, &c.lastInTurn), next(failing, &c.lastFailing)) {
		sample[port.Socket] = port
	}
	results := c.checkAll(ctx, slices.Collect(maps.Keys(sample)))
	if ctx.Err() == nil {
		c.note(sample, results)
		c.config.Proxy.SetIntercepted(slices.Collect(maps.Keys(c.Faults())))
	}
}

// next returns the ports with the sampleSize numbers that follow last, going round.
func next(sorted []localhostproxy.Port, last *uint16) (sample []localhostproxy.Port) {
	start := max(slices.IndexFunc(sorted, func(port localhostproxy.Port) bool { return port.Address.Port() > *last }), 0)
	numbers := 0
	for i, port := range slices.Concat(sorted[start:], sorted[:start]) {
		if i == 0 || port.Address.Port() != *last {
			if numbers++; numbers > sampleSize {
				break
			}
		}
		sample, *last = append(sample, port), port.Address.Port()
	}
	return sample
}

func (c *Checker) checkAll(ctx context.Context, sockets []localhostproxy.Socket) map[localhostproxy.Socket]outcome {
	var checks errgroup.Group
	checks.SetLimit(maxParallel)
	outcomes := make([]outcome, len(sockets))
	for i, socket := range sockets {
		checks.Go(func() error {
			if outcomes[i] = arrived; c.config.Redirect == nil || !c.config.Redirect.Redirects(socket) {
				outcomes[i] = check(ctx, c.config.Proxy, socket)
			}
			return nil
		})
	}
	_ = checks.Wait()
	results := map[localhostproxy.Socket]outcome{}
	for i, socket := range sockets {
		results[socket] = outcomes[i]
	}
	return results
}

// note also forgets the ports that have stopped serving, perhaps during their check.
func (c *Checker) note(sample map[localhostproxy.Socket]localhostproxy.Port, results map[localhostproxy.Socket]outcome) {
	serving := map[localhostproxy.Socket]bool{}
	for _, port := range c.config.Ports() {
		serving[port.Socket] = true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.failing, func(socket localhostproxy.Socket, _ *record) bool { return !serving[socket] })
	reported := 0
	for _, r := range c.failing {
		if r.reported {
			reported++
		}
	}
	for socket, result := range results {
		switch r := c.failing[socket]; {
		case result == unknown || !serving[socket]:
		case result == arrived:
			if delete(c.failing, socket); r != nil && r.reported {
				c.reportRecovery(sample[socket])
			}
		case r == nil:
			c.failing[socket] = &record{result: result}
		default:
			isNew := r.fault == nil
			r.fault, r.result = new(explain(max(r.result, result), socket.Address.Addr())), result
			if c.config.Redirect != nil {
				r.fault.Cause = strings.TrimSpace(r.fault.Cause + " " + c.config.Redirect.WhyNot(sample[socket]))
			}
			if isNew {
				c.report(sample[socket], r, reported)
				reported++
			}
		}
	}
	c.overflowed = c.overflowed && len(c.failing) > 0
}

// Package selfcheck finds the ports whose clients never arrive. A bound socket proves
// nothing: another program's rules can take, reject or drop them first.
package selfcheck

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/tools/events"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// A fault is two failures an interval apart. kube-proxy's rules may reject a new
	// Service for a moment, and a busy port may drop a datagram.
	interval = 10 * time.Second
	// datagramInterval is how often a UDP port is checked while its checks may reach a pod.
	datagramInterval = 10 * time.Minute
	// sampleSize is how many port numbers a round takes in turn, and how many of those
	// that have failed, at all their addresses.
	sampleSize = 100
	// maxParallel keeps a round of checks that all time out within a few seconds.
	maxParallel = 128
)

// Proxy is what a Checker needs of the localhost proxies.
type Proxy interface {
	Check(context.Context, localhostproxy.Socket) localhostproxy.Arrival
	SetIntercepted([]localhostproxy.Socket)
	SetFixesForHeld(map[localhostproxy.Socket]string)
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
	Ports func() []localhostproxy.Port
	// Unbound returns those that cannot be bound.
	Unbound  func() []localhostproxy.Port
	NodeName string
	Recorder events.EventRecorder
}

// Checker checks ports in rounds.
type Checker struct {
	logger      klog.Logger
	config      Config
	events      localhostproxy.Events
	clock       clock.PassiveClock
	inspectNode func(context.Context) node
	// lastInTurn and lastFailing are where the two samples ended.
	lastInTurn, lastFailing uint16
	// overflowed is set once the faults beyond MaxPortEvents have been reported.
	overflowed bool

	// mu lets other goroutines read the fields below.
	mu sync.Mutex
	// failing has the sockets whose last check failed.
	failing map[localhostproxy.Socket]*record
	// begun is set by the first round that has a port to check.
	begun bool
}

type portSet map[localhostproxy.Socket]localhostproxy.Port

// New returns a Checker, which does nothing until Run.
func New(logger klog.Logger, config Config) *Checker {
	events := localhostproxy.Events{Recorder: config.Recorder, NodeName: config.NodeName, Action: "Check"}
	return &Checker{
		logger:      logger,
		config:      config,
		events:      events,
		clock:       clock.RealClock{},
		inspectNode: (&inspector{url: kubeProxyURL}).inspect,
		failing:     map[localhostproxy.Socket]*record{},
	}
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

// Undecided reports whether it is too early to trust Faults: no port has been checked yet, or one has failed just once.
func (c *Checker) Undecided() bool {
	c.mu.Lock()
	begun := c.begun
	failedOnce := slices.ContainsFunc(slices.Collect(maps.Values(c.failing)), func(r *record) bool { return r.fault == nil })
	c.mu.Unlock()
	return failedOnce || !begun && len(c.config.Ports()) > 0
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
	sample := portSet{}
	for _, port := range slices.Concat(next(ports, &c.lastInTurn), next(failing, &c.lastFailing)) {
		sample[port.Socket] = port
	}
	// kube-proxy is asked only in a round that has a failure to explain.
	thisNode := sync.OnceValue(func() node { return c.inspectNode(ctx) })
	c.config.Proxy.SetFixesForHeld(fixesForHeld(c.config.Unbound(), thisNode))
	arrivals := c.checkAll(ctx, sample, thisNode)
	if ctx.Err() == nil {
		c.note(sample, arrivals, thisNode)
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

func (c *Checker) checkAll(ctx context.Context, sample portSet, thisNode func() node) map[localhostproxy.Socket]localhostproxy.Arrival {
	var checks errgroup.Group
	checks.SetLimit(maxParallel)
	var mu sync.Mutex
	arrivals := map[localhostproxy.Socket]localhostproxy.Arrival{}
	for socket, port := range sample {
		checks.Go(func() error {
			arrival := c.check(ctx, port, thisNode)
			mu.Lock()
			defer mu.Unlock()
			arrivals[socket] = arrival
			return nil
		})
	}
	_ = checks.Wait()
	return arrivals
}

func (c *Checker) check(ctx context.Context, port localhostproxy.Port, thisNode func() node) localhostproxy.Arrival {
	r := c.failing[port.Socket]
	switch {
	case c.config.Redirect != nil && c.config.Redirect.Redirects(port.Socket):
		return localhostproxy.Arrived
	case c.clock.Since(port.LastDatagram) < interval:
		// Its own clients show that.
		return localhostproxy.Arrived
	case r != nil && c.clock.Now().Before(r.restUntil) && r.node == thisNode():
		return localhostproxy.Unknown
	default:
		return c.config.Proxy.Check(ctx, port.Socket)
	}
}

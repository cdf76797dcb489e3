package selfcheck

import (
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// record is of a socket whose last check failed.
type record struct {
	// arrival is the last failure, and node is what was known then.
	arrival localhostproxy.Arrival
	node    node
	// fault is nil after just one failure.
	fault    *Fault
	reported bool
	// restUntil spares a pod the datagrams of further checks, while the node stays as it is.
	restUntil time.Time
}

// note also forgets the ports that have stopped serving, perhaps during their check.
func (c *Checker) note(sample portSet, arrivals map[localhostproxy.Socket]localhostproxy.Arrival, thisNode func() node) {
	serving := map[localhostproxy.Socket]bool{}
	for _, port := range c.config.Ports() {
		serving[port.Socket] = true
	}
	// This may take a while, which Faults should not wait for.
	var n node
	if slices.ContainsFunc(slices.Collect(maps.Values(arrivals)), isFailure) {
		n = thisNode()
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.failing, func(socket localhostproxy.Socket, _ *record) bool { return !serving[socket] })
	for socket, arrival := range arrivals {
		if serving[socket] && isFailure(arrival) {
			c.noteFailure(sample[socket], arrival, n)
		}
	}
	for socket, arrival := range arrivals {
		if arrival == localhostproxy.Arrived {
			c.noteArrival(sample[socket])
		}
	}
	c.begun = c.begun || len(arrivals) > 0
	c.overflowed = c.overflowed && len(c.failing) > 0
}

func isFailure(arrival localhostproxy.Arrival) bool {
	return arrival != localhostproxy.Unknown && arrival != localhostproxy.Arrived
}

// The methods below need the lock.

func (c *Checker) noteFailure(port localhostproxy.Port, arrival localhostproxy.Arrival, n node) {
	r := c.failing[port.Socket]
	if r == nil {
		c.failing[port.Socket] = &record{arrival: arrival, node: n}
		return
	}
	found := suspects(max(r.arrival, arrival), port, n)
	// If the settings have just changed, the rules may be about to.
	if port.Protocol == v1.ProtocolUDP && r.node == n && slices.ContainsFunc(found, suspect.leadsToPod) {
		r.restUntil = c.clock.Now().Add(datagramInterval)
	} else {
		r.restUntil = time.Time{}
	}
	r.arrival, r.node = arrival, n

	isNew := r.fault == nil
	r.fault = new(explain(found))
	if c.config.Redirect != nil {
		r.fault.Cause = strings.TrimSpace(r.fault.Cause + " " + c.config.Redirect.WhyNot(port))
	}
	if isNew {
		c.report(port, r)
	}
}

func (c *Checker) noteArrival(port localhostproxy.Port) {
	r := c.failing[port.Socket]
	delete(c.failing, port.Socket)
	if r == nil || r.fault == nil {
		return
	}
	if r.reported {
		c.reportRecovery(port)
	}
	// Whatever has ended this fault may have ended the others.
	for _, other := range c.failing {
		other.restUntil = time.Time{}
	}
}

package relay

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Ending tells how a connection ended.
type Ending struct {
	// Clean is false if the sides were reset.
	Clean bool
	// TimeWait is set if the endpoint got our FIN before it sent its own.
	TimeWait             bool
	ToClient, ToEndpoint int64
}

// settle follows each change. It passes on FINs, and ends the connection if its time has come.
func (c *Conn) settle() {
	client, endpoint := &c.client, &c.endpoint
	if client.dead && endpoint.dead {
		c.end(false)
		return
	}
	passOnFIN(client, endpoint)
	passOnFIN(endpoint, client)
	switch {
	case client.dead:
		c.resetAfterFlush(client, endpoint)
	case endpoint.dead:
		c.resetAfterFlush(endpoint, client)
	case client.shut && endpoint.shut:
		c.end(true)
	}
}

// forwarded reports whether all that from will ever deliver is in the other socket.
func forwarded(from, to *side) bool {
	return from.drained && len(to.backlog) == 0
}

func passOnFIN(from, to *side) {
	if to.shut || !from.finished || !forwarded(from, to) {
		return
	}
	// This fails only on a dead socket, which its own goroutine finds out.
	_ = unix.Shutdown(to.FD, unix.SHUT_WR)
	to.shut = true
	to.shutFirst = !to.finished
}

// flush is the wait for the surviving side to take the bytes that came before a reset.
// No event tells that a send queue has emptied, so this looks again and again.
type flush struct {
	deadline time.Time
	// acknowledged is how much the survivor had taken at the last look.
	acknowledged int64
	// look is nil unless one is due.
	look     clock.Timer
	interval time.Duration
}

func (f *flush) cancelLook() {
	if f.look != nil {
		f.look.Stop()
		f.look = nil
	}
}

// resetAfterFlush holds the reset back, because that discards whatever is still queued.
func (c *Conn) resetAfterFlush(dead, survivor *side) {
	queued, err := sock.Unacknowledged(survivor.FD)
	if err != nil || queued == 0 && forwarded(dead, survivor) {
		c.end(false)
		return
	}

	now, options := c.relay.clock.Now(), &c.relay.options
	if c.flush == nil {
		c.flush = &flush{deadline: now.Add(options.ResetGrace), acknowledged: math.MinInt64, interval: time.Millisecond}
	}
	f := c.flush
	// A side that sent its FIN first has closed cleanly, and died only because
	// we wrote to it or probed it afterwards. Its bytes are owed to a reader
	// however slow, as long as it reads at all.
	acknowledged := survivor.sent - int64(queued)
	if dead.finished && acknowledged > f.acknowledged {
		f.acknowledged = acknowledged
		f.deadline = now.Add(options.StallTimeout)
	}

	left := f.deadline.Sub(now)
	if left <= 0 {
		// If the kernel has all the rest and the FIN, it can go on waiting without us.
		c.end(survivor.shut && dead.finished)
	} else if f.look == nil {
		f.look = c.relay.clock.AfterFunc(min(f.interval, left), c.lookAgain)
		f.interval = min(2*f.interval, time.Second)
	}
}

func (c *Conn) lookAgain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.running {
		c.flush.cancelLook()
		c.settle()
	}
}

// end has Run close the sockets, with a reset unless the end is clean.
func (c *Conn) end(clean bool) {
	c.ending = &Ending{
		Clean:      clean,
		TimeWait:   clean && c.endpoint.shutFirst,
		ToClient:   c.client.sent,
		ToEndpoint: c.endpoint.sent,
	}
	c.stop()
}

func (c *Conn) close() {
	c.releaseWindows()
	if c.ending.Clean {
		c.client.Finish()
		c.endpoint.Finish()
	} else {
		c.client.Reset()
		c.endpoint.Reset()
	}
}

// Reset ends a connection that Run has left open.
func (c *Conn) Reset() *Ending {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end(false)
	c.close()
	return c.ending
}

package relay

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// tuneAfter is few enough bytes that the kernel has not yet grown a buffer far for them.
const tuneAfter = bufferSize

// tune sets the options that a connection needs only once it has lasted, or carried
// much. Most end before that, and are spared the calls.
func (c *Conn) tune() {
	if c.tuned {
		return
	}
	c.tuned = true
	// These fail only where the kernel lacks the options, and the stream works without them.
	options := &c.relay.options
	_ = options.KeepAlive.Set(c.client.FD)
	_ = options.KeepAlive.Set(c.endpoint.FD)
	c.capQuiet(&c.client, &c.endpoint)
	c.capQuiet(&c.endpoint, &c.client)
}

// silence follows an endpoint that has gone from its Service. Our kernel has
// acknowledged the client's bytes, so the client's own timeouts cannot notice that
// nobody takes them. TCP_USER_TIMEOUT would also end an endpoint that only reads slowly.
type silence struct {
	heard uint32
	// since is zero unless the endpoint owes an answer.
	since time.Time
}

// Upkeep must be called about once a second, from any goroutine. listed says whether
// the endpoint is in its Service now.
func (c *Conn) Upkeep(now time.Time, listed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.running {
		return
	}
	c.reviewWindow(&c.client, &c.endpoint)
	c.reviewWindow(&c.endpoint, &c.client)
	c.tune()
	if c.endpoint.dead {
		return
	}
	if listed {
		c.trustEndpoint()
		return
	}
	c.suspectEndpoint()
	if c.silence.update(c.endpoint.FD, now) >= c.relay.options.GoneTimeout {
		c.endpoint.die(unix.ETIMEDOUT)
		// This wakes the endpoint's goroutine, which reads what it has sent, and then the end.
		_ = unix.Shutdown(c.endpoint.FD, unix.SHUT_RD)
		c.settle()
	}
}

// suspectEndpoint has the endpoint probed often: with nothing in flight, only probes can
// tell that it is silent. The kernel gives up after no fewer of them than before.
func (c *Conn) suspectEndpoint() {
	if c.silence == nil {
		c.silence = &silence{}
		often := sock.KeepAlive{Idle: time.Second, Interval: time.Second, Probes: maxProbes}
		_ = often.Set(c.endpoint.FD)
	}
}

// maxProbes is the most that the kernel allows.
const maxProbes = 127

// trustEndpoint undoes suspectEndpoint.
func (c *Conn) trustEndpoint() {
	if c.silence != nil {
		c.silence = nil
		_ = c.relay.options.KeepAlive.Set(c.endpoint.FD)
	}
}

// update returns for how long the socket's peer has owed an answer.
func (s *silence) update(fd int, now time.Time) time.Duration {
	heard, owed := sock.Heard(fd)
	if !owed {
		*s = silence{}
		return 0
	}
	if s.since.IsZero() || heard != s.heard {
		*s = silence{heard: heard, since: now}
	}
	return now.Sub(s.since)
}

package dial

import (
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// maxDials is how many dials one client may have open.
	maxDials = 4
	// maxLongShots is how many endpoints a client tries that are known to fail, or while
	// this node is short of ports. It keeps a client's cost from growing with a dead Service.
	maxLongShots = 16
)

// dial is one connect in progress.
type dial struct {
	conn             *sock.Conn
	endpoint, source netip.AddrPort
	// own is set if that is a sticky client's own endpoint.
	own bool
	// due is when it counts as silent.
	due time.Time
	// watched is set once it has a goroutine.
	watched bool
}

func (d *dial) hasEnded() bool {
	return sock.Poll(d.conn.FD, unix.POLLOUT) != 0
}

func (d *dial) isSilent(now time.Time) bool {
	return !now.Before(d.due)
}

// tellOfEnd returns when the dial has ended or is closed.
func (d *dial) tellOfEnd(ended chan<- struct{}) {
	if err := d.conn.AwaitWritable(); err != nil {
		return
	}
	select {
	case ended <- struct{}{}:
	default:
	}
}

func (c *Client) mayDial(endpoint netip.AddrPort) bool {
	return !slices.Contains(c.tried, endpoint) && !c.dialer.IsOwn(link.Socket{Address: endpoint, Protocol: link.TCP})
}

// untried returns the best endpoint that is still worth a try.
func (c *Client) untried() pool.Choice {
	// Among many silent ones, the client might not come to a working one in its time.
	if len(c.tried) >= maxDials {
		if choice := c.pool.LastAnswered(c.mayDial); choice.Found() {
			return choice
		}
	}
	choice := c.pool.Next(c.link.Client.Addr(), c.mayDial)
	if c.isLongShot(choice) && c.longShots >= maxLongShots {
		return pool.Choice{}
	}
	return choice
}

func (c *Client) isLongShot(choice pool.Choice) bool {
	return choice.Failing || sock.IsLocal(c.cause)
}

// startOne starts a dial to choice, or else to the next untried endpoint that takes one.
func (c *Client) startOne(choice pool.Choice) {
	for choice.Found() {
		err := c.start(choice)
		if err == nil {
			return
		}
		c.noteFailure(choice.Address, err)
		if sock.IsOverLimit(err) {
			return
		}
		choice = c.untried()
	}
}

func (c *Client) start(choice pool.Choice) error {
	c.tried = append(c.tried, choice.Address)
	if c.isLongShot(choice) {
		c.longShots++
	}
	patience := c.dialer.ParallelDelay
	if choice.Own {
		patience = c.dialer.StickyDelay
	}
	due := c.dialer.Clock.Now().Add(patience)
	conn, source, err := c.dialer.connect(c.link.To(choice.Address))
	if err != nil {
		return err
	}
	c.dials = append(c.dials, &dial{conn: conn, endpoint: choice.Address, source: source, own: choice.Own, due: due})
	c.countDescriptors()
	return nil
}

func (c *Client) noteFailure(endpoint netip.AddrPort, err error) {
	if !sock.IsLocal(err) {
		c.pool.Fail(endpoint, c.dialer.Clock.Now())
		// A dial may have been given up too early to say that its endpoint is silent. Probes tell.
		if !os.IsTimeout(err) {
			c.pool.Down(endpoint, err, c.epoch)
		}
		c.dialer.Observer.EndpointFailed(c.link.To(endpoint), err)
	}
	// With a shortage of our own in play, the endpoints did not all get a chance.
	if !sock.IsLocal(c.cause) {
		c.cause = err
	}
}

// addParallelDials runs each time the dials have been silent for another ParallelDelay.
func (c *Client) addParallelDials(now, deadline time.Time) {
	for _, d := range c.dials {
		if d.isSilent(now) {
			// Spare other clients the wait. If it answers after all, it recovers.
			c.pool.Fail(d.endpoint, now)
		}
	}
	if oldest := c.dials[0]; oldest.own && !oldest.isSilent(now) {
		return
	}
	// One more, or as many as it takes for every endpoint that may work to get its chance.
	ticksLeft := max(int(deadline.Sub(now)/c.dialer.ParallelDelay), 1)
	count := 1 + max(c.pool.Working()-1, 0)/ticksLeft
	for range min(count, maxDials) {
		choice := c.untried()
		if !choice.Found() {
			return
		}
		if c.isFull() {
			if !c.dials[0].isSilent(now) {
				return
			}
			c.abandonOldest()
		}
		c.startOne(choice)
	}
}

// isFull reports whether another dial has to replace one.
func (c *Client) isFull() bool {
	if len(c.dials) == 0 {
		return false
	}
	return len(c.dials) >= maxDials || c.dialer.Crowded(c.link.Service, sock.FreeFrom(c.conn.FD)) != nil
}

func (c *Client) abandonOldest() {
	d := c.remove(0)
	d.conn.Reset()
	if d.isSilent(c.dialer.Clock.Now()) {
		c.noteFailure(d.endpoint, unix.ETIMEDOUT)
	}
}

func (c *Client) remove(i int) *dial {
	d := c.dials[i]
	c.dials = slices.Delete(c.dials, i, i+1)
	c.countDescriptors()
	return d
}

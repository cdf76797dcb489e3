package dial

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// ErrClientLeft says that the client reset its connection while it waited.
var ErrClientLeft = errors.New("the client has left")

// Client waits for an endpoint. It owns its dials, and borrows its own socket.
// It is not safe for concurrent use.
type Client struct {
	dialer *Dialer
	link   link.Link
	conn   *sock.Conn
	pool   *pool.Pool
	// began is when the client connected, and nextTick is when to consider a parallel dial.
	began, nextTick time.Time
	epoch           pool.Epoch

	// first is the endpoint to begin with, until that has been dialled.
	first pool.Choice
	// dials has those under way, the oldest first.
	dials []*dial
	tried []netip.AddrPort
	// longShots counts the tries that were unlikely to succeed.
	longShots int
	// cause is why the client fails if it has to give up now.
	cause error
	// descriptors is what the ledger has been told of.
	descriptors int

	// ended gets a value when a dial may have ended. watchers has the goroutines that send it.
	ended    chan struct{}
	watchers sync.WaitGroup
}

// Winner is a dial that has succeeded.
type Winner struct {
	Conn             *sock.Conn
	Endpoint, Source netip.AddrPort
	// Took is the time since the client connected.
	Took time.Duration
	// Err is set if the endpoint has hung up already, perhaps after an answer.
	Err error
}

// NewClient picks a first endpoint, for a client that has waited so long already. The
// pool may be emptied as soon as this returns, and the client still gets that endpoint.
func (d *Dialer) NewClient(l link.Link, conn *sock.Conn, endpoints *pool.Pool, waited time.Duration) *Client {
	c := d.newClient(l, conn, endpoints, waited)
	c.first = endpoints.Pick(l.Client.Addr(), d.Clock.Now(), c.mayDial)
	return c
}

func (d *Dialer) newClient(l link.Link, conn *sock.Conn, endpoints *pool.Pool, waited time.Duration) *Client {
	c := &Client{dialer: d, link: l, conn: conn, pool: endpoints, began: d.Clock.Now().Add(-waited)}
	c.epoch = endpoints.Epoch()
	c.countDescriptors()
	return c
}

// Pool returns the one that the client chooses from.
func (c *Client) Pool() *pool.Pool {
	return c.pool
}

// Connect returns the first dial to succeed, or why none did. If ctx is done first, it
// returns that error, and leaves at least one dial under way, for another Connect or for Close.
func (c *Client) Connect(ctx context.Context) (Winner, error) {
	if c.first.Found() {
		c.startOne(c.first)
		c.first = pool.Choice{}
	}
	c.nextTick = c.dialer.Clock.Now().Add(c.dialer.ParallelDelay)
	for len(c.dials) > 0 {
		i := slices.IndexFunc(c.dials, (*dial).hasEnded)
		if i < 0 {
			if err := c.wait(ctx); err != nil {
				return Winner{}, err
			}
			continue
		}
		d := c.remove(i)
		err := sock.TakeError(d.conn.FD)
		// These two mean that the endpoint had accepted.
		if err == nil || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) {
			return c.win(d, err), nil
		}
		d.conn.Close()
		c.noteFailure(d.endpoint, os.NewSyscallError("connect", err))
		c.startOne(c.untried())
	}
	return Winner{}, c.giveUp(cmp.Or(c.cause, pool.ErrNoEndpoint))
}

// wait returns nil once the dials may have changed.
func (c *Client) wait(ctx context.Context) error {
	c.watchDials()
	deadline := c.began.Add(c.dialer.Timeout)
	now := c.dialer.Clock.Now()
	timer := c.dialer.Clock.NewTimer(min(c.nextTick.Sub(now), deadline.Sub(now)))
	defer timer.Stop()
	select {
	case <-c.ended:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-timer.C():
	}

	// A client that has closed may only have half-closed, but one that has reset is gone.
	if sock.Poll(c.conn.FD, 0) != 0 {
		c.pool.Doubt(c.epoch)
		c.Close()
		return ErrClientLeft
	}
	now = c.dialer.Clock.Now()
	// One silent endpoint among good ones costs less than this.
	if now.Sub(c.began) >= 2*c.dialer.ParallelDelay {
		c.pool.Doubt(c.epoch)
	}
	if !now.Before(deadline) {
		return c.giveUp(sock.ErrSilent)
	}
	c.addParallelDials(now, deadline)
	c.nextTick = c.dialer.Clock.Now().Add(c.dialer.ParallelDelay)
	return nil
}

// watchDials gives a goroutine to each dial that has none.
func (c *Client) watchDials() {
	if c.ended == nil {
		c.ended = make(chan struct{}, 1)
	}
	for _, d := range c.dials {
		if !d.watched {
			d.watched = true
			c.watchers.Go(func() { d.tellOfEnd(c.ended) })
		}
	}
}

func (c *Client) win(d *dial, err error) Winner {
	c.abandonAll()
	now := c.dialer.Clock.Now()
	c.pool.Recover(d.endpoint)
	c.pool.Stick(c.link.Client.Addr(), d.endpoint, now)
	if mayReuse(d.source) {
		sock.Reusable(d.conn.FD)
	}
	return Winner{Conn: d.conn, Endpoint: d.endpoint, Source: d.source, Took: now.Sub(c.began), Err: err}
}

// giveUp returns its argument.
func (c *Client) giveUp(cause error) error {
	c.abandonAll()
	if !sock.IsLocal(cause) {
		c.pool.Doubt(c.epoch)
	}
	return cause
}

func (c *Client) abandonAll() {
	for len(c.dials) > 0 {
		c.abandonOldest()
	}
	c.Close()
}

// Close ends the dials that are under way, and blames no endpoint for them.
func (c *Client) Close() {
	for _, d := range c.dials {
		d.conn.Reset()
	}
	c.dials = nil
	c.watchers.Wait()
	c.setDescriptors(0)
}

// countDescriptors includes one for a dial that is about to start. Otherwise the port
// could take that room for another client.
func (c *Client) countDescriptors() {
	c.setDescriptors(1 + max(len(c.dials), 1))
}

func (c *Client) setDescriptors(count int) {
	change := count - c.descriptors
	if change == 0 {
		return
	}
	c.descriptors = count
	c.dialer.Memory.Add(c.link.Service, change*waitingMemory)
	c.dialer.Descriptors.Add(c.link.Service, share.Amount{Waiting: change})
}

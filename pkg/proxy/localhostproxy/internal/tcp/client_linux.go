package tcp

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/dial"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// upkeepInterval is how often every relayed connection is looked at.
const upkeepInterval = time.Second

// client is one that has been accepted. Its goroutine may read the fields without the lock.
type client struct {
	link link.Link
	// conn and waiting are set until there is an endpoint, and relayed from then on.
	conn    *sock.Conn
	waiting *dial.Client
	relayed *relay.Conn
	// source is where the endpoint sees it come from, if that is known.
	source netip.AddrPort
	// drains wait for it to go.
	drains []*sync.WaitGroup
}

// add takes over a client, and runs it.
func (s *Server) add(c *client) {
	s.config.Observer.Active(1)
	s.mu.Lock()
	s.clients[c] = struct{}{}
	s.scheduleUpkeep()
	s.mu.Unlock()
	s.run(c)
}

// run starts the goroutine for what a client needs next. Relaying gets a new one,
// because dialling grows a stack that an idle connection should not keep.
func (s *Server) run(c *client) {
	ctx := s.ctx
	if c.relayed == nil {
		s.running.Go(func() { s.connect(ctx, c) })
	} else {
		s.running.Go(func() { s.carry(ctx, c) })
	}
}

func (s *Server) connect(ctx context.Context, c *client) {
	winner, err := c.waiting.Connect(ctx)
	if errors.Is(err, context.Canceled) {
		return
	}
	if err != nil {
		if !errors.Is(err, dial.ErrClientLeft) {
			s.config.Observer.TurnedAway(c.link, err)
			s.awaitRefusal(ctx, c.waiting.Pool())
		}
		s.reset(c)
		return
	}
	relayed := s.relay.Join(c.link.Service, c.conn, winner.Conn, winner.Err)
	s.config.Descriptors.Add(c.link.Service, share.Amount{InUse: 2})
	s.mu.Lock()
	c.link.Endpoint = winner.Endpoint
	c.source = winner.Source
	c.conn, c.waiting, c.relayed = nil, nil, relayed
	s.mu.Unlock()
	s.config.Observer.Connected(c.link, winner.Took)
	s.run(c)
}

// awaitRefusal lets the port learn of a failure before its client does, who may try again at once.
func (s *Server) awaitRefusal(ctx context.Context, endpoints *pool.Pool) {
	if endpoints.Condition().Verdict != pool.Refused {
		return
	}
	select {
	case <-s.config.Owner.ReviewSoon(endpoints):
	case <-ctx.Done():
	}
}

func (s *Server) carry(ctx context.Context, c *client) {
	ending := c.relayed.Run(ctx)
	if ending != nil {
		s.ended(c, ending)
	}
}

func (s *Server) ended(c *client, ending *relay.Ending) {
	if ending.TimeWait {
		s.dialer.NoteTimeWait(c.link.Endpoint, c.source)
	}
	s.config.Observer.Ended(c.link, *ending)
	s.remove(c)
}

// reset ends a client that is not running.
func (s *Server) reset(c *client) {
	if c.relayed != nil {
		s.ended(c, c.relayed.Reset())
		return
	}
	c.waiting.Close()
	c.conn.Reset()
	s.remove(c)
}

// remove forgets a client whose sockets are closed.
func (s *Server) remove(c *client) {
	if c.relayed != nil {
		s.config.Descriptors.Add(c.link.Service, share.Amount{InUse: -2})
	}
	s.config.Observer.Active(-1)
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.clients, c)
	for _, drain := range c.drains {
		drain.Done()
	}
}

func (s *Server) allClients() []*client {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.clients))
}

// scheduleUpkeep needs the lock.
func (s *Server) scheduleUpkeep() {
	if s.upkeep == nil && len(s.clients) > 0 {
		s.upkeep = s.config.Clock.AfterFunc(upkeepInterval, s.keepUp)
	}
}

// keepUp asks anew each time whether an endpoint is in its Service, so one that comes back is trusted again.
func (s *Server) keepUp() {
	s.mu.Lock()
	relayed := make([]*client, 0, len(s.clients))
	for c := range s.clients {
		if c.relayed != nil {
			relayed = append(relayed, c)
		}
	}
	s.mu.Unlock()

	// A client that is relayed does not change any more.
	now := s.config.Clock.Now()
	for _, c := range relayed {
		c.relayed.Upkeep(now, s.config.Owner.Lists(c.link))
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.upkeep = nil
	s.scheduleUpkeep()
}

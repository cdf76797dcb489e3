package tcp

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// acceptPause is how long a port rests after accept has failed.
	acceptPause = 100 * time.Millisecond
	// crowdedAfter is how long a port may leave clients in its queue before that is reported.
	crowdedAfter = 250 * time.Millisecond
)

// listener takes a port's clients. Its goroutine owns it between start and stop.
type listener struct {
	server *Server
	port   *sock.Port
	pool   *pool.Pool
	stop   func()
	// free is about how many descriptors were left at the last accept.
	free int
	// behind is set while the queue may have clients that have been there for long.
	behind bool
}

// Serve leads a port's clients to endpoints, until Withdraw.
func (s *Server) Serve(port *sock.Port, endpoints *pool.Pool) {
	l := &listener{server: s, port: port, pool: endpoints, free: sock.FreeFrom(port.FD), behind: true}
	s.listeners[port] = l
	l.start()
}

// Withdraw stops serving a port, if it was served. A client whose connect has returned
// counts as open, so those in the queue are still taken, as far as they fit in the
// Service's share. Connections run to their end.
func (s *Server) Withdraw(port *sock.Port) {
	l := s.listeners[port]
	if l == nil {
		return
	}
	delete(s.listeners, port)
	l.stop()
	emptied := l.acceptQueued()
	if !emptied {
		// The rest must not reach the port's next Service. If this fails, so does the next accept.
		_ = port.Refuse()
		_ = port.Reopen()
	}
}

func (l *listener) start() {
	l.stop = l.port.Go(l.acceptAll)
}

func (l *listener) acceptAll(ctx context.Context) {
	config := &l.server.config
	for {
		if err := l.awaitRoom(ctx); err != nil {
			return
		}
		err := l.accept()
		switch {
		case ctx.Err() != nil:
			return
		case errors.Is(err, unix.EINVAL):
			config.Owner.Destroyed(l.port)
			return
		case err != nil:
			config.Observer.AcceptFailed(l.port.Address, err)
			l.rest(ctx)
		}
	}
}

// awaitRoom leaves new clients in the port's queue while too many others wait for its
// endpoints. They would wait likewise at a pod that is slow to accept.
func (l *listener) awaitRoom(ctx context.Context) error {
	eased := l.crowded()
	if eased == nil {
		return nil
	}
	l.behind = true
	config := &l.server.config
	report := config.Clock.AfterFunc(crowdedAfter, func() { config.Observer.Crowded(l.pool.Service, l.port.Address) })
	defer report.Stop()
	for eased != nil {
		select {
		case <-eased:
			eased = l.crowded()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (l *listener) crowded() <-chan struct{} {
	return l.server.dialer.Crowded(l.pool.Service, l.free)
}

func (l *listener) rest(ctx context.Context) {
	l.behind = true
	timer := l.server.config.Clock.NewTimer(acceptPause)
	defer timer.Stop()
	select {
	case <-timer.C():
	case <-ctx.Done():
	}
}

// acceptQueued reports whether it has taken every client that was in the queue.
func (l *listener) acceptQueued() bool {
	for range l.port.Queued() {
		if l.crowded() != nil {
			return false
		}
		if err := l.accept(); err != nil {
			return false
		}
	}
	return true
}

// accept waits for one client, and starts it on its way or turns it away.
func (l *listener) accept() error {
	conn, addr, err := l.port.Accept()
	if err != nil {
		return err
	}
	l.free = sock.FreeFrom(conn.FD)
	l.admit(conn, addr)
	return nil
}

func (l *listener) admit(conn *sock.Conn, addr netip.AddrPort) {
	config := &l.server.config
	way := link.Link{Service: l.pool.Service, Port: l.port.Address, Client: addr}
	config.Filter.PrepareClient(conn.FD)
	way, admitted := config.Filter.AdmitConnection(way, conn.FD)

	var waited time.Duration
	var left bool
	if l.behind {
		waited, left = sock.Arrival(conn.FD)
		l.behind = l.port.Queued() > 0
	}
	switch {
	case !admitted:
		conn.Reset()
	case left:
		conn.Reset()
	case !config.Descriptors.Admits(way.Service, l.free):
		conn.Reset()
		config.Observer.TurnedAway(way, sock.ErrDescriptorLimit)
	case config.Relay.Memory.Spare(way.Service) <= 0:
		conn.Reset()
		config.Observer.TurnedAway(way, share.ErrMemoryLimit)
	default:
		waiting := l.server.dialer.NewClient(way, conn, l.pool, waited)
		l.server.add(&client{link: way, conn: conn, waiting: waiting})
	}
}

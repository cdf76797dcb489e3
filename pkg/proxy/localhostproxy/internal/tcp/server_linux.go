package tcp

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/dial"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Config is what a Server needs. Every field must be set.
type Config struct {
	Dial     dial.Options
	Relay    relay.Options
	Clock    clock.WithDelayedExecution
	Filter   link.Filter
	Observer Observer
	Owner    Owner
	// Descriptors is shared with all else in the process that serves clients.
	Descriptors *share.Ledger
}

// Observer is told what happens to clients, from many goroutines.
type Observer interface {
	dial.Observer
	relay.Observer
	// Active is told of each client that comes, with 1, and goes, with -1.
	Active(change int)
	AcceptFailed(port netip.AddrPort, err error)
	// Crowded is told of a port whose clients have been left in its queue for a while.
	Crowded(service link.Service, port netip.AddrPort)
	Connected(l link.Link, took time.Duration)
	TurnedAway(l link.Link, err error)
	Ended(link.Link, relay.Ending)
}

// Owner is what a Server needs from the owner of its ports. It must not block.
type Owner interface {
	// Holds is true of a socket that is bound now.
	Holds(link.Socket) bool
	// Lists is true while the endpoint of a link is in its Service.
	Lists(link.Link) bool
	// ReviewSoon returns a channel that is closed once a pool's ports do what its endpoints do.
	ReviewSoon(*pool.Pool) <-chan struct{}
	// Destroyed is told of a port that something like "ss --kill" has ended.
	Destroyed(*sock.Port)
}

// Server serves any number of ports. Only Drain may be called concurrently with its other methods.
type Server struct {
	config    Config
	dialer    *dial.Dialer
	relay     *relay.Relay
	listeners map[*sock.Port]*listener

	// The clients' goroutines run under ctx, until Pause. running has them all.
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	// mu guards the fields below, and those of each client.
	mu      sync.Mutex
	clients map[*client]struct{}
	// upkeep is nil unless a round of it is due.
	upkeep clock.Timer
}

// New returns a Server that has no port and no goroutine yet.
func New(config Config) (*Server, error) {
	r, err := relay.New(config.Relay, config.Clock, config.Observer)
	if err != nil {
		return nil, err
	}
	s := &Server{
		config:    config,
		relay:     r,
		listeners: map[*sock.Port]*listener{},
		clients:   map[*client]struct{}{},
		dialer: &dial.Dialer{
			Options:     config.Dial,
			Clock:       config.Clock,
			Observer:    config.Observer,
			Filter:      config.Filter,
			Memory:      config.Relay.Memory,
			Descriptors: config.Descriptors,
			IsOwn:       config.Owner.Holds,
		},
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s, nil
}

// Pause ends every goroutine, and leaves each socket as it is. Resume or Close must follow.
func (s *Server) Pause() {
	for _, l := range s.listeners {
		l.stop()
	}
	s.cancel()
	s.running.Wait()
}

// Resume undoes Pause.
func (s *Server) Resume() {
	s.ctx, s.cancel = context.WithCancel(context.Background())
	for _, c := range s.allClients() {
		s.run(c)
	}
	for _, l := range s.listeners {
		l.start()
	}
}

// Close resets the clients of a paused Server, and returns their links.
func (s *Server) Close() []link.Link {
	var reset []link.Link
	for _, c := range s.allClients() {
		reset = append(reset, c.link)
		s.reset(c)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.upkeep != nil {
		s.upkeep.Stop()
	}
	return reset
}

// Drain returns how many clients there are, and a channel that is closed once those have gone.
func (s *Server) Drain() (open int, gone <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var remaining sync.WaitGroup
	remaining.Add(len(s.clients))
	for c := range s.clients {
		c.drains = append(c.drains, &remaining)
	}
	drained := make(chan struct{})
	go func() {
		remaining.Wait()
		close(drained)
	}()
	return len(s.clients), drained
}

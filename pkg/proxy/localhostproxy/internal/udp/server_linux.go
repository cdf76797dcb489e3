package udp

import (
	"container/list"
	"net/netip"
	"sync"
	"time"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// maxQueued is more datagrams than a port's socket can hold.
const maxQueued = 16384

// Options are a Server's limits.
type Options struct {
	// Timeouts returns those that hold now, given those that held last.
	Timeouts func(last Timeouts) Timeouts
	// MaxFlows caps the flows that have a socket, where descriptors are plentiful.
	MaxFlows int
	// MaxSources caps the flows, those without a socket included.
	MaxSources int
}

// Config is what a Server needs. Every field must be set.
type Config struct {
	Options
	Clock    clock.WithDelayedExecution
	Filter   link.Filter
	Observer Observer
	// Descriptors is shared with all else in the process that serves clients.
	Descriptors *share.Ledger
	// IsOwn is true of our own ports, which must not be dialled.
	IsOwn func(link.Socket) bool
}

// Drop is a reason for which a datagram was lost.
type Drop uint8

const (
	NoFlow Drop = iota
	Rejected
	SendFailed
	QueueFull
)

// Observer is told what happens to flows, from many goroutines.
type Observer interface {
	// Active is told of each flow that gets a socket, with 1, and loses it, with -1.
	Active(change int)
	Opened(link.Link)
	Evicted()
	Sent(to link.Direction, bytes int)
	Dropped(why Drop, datagrams int)
	EndpointFailed(l link.Link, err error)
	// AllFailing follows EndpointFailed if the Service has no better endpoint.
	AllFailing(l link.Link, err error)
	TurnedAway(l link.Link, err error)
}

// Server serves any number of ports. Its methods must not be called concurrently.
type Server struct {
	config Config

	// mu guards the fields below, each port's flows, and each flow. It is never held
	// while a socket is opened, used or closed.
	mu    sync.Mutex
	ports map[*sock.Port]*port
	// opened counts the flows that have a socket.
	opened int
	// flows has them all, and sourceShares counts them by Service port.
	flows        map[source]*flow
	sourceShares share.Ledger
	timeouts     Timeouts
	timeoutsRead time.Time
	paused       bool
}

// port is a socket that takes clients for a pool.
type port struct {
	reader
	server *Server
	addr   netip.AddrPort
	pool   *pool.Pool
	// restUntil is when to look for a source again, after none was found. Only the reader uses it.
	restUntil time.Time

	// flows has each client's flows, the current one first. Only that can have a socket.
	flows map[client][]*flow
	// sockets has each *flowSocket, the longest idle first.
	sockets  list.List
	lastUsed time.Time
}

// New returns a Server that has no port and no goroutine yet.
func New(config Config) *Server {
	return &Server{
		config: config,
		ports:  map[*sock.Port]*port{},
		flows:  map[source]*flow{},
		// These are conntrack's defaults.
		timeouts: Timeouts{Brief: 30 * time.Second, Stream: 2 * time.Minute},
	}
}

// Serve leads a port's clients to endpoints, until Withdraw.
func (s *Server) Serve(bound *sock.Port, endpoints *pool.Pool) {
	p := &port{server: s, addr: bound.Address, pool: endpoints, flows: map[client][]*flow{}}
	p.init(&s.config, bound.Conn, p.fromClient)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ports[bound] = p
	if !s.paused {
		p.start()
	}
}

// Withdraw stops serving a port, if it was served. It passes on what is queued, which
// must not reach the port's next Service, and closes the flows' sockets.
func (s *Server) Withdraw(bound *sock.Port) {
	p := s.ports[bound]
	if p == nil {
		return
	}
	p.stop()
	p.readQueued(maxQueued)

	s.mu.Lock()
	delete(s.ports, bound)
	sockets := p.allSockets()
	for _, socket := range sockets {
		s.detach(socket)
	}
	s.mu.Unlock()
	closeAll(sockets)
}

// Pause ends every goroutine, and leaves each socket as it is. Resume or Close must follow.
func (s *Server) Pause() {
	for _, p := range s.ports {
		p.stop()
	}
	s.mu.Lock()
	s.paused = true
	s.mu.Unlock()
	// Only the ports' readers and the timeouts change these.
	for _, p := range s.ports {
		for _, socket := range p.allSockets() {
			socket.stop()
		}
	}
}

// Resume undoes Pause.
func (s *Server) Resume() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.paused = false
	for _, p := range s.ports {
		for _, socket := range p.allSockets() {
			socket.start()
		}
		p.start()
	}
}

// Close ends the flows of a paused Server, and forgets its ports.
func (s *Server) Close() {
	var sockets []*flowSocket
	s.mu.Lock()
	clear(s.ports)
	for _, f := range s.flows {
		sockets = append(sockets, s.remove(f)...)
	}
	s.mu.Unlock()
	closeAll(sockets)
}

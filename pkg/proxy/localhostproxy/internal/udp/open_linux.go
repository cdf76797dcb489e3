package udp

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// sourceTries is how often the kernel may pick a source that another flow has.
	sourceTries = 64
	// sourceRest keeps a port whose tries all fail from spending its time on more.
	sourceRest = 10 * time.Millisecond
)

var errNoSource = fmt.Errorf("too many source ports are kept for late replies to earlier clients: %w", unix.EADDRNOTAVAIL)

// socketFor returns that of a client's flow, which it makes or moves if need be.
// It returns nil if there can be none.
func (p *port) socketFor(l link.Link) *flowSocket {
	current, socket := p.use(clientOf(l))
	if current != nil && !current.failed.Load() && p.pool.Keeps(current.link.Endpoint) {
		if socket != nil {
			return socket
		}
		return p.openAny(l, current.link.Endpoint)
	}
	endpoint := p.pick(l, nil)
	if socket != nil && endpoint == current.link.Endpoint {
		// There is no better one.
		current.failed.Store(false)
		return socket
	}
	if socket != nil {
		p.server.closeSocket(current)
	}
	return p.openAny(l, endpoint)
}

// pick returns the zero AddrPort if there is no endpoint besides those tried.
func (p *port) pick(l link.Link, tried []netip.AddrPort) netip.AddrPort {
	usable := func(endpoint netip.AddrPort) bool {
		return !slices.Contains(tried, endpoint) && !p.config.IsOwn(link.Socket{Address: endpoint, Protocol: link.UDP})
	}
	return p.pool.Pick(l.Client.Addr(), p.config.Clock.Now(), usable).Address
}

// openAny opens a flow to endpoint, or else to another that is not known to fail.
// It returns nil if none opens.
func (p *port) openAny(l link.Link, endpoint netip.AddrPort) *flowSocket {
	var tried []netip.AddrPort
	err := pool.ErrNoEndpoint
	for endpoint.IsValid() {
		var socket *flowSocket
		socket, err = p.open(l.To(endpoint))
		now := p.config.Clock.Now()
		if err == nil {
			// Many UDP services never answer, so a flow that opens counts as a success.
			p.pool.Stick(l.Client.Addr(), endpoint, now)
			return socket
		}
		if sock.IsLocal(err) {
			break
		}
		p.pool.Fail(endpoint, now)
		p.config.Observer.EndpointFailed(l.To(endpoint), err)
		if p.pool.Working() == 0 {
			p.pool.GiveUp(err, now)
			break
		}
		tried = append(tried, endpoint)
		endpoint = p.pick(l, tried)
	}
	p.config.Observer.TurnedAway(l, err)
	return nil
}

// open gives the client's flow to the endpoint of l a socket, and makes it the current one.
func (p *port) open(l link.Link) (*flowSocket, error) {
	conn, from, err := p.dial(l)
	if err != nil {
		return nil, err
	}
	if !p.config.Descriptors.Admits(l.Service, sock.FreeFrom(conn.FD)) {
		conn.Close()
		return nil, sock.ErrDescriptorLimit
	}
	evicted := p.server.makeRoom(p)
	closeAll(evicted)
	socket := p.add(l, conn, from)
	p.config.Observer.Opened(l)
	return socket, nil
}

// dial returns a socket for l whose source no other flow has. That is the source of the
// client's earlier flow to the same endpoint, if there is one and it is free to bind.
func (p *port) dial(l link.Link) (*sock.Conn, netip.AddrPort, error) {
	prepare := func(fd int) error { return p.config.Filter.PrepareDial(l, fd) }
	if earlier := p.earlierSource(l); earlier.IsValid() {
		conn, from, err := sock.DialUDP(earlier, l.Endpoint, prepare)
		if err == nil && p.mayUseSource(l, from) {
			return conn, from, nil
		}
		if err == nil {
			conn.Close()
		}
	}
	if p.config.Clock.Now().Before(p.restUntil) || !p.server.admitsSource(l.Service) {
		return nil, netip.AddrPort{}, errNoSource
	}
	for range sourceTries {
		conn, from, err := sock.DialUDP(netip.AddrPort{}, l.Endpoint, prepare)
		if err != nil || p.mayUseSource(l, from) {
			return conn, from, err
		}
		conn.Close()
	}
	p.restUntil = p.config.Clock.Now().Add(sourceRest)
	return nil, netip.AddrPort{}, errNoSource
}

// earlierSource is not valid unless the client has a flow to the endpoint of l.
func (p *port) earlierSource(l link.Link) netip.AddrPort {
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	for _, f := range p.flows[clientOf(l)] {
		if f.link == l {
			return f.from
		}
	}
	return netip.AddrPort{}
}

// mayUseSource is asked while a socket is bound to from, so no other flow can take that afterwards.
func (p *port) mayUseSource(l link.Link, from netip.AddrPort) bool {
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	f := p.server.flows[source{l.Endpoint, from.Port()}]
	return f == nil || f.port == p && f.link == l
}

func (s *Server) admitsSource(service link.Service) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sourceShares.Admits(service, s.config.MaxSources-len(s.flows))
}

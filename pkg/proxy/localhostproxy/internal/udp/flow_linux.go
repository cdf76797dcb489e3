package udp

import (
	"container/list"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// client is all by which a port tells one flow from another.
type client struct {
	addr netip.AddrPort
	tag  uint8
}

func clientOf(l link.Link) client {
	return client{
		addr: l.Client,
		tag:  l.Tag,
	}
}

// source is all by which an endpoint's replies tell one flow from another. So no
// two flows may have the same, whether or not they have a socket.
type source struct {
	endpoint netip.AddrPort
	port     uint16
}

// flow links one client to one endpoint. It can lose its socket early, but keeps
// its source until it has been idle for the timeout: replies may still be on their way.
type flow struct {
	// These three never change.
	port *port
	link link.Link
	from netip.AddrPort

	// failed is set when the endpoint has rejected a datagram. The client's next
	// one looks for another endpoint.
	failed atomic.Bool

	// The Server's lock guards the fields below. socket is nil while the flow has none.
	socket          *flowSocket
	replied         bool
	began, lastUsed time.Time
	expiry          clock.Timer
}

func (f *flow) source() source {
	return source{f.link.Endpoint, f.from.Port()}
}

// flowSocket is closed by whoever has detached it from its flow.
type flowSocket struct {
	reader
	flow *flow
	// place is its element in the port's list.
	place *list.Element
}

// closeAll must be called without the lock, for which the sockets' readers may be waiting.
func closeAll(detached []*flowSocket) {
	for _, socket := range detached {
		socket.stop()
		socket.conn.Close()
	}
}

// use returns a client's current flow and its socket, either of which may be nil. It counts as traffic.
func (p *port) use(c client) (f *flow, socket *flowSocket) {
	p.server.mu.Lock()
	defer p.server.mu.Unlock()
	flows := p.flows[c]
	if len(flows) == 0 {
		return nil, nil
	}
	f = flows[0]
	p.server.touch(f)
	return f, f.socket
}

func (s *Server) noteReply(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f.replied = true
	s.touch(f)
}

// add makes the flow with this source the client's current one, and gives it conn.
func (p *port) add(l link.Link, conn *sock.Conn, from netip.AddrPort) *flowSocket {
	s := p.server
	socket := s.newSocket(conn)
	now := s.config.Clock.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.flows[source{l.Endpoint, from.Port()}]
	if f == nil {
		f = &flow{port: p, link: l, from: from, began: now, lastUsed: now}
		s.insert(f)
	}
	f.failed.Store(false)
	p.makeCurrent(f)
	s.attach(f, socket)
	s.touch(f)
	return socket
}

func (s *Server) newSocket(conn *sock.Conn) *flowSocket {
	socket := &flowSocket{}
	socket.init(&s.config, conn, socket.fromEndpoint)
	return socket
}

// makeRoom detaches sockets from the port that has the most, while flows are at their cap.
// With an eighth for each family, TCP always has most of the descriptors. The
// newcomer wins, because most old flows are finished DNS queries.
func (s *Server) makeRoom(newcomers *port) (evicted []*flowSocket) {
	ceiling, _ := sock.Ceilings()
	limit := max(min(s.config.MaxFlows, ceiling/8), 1)
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.opened >= limit {
		longestIdle := s.largestPort(newcomers).sockets.Front().Value.(*flowSocket)
		s.detach(longestIdle)
		s.config.Observer.Evicted()
		evicted = append(evicted, longestIdle)
	}
	return evicted
}

// closeSocket leaves a flow without one.
func (s *Server) closeSocket(f *flow) {
	s.mu.Lock()
	detached := s.detachFrom(f)
	s.mu.Unlock()
	closeAll(detached)
}

// The functions below need the lock.

// largestPort returns the one with the most sockets, and guess if that is as large as any.
func (s *Server) largestPort(guess *port) *port {
	largest := guess
	for _, p := range s.ports {
		if 2*largest.sockets.Len() >= s.opened {
			break
		}
		if p.sockets.Len() > largest.sockets.Len() {
			largest = p
		}
	}
	return largest
}

func (s *Server) touch(f *flow) {
	if f.socket != nil {
		f.lastUsed = s.config.Clock.Now()
		f.port.lastUsed = f.lastUsed
		f.port.sockets.MoveToBack(f.socket.place)
	}
}

// insert reserves a new flow's source.
func (s *Server) insert(f *flow) {
	s.flows[f.source()] = f
	s.sourceShares.Add(f.link.Service, share.Amount{InUse: 1})
	s.scheduleExpiry(f, s.timeLeft(f))
}

// remove undoes insert, and returns the socket that the flow had, if any.
func (s *Server) remove(f *flow) (detached []*flowSocket) {
	f.expiry.Stop()
	f.port.forget(f)
	delete(s.flows, f.source())
	s.sourceShares.Add(f.link.Service, share.Amount{InUse: -1})
	return s.detachFrom(f)
}

func (s *Server) attach(f *flow, socket *flowSocket) {
	f.socket = socket
	socket.flow = f
	socket.place = f.port.sockets.PushBack(socket)
	s.count(f, 1)
	if !s.paused {
		socket.start()
	}
}

func (s *Server) detach(socket *flowSocket) {
	f := socket.flow
	f.socket = nil
	f.port.sockets.Remove(socket.place)
	s.count(f, -1)
}

func (s *Server) detachFrom(f *flow) (detached []*flowSocket) {
	socket := f.socket
	if socket == nil {
		return nil
	}
	s.detach(socket)
	return []*flowSocket{socket}
}

func (s *Server) count(f *flow, sockets int) {
	s.opened += sockets
	s.config.Descriptors.Add(f.link.Service, share.Amount{InUse: sockets})
	s.config.Observer.Active(sockets)
}

func (p *port) allSockets() []*flowSocket {
	sockets := make([]*flowSocket, 0, p.sockets.Len())
	for e := p.sockets.Front(); e != nil; e = e.Next() {
		sockets = append(sockets, e.Value.(*flowSocket))
	}
	return sockets
}

func (p *port) makeCurrent(f *flow) {
	p.forget(f)
	c := clientOf(f.link)
	p.flows[c] = slices.Insert(p.flows[c], 0, f)
}

func (p *port) forget(f *flow) {
	c := clientOf(f.link)
	p.flows[c] = slices.DeleteFunc(p.flows[c], func(other *flow) bool { return other == f })
	if len(p.flows[c]) == 0 {
		delete(p.flows, c)
	}
}

package udp

import (
	"cmp"
	"slices"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Links returns those of the flows that have a socket. Any goroutine may call it.
func (s *Server) Links() []link.Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	links := make([]link.Link, 0, s.opened)
	for _, p := range s.ports {
		for _, socket := range p.allSockets() {
			links = append(links, socket.flow.link)
		}
	}
	return links
}

// LastUsed returns when each port last had traffic. Any goroutine may call it.
func (s *Server) LastUsed() map[link.Socket]time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := make(map[link.Socket]time.Time, len(s.ports))
	for bound, p := range s.ports {
		last[bound.Socket] = p.lastUsed
	}
	return last
}

// Export adds the flows of a paused Server to a snapshot. The Server keeps them.
func (s *Server) Export(to *snapshot.Snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.config.Clock.Now()
	for _, f := range s.flows {
		exported := snapshot.Flow{
			Link:    snapshot.FromLink(f.link),
			Source:  f.from,
			Open:    f.socket != nil,
			Failed:  f.failed.Load(),
			Replied: f.replied,
			Lasted:  f.lastUsed.Sub(f.began),
			Idle:    now.Sub(f.lastUsed),
		}
		if exported.Open {
			exported.FD = f.socket.conn.FD
		}
		to.Flows = append(to.Flows, exported)
	}
}

// Import gives a paused Server the flows of a snapshot. One whose port is not served, or
// leads to another Service now, only keeps its source.
func (s *Server) Import(flows []snapshot.Flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	served := map[link.Link]*port{}
	for _, p := range s.ports {
		served[link.Link{Service: p.pool.Service, Port: p.addr}] = p
	}
	unserved := &port{flows: map[client][]*flow{}}
	now := s.config.Clock.Now()

	// The flow that a client used last must end up as its current one.
	slices.SortFunc(flows, func(a, b snapshot.Flow) int { return cmp.Compare(b.Idle, a.Idle) })
	for _, from := range flows {
		f := &flow{link: from.ToLink(), from: from.Source, replied: from.Replied}
		f.failed.Store(from.Failed)
		f.lastUsed = now.Add(-from.Idle)
		f.began = f.lastUsed.Add(-from.Lasted)
		f.port = cmp.Or(served[link.Link{Service: f.link.Service, Port: f.link.Port}], unserved)

		// A port that only this process has may have come to use the same source.
		taken := s.flows[f.source()] != nil
		if !taken {
			s.insert(f)
			f.port.makeCurrent(f)
		}
		if !from.Open {
			continue
		}
		conn := sock.FromFD(from.FD)
		if taken || f.port == unserved {
			conn.Close()
		} else {
			s.attach(f, s.newSocket(conn))
		}
	}
}

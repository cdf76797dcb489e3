package tcp

import (
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Links returns those of the clients, whether they wait for a dial or are relayed.
// Any goroutine may call it.
func (s *Server) Links() []link.Link {
	s.mu.Lock()
	defer s.mu.Unlock()
	links := make([]link.Link, 0, len(s.clients))
	for c := range s.clients {
		links = append(links, c.link)
	}
	return links
}

// Export adds the clients of a paused Server to a snapshot. The Server keeps them.
func (s *Server) Export(to *snapshot.Snapshot) {
	// The successor may not want the port. Those that do not fit stay in its queue.
	for _, l := range s.listeners {
		l.acceptQueued()
	}
	s.running.Wait()
	for _, c := range s.allClients() {
		if c.relayed == nil {
			to.Clients = append(to.Clients, c.waiting.Export())
			continue
		}
		conn := snapshot.Conn{Link: snapshot.FromLink(c.link), Gone: !s.config.Owner.Lists(c.link)}
		conn.ClientSide, conn.EndpointSide = c.relayed.Export()
		to.Conns = append(to.Conns, conn)
	}
}

// Relinquish forgets the ports and the clients of a paused Server, and tells no peer.
func (s *Server) Relinquish() {
	clear(s.listeners)
	for _, c := range s.allClients() {
		if c.relayed == nil {
			c.waiting.Relinquish()
			c.conn.Close()
		} else {
			c.relayed.Relinquish()
		}
		s.remove(c)
	}
}

// Import takes over the clients of a snapshot. poolOf returns where a client's further dials may go.
func (s *Server) Import(from *snapshot.Snapshot, poolOf func(link.Link) *pool.Pool) {
	for _, conn := range from.Conns {
		c := &client{link: conn.ToLink()}
		c.relayed = s.relay.Import(c.link.Service, conn.ClientSide, conn.EndpointSide)
		s.config.Descriptors.Add(c.link.Service, share.Amount{InUse: 2})
		s.add(c)
	}
	for _, waiting := range from.Clients {
		c := &client{link: waiting.ToLink(), conn: sock.FromFD(waiting.FD)}
		c.waiting = s.dialer.Import(waiting, c.conn, poolOf(c.link))
		s.add(c)
	}
}

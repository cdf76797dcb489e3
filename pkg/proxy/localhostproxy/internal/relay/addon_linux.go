package relay

import (
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Export describes a connection that Run has left open. The Conn keeps its sockets.
func (c *Conn) Export() (client, endpoint snapshot.Side) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The format has both sockets come with their usual options.
	c.tune()
	c.trustEndpoint()
	return c.client.export(), c.endpoint.export()
}

func (s *side) export() snapshot.Side {
	return snapshot.Side{
		FD:        s.FD,
		Finished:  s.finished,
		Drained:   s.drained,
		Dead:      s.dead,
		Full:      s.full,
		Shut:      s.shut,
		ShutFirst: s.shutFirst,
		Backlog:   s.backlog,
		Sent:      s.sent,
	}
}

// Relinquish closes the descriptors of an exported connection, and tells neither peer.
func (c *Conn) Relinquish() {
	c.releaseWindows()
	c.client.Close()
	c.endpoint.Close()
}

// Import takes over the sockets of a connection that another process has exported.
func (r *Relay) Import(service link.Service, client, endpoint snapshot.Side) *Conn {
	c := r.Join(service, sock.FromFD(client.FD), sock.FromFD(endpoint.FD), nil)
	c.client.restore(client)
	c.endpoint.restore(endpoint)
	c.resumeWindow(&c.client, &c.endpoint)
	c.resumeWindow(&c.endpoint, &c.client)
	return c
}

// resumeWindow keeps a direction that holds bytes from getting a quiet one's buffer. That would
// lose what is in flight, and Linux 6.18 may then ignore the peer's acknowledgements too.
func (c *Conn) resumeWindow(from, to *side) {
	if to.full || sock.Held(from.FD, to.FD) > smallUnsent {
		c.noteBusy(from, to)
	}
}

func (s *side) restore(from snapshot.Side) {
	s.finished = from.Finished
	s.drained = from.Drained
	s.dead = from.Dead
	s.full = from.Full
	s.shut = from.Shut
	s.shutFirst = from.ShutFirst
	s.backlog = from.Backlog
	s.sent = from.Sent
}

package dial

import (
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Export describes a client whose Connect was cut short. The Client keeps its dials.
func (c *Client) Export() snapshot.Client {
	now := c.dialer.Clock.Now()
	exported := snapshot.Client{FD: c.conn.FD, Link: snapshot.FromLink(c.link), Waited: now.Sub(c.began)}
	for _, d := range c.dials {
		exported.Dials = append(exported.Dials, snapshot.Dial{
			FD:       d.conn.FD,
			Endpoint: d.endpoint,
			Own:      d.own,
			Patience: d.due.Sub(now),
		})
	}
	return exported
}

// Relinquish closes the descriptors of an exported client's dials, and tells no endpoint.
func (c *Client) Relinquish() {
	for _, d := range c.dials {
		d.conn.Close()
	}
	c.dials = nil
	c.Close()
}

// Import takes over the dials of a client that another process has exported.
func (d *Dialer) Import(from snapshot.Client, conn *sock.Conn, endpoints *pool.Pool) *Client {
	c := d.newClient(from.ToLink(), conn, endpoints, from.Waited)
	now := d.Clock.Now()
	for _, each := range from.Dials {
		c.tried = append(c.tried, each.Endpoint)
		c.dials = append(c.dials, &dial{
			conn:     sock.FromFD(each.FD),
			endpoint: each.Endpoint,
			own:      each.Own,
			due:      now.Add(each.Patience),
		})
	}
	c.countDescriptors()
	return c
}

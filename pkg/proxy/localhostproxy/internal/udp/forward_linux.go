package udp

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func (p *port) fromClient(datagram *sock.Datagram, err error) {
	// An unconnected socket has no error that concerns a client.
	if err != nil {
		return
	}
	l := link.Link{Service: p.pool.Service, Port: p.addr, Client: datagram.From}
	l, admitted := p.config.Filter.AdmitDatagram(l, datagram.Payload, datagram.Control)
	if !admitted {
		return
	}
	p.toEndpoint(l, datagram.Payload)
}

// toEndpoint tries twice, because the first try may only bring the news that the endpoint has failed.
func (p *port) toEndpoint(l link.Link, payload []byte) {
	observer := p.config.Observer
	for try := 1; ; try++ {
		socket := p.socketFor(l)
		if socket == nil {
			observer.Dropped(NoFlow, 1)
			return
		}
		err := socket.send(payload)
		if err == nil {
			observer.Sent(link.ToEndpoint, len(payload))
			return
		}
		mayHelp := errors.Is(err, errOutdated) || isRejection(err)
		if try == 2 || !mayHelp {
			observer.Dropped(SendFailed, 1)
			return
		}
		if isRejection(err) {
			p.noteRejection(socket.flow, err)
		}
		// This datagram has not left. A refusal is about an earlier one, which is
		// lost; other errors mostly come from this node's routes or firewall.
		if errors.Is(err, unix.ECONNREFUSED) {
			observer.Dropped(Rejected, 1)
		}
	}
}

// errOutdated says that a flow has failed, timed out or made room since it was looked up.
var errOutdated = errors.New("the flow has changed")

func (socket *flowSocket) send(payload []byte) error {
	socket.receiving.Lock()
	defer socket.receiving.Unlock()
	if socket.flow.failed.Load() {
		return errOutdated
	}
	err := socket.conn.Send(payload, netip.AddrPort{})
	if errors.Is(err, net.ErrClosed) {
		return errOutdated
	}
	return err
}

func (socket *flowSocket) fromEndpoint(datagram *sock.Datagram, err error) {
	f := socket.flow
	p, observer := f.port, socket.config.Observer
	if err != nil {
		if isRejection(err) {
			p.noteRejection(f, err)
			observer.Dropped(Rejected, 1)
		}
		return
	}
	// A new socket takes anyone's datagrams for an instant, until it is connected.
	if datagram.From != f.link.Endpoint {
		observer.Dropped(NoFlow, 1)
		return
	}
	p.server.noteReply(f)
	p.pool.Recover(f.link.Endpoint)
	if err := p.conn.Send(datagram.Payload, f.link.Client); err != nil {
		observer.Dropped(SendFailed, 1)
		return
	}
	observer.Sent(link.ToClient, len(datagram.Payload))
}

// isRejection reports whether a flow's error says that its endpoint cannot be reached.
func isRejection(err error) bool {
	return !sock.IsLocal(err) && !errors.Is(err, unix.EMSGSIZE) && !errors.Is(err, errOutdated)
}

// noteRejection holds err against the endpoint, and has the client's next datagram look for another.
func (p *port) noteRejection(f *flow, err error) {
	now := p.config.Clock.Now()
	p.pool.Fail(f.link.Endpoint, now)
	p.pool.Unstick(f.link.Client.Addr(), f.link.Endpoint)
	f.failed.Store(true)
	p.config.Observer.EndpointFailed(f.link, err)
	if p.pool.Working() == 0 {
		p.pool.GiveUp(err, now)
		p.config.Observer.AllFailing(f.link, err)
	}
}

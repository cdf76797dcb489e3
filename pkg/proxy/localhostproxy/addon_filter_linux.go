package localhostproxy

import (
	"sync"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

// addonFilter keeps two kinds of client from the data path: those that only check whether
// they arrive, and those that go round in a loop. A client's tag counts its passes.
type addonFilter struct {
	// These two report loops. The second is nil unless UDP is on.
	tcp, udp *trafficReporter

	// mu guards expected, which has what to call when each client arrives.
	mu       sync.RWMutex
	expected map[link.Socket]func()
}

func newAddonFilter(p *Proxy) *addonFilter {
	// With a log of their own, loops neither hide nor are hidden by a Service's other faults.
	loops := &faultLog{}
	f := &addonFilter{tcp: p.newTrafficReporter(loops, v1.ProtocolTCP), expected: map[link.Socket]func(){}}
	if p.config.UDP {
		f.udp = p.newTrafficReporter(loops, v1.ProtocolUDP)
	}
	return f
}

// Expect tells the Addon of a client that only checks whether it can reach a port, with
// a connection or an empty datagram. That is not relayed or counted: arrived is closed,
// and it is turned away. Call forget before its address is free for another.
func (a *Addon) Expect(client Socket) (arrived <-chan struct{}, forget func()) {
	f, came := a.filter, make(chan struct{})
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expected[client.inner()] = sync.OnceFunc(func() { close(came) })
	return came, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.expected, client.inner())
	}
}

// noteCheck reports whether a client is expected, and if so tells of its arrival.
func (f *addonFilter) noteCheck(client link.Socket) bool {
	f.mu.RLock()
	defer f.mu.RUnlock()
	arrive := f.expected[client]
	if arrive != nil {
		arrive()
	}
	return arrive != nil
}

func (f *addonFilter) PreparePort(port link.Socket, fd int) error {
	return askForTTLs(port, fd)
}

func (f *addonFilter) PrepareDial(l link.Link, fd int) error {
	return markPass(l, fd)
}

func (f *addonFilter) AdmitConnection(l link.Link, fd int) (passes uint8, admitted bool) {
	if f.noteCheck(link.Socket{Address: l.Client, Protocol: link.TCP}) {
		return 0, false
	}
	passes = passesOfConnection(l.Port, fd)
	if passes >= maxPasses {
		reportLoop(f.tcp, l)
		return 0, false
	}
	return passes, true
}

// AdmitDatagram gives datagrams with other passes a flow of their own, because NAT can give
// one that has come round the address of an earlier client. That one's flow would send it
// round for good.
func (f *addonFilter) AdmitDatagram(l link.Link, payload, control []byte) (passes uint8, admitted bool) {
	// A check is empty, which spares other datagrams the question.
	if len(payload) == 0 && f.noteCheck(link.Socket{Address: l.Client, Protocol: link.UDP}) {
		return 0, false
	}
	passes = passesOfDatagram(control)
	if passes >= maxPasses {
		reportLoop(f.udp, l)
		f.udp.Dropped(udp.NoFlow, 1)
		return 0, false
	}
	return passes, true
}

func reportLoop(r *trafficReporter, l link.Link) {
	r.endpointsFailed.Inc()
	if logger, due := r.loggerFor(allFailing, l.Service); due {
		logger.Error(errLoop, "Cut a loop: an endpoint of a Service leads back to a published port; check its EndpointSlices",
			"socket", r.socket(l.Port))
	}
}

package localhostproxy

import (
	"bytes"
	"errors"
	"sync"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

// addonFilter keeps two kinds of client from the data path: those that only check whether
// they arrive, and those that go round in a loop. A client's tag counts its passes.
type addonFilter struct {
	link.NoFilter
	// These two report loops. The second is nil unless UDP is on.
	tcp *tcpReporter
	udp *udpReporter

	// mu guards expected, which has the datagrams of the checks that are under way.
	mu       sync.Mutex
	expected map[string]chan struct{}
}

func newAddonFilter(p *Proxy) *addonFilter {
	// With a log of their own, loops neither hide nor are hidden by a Service's other faults.
	loops := newReporting(p.logger, p.config)
	f := &addonFilter{tcp: newTCPReporter(loops), expected: map[string]chan struct{}{}}
	if p.config.UDP {
		f.udp = newUDPReporter(loops)
	}
	return f
}

// expect returns a channel that is closed when a check's datagram arrives.
func (f *addonFilter) expect(datagram string) (arrived <-chan struct{}, forget func()) {
	came := make(chan struct{})
	f.mu.Lock()
	defer f.mu.Unlock()
	f.expected[datagram] = came
	return came, func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.expected, datagram)
	}
}

// noteCheck tells of the arrival of a check's datagram, unless that is too late.
func (f *addonFilter) noteCheck(datagram string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if came := f.expected[datagram]; came != nil {
		close(came)
		delete(f.expected, datagram)
	}
}

func (f *addonFilter) PreparePort(port link.Socket, fd int) error {
	return errors.Join(askForTTLs(port, fd), markAnswers(port, fd))
}

func (f *addonFilter) PrepareDial(l link.Link, fd int) error {
	return markPass(l, fd)
}

func (f *addonFilter) AdmitConnection(l link.Link, fd int) (tagged link.Link, admitted bool) {
	l.Tag = passesOfConnection(l.Port, fd)
	if l.Tag >= maxPasses {
		reportLoop(f.tcp.trafficReporter, l)
		return l, false
	}
	return l, true
}

// AdmitDatagram gives datagrams with other passes a flow of their own, because NAT can give
// one that has come round the address of an earlier client. That one's flow would send it
// round for good.
func (f *addonFilter) AdmitDatagram(l link.Link, payload, control []byte) (tagged link.Link, admitted bool) {
	if bytes.HasPrefix(payload, []byte(checkPrefix)) {
		f.noteCheck(string(payload))
		return l, false
	}
	l.Tag = passesOfDatagram(control)
	if l.Tag >= maxPasses {
		reportLoop(f.udp.trafficReporter, l)
		f.udp.Dropped(udp.NoFlow, 1)
		return l, false
	}
	return l, true
}

func reportLoop(r *trafficReporter, l link.Link) {
	r.endpointsFailed.Inc()
	if logger, due := r.loggerFor(allFailing, l.Service); due {
		logger.Error(errLoop, "Cut a loop: an endpoint of a Service leads back to a published port; check its EndpointSlices",
			"socket", r.socket(l.Port))
	}
}

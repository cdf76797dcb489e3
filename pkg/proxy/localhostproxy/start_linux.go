package localhostproxy

import (
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

func (p *Proxy) startDataPath() error {
	options := ports.DefaultOptions(streamMemory)
	if p.config.HandshakeMark != 0 {
		options.Filter = handshakeMarker{mark: p.config.HandshakeMark}
	}
	_, err := p.startTable(options)
	return err
}

// startTable gives the layers below their reporters.
func (p *Proxy) startTable(options ports.Options) (*ports.Table, error) {
	if p.config.BindGrace != 0 {
		options.BindGrace = p.config.BindGrace
	}
	common := newReporting(p.logger, p.config)
	portReporter := newPortReporter(common)
	portReporter.changed, portReporter.knownFix = p.changed, p.knownFix
	observers := ports.Observers{Ports: portReporter, TCP: newTCPReporter(common)}
	if p.config.UDP {
		observers.UDP = newUDPReporter(common)
	}
	table, err := ports.New(options, observers)
	p.path = table
	return table, err
}

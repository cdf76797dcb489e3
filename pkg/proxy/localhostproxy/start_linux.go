package localhostproxy

import (
	v1 "k8s.io/api/core/v1"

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
	faults := &faultLog{}
	observers := ports.Observers{Ports: p.newPortReporter(faults), TCP: p.newTrafficReporter(faults, v1.ProtocolTCP)}
	if p.config.UDP {
		observers.UDP = p.newTrafficReporter(faults, v1.ProtocolUDP)
	}
	table, err := ports.New(options, observers)
	p.path = table
	return table, err
}

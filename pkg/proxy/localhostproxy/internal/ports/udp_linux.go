package ports

import "context"

// awaitAddress has a UDP port refuse once the node has its address. A datagram will show
// that the address has come, and only that one gets no refusal.
func (p *port) awaitAddress() {
	bound := p.bound
	p.stopAwaiting = bound.Go(func(context.Context) {
		_ = bound.AwaitReadable(func(uintptr) bool { return bound.Refuse() == nil })
	})
}

func (p *port) stopAwaitingAddress() {
	if p.stopAwaiting != nil {
		p.stopAwaiting()
		p.stopAwaiting = nil
	}
}

package dial

import (
	"net/netip"
	"time"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Options are the limits of a client's dials.
type Options struct {
	// ParallelDelay is how long an endpoint may be silent before another is dialled,
	// and StickyDelay is the same for a sticky client's own.
	ParallelDelay, StickyDelay time.Duration
	// Timeout bounds all the dials for one client together.
	Timeout time.Duration
}

// Observer is told of each dial that fails, from many goroutines.
type Observer interface {
	EndpointFailed(l link.Link, err error)
}

// Dialer is what the dials of all clients have in common. Every exported field must be set.
type Dialer struct {
	Options
	Clock    clock.Clock
	Observer Observer
	Filter   link.Filter
	// These two are told of what each client holds while it waits.
	Descriptors *share.Ledger
	Memory      *share.Budget
	// IsOwn is true of our own ports. One client sent there would use up every descriptor.
	IsOwn func(link.Socket) bool

	sources sources
}

const (
	// maxWaiting bounds one Service port's descriptors for waiting clients, where those and memory are plentiful.
	maxWaiting = 16384
	// waitingMemory is charged for each of those. A client has two or more, and may fill its socket's buffer.
	waitingMemory = sock.QuietBuffer / 2
)

// Crowded returns nil if a Service port may have one more client or dial waiting, given how many
// descriptors are free. Otherwise the channel is closed when it has fewer.
func (d *Dialer) Crowded(service link.Service, free int) <-chan struct{} {
	fitInMemory := d.Memory.Spare(service) / 4 / waitingMemory
	return d.Descriptors.Crowded(service, free, min(fitInMemory, maxWaiting))
}

// connect starts a dial to the endpoint of l, and returns the socket and its source.
func (d *Dialer) connect(l link.Link) (*sock.Conn, netip.AddrPort, error) {
	prepare := func(fd int) error { return d.Filter.PrepareDial(l, fd) }
	from := d.sources.take(l.Endpoint)
	conn, source, err := sock.StartConnect(from, l.Endpoint, prepare)
	if err != nil && from.IsValid() {
		return sock.StartConnect(netip.AddrPort{}, l.Endpoint, prepare)
	}
	return conn, source, err
}

// NoteTimeWait is told of a Winner's source once we have closed that connection first.
func (d *Dialer) NoteTimeWait(endpoint, source netip.AddrPort) {
	if mayReuse(source) {
		d.sources.put(endpoint, source, d.Clock.Now())
	}
}

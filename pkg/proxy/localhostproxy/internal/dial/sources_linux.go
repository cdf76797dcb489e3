package dial

import (
	"net/netip"
	"sync"
	"time"
)

const (
	// minQueued lets a source cool off before its next use. It also keeps an endpoint
	// with under 4,096 connections a minute from needing any of this.
	minQueued = 512
	// timeWait is fixed in the kernel.
	timeWait = time.Minute
)

// sources has the sources of connections that we closed first, by endpoint.
//
// Each stays in TIME_WAIT, and once half of the ephemeral ports are, the kernel takes
// milliseconds to find another for that endpoint. But it lets a socket that names its
// source take over from one in TIME_WAIT, where TCP timestamps make that safe. So a
// busy endpoint is dialled from the same sources in turn.
type sources struct {
	mu     sync.Mutex
	queues map[netip.AddrPort][]netip.AddrPort
	since  time.Time
}

// mayReuse is true of an eighth of the ports. While a port is named by one socket,
// the kernel picks it for no other on the node, whatever the destination.
func mayReuse(source netip.AddrPort) bool {
	return source.IsValid() && source.Port()%16 < 2
}

func (s *sources) put(endpoint, source netip.AddrPort, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.since) > timeWait {
		// Endpoints go, and calm down.
		s.queues, s.since = map[netip.AddrPort][]netip.AddrPort{}, now
	}
	s.queues[endpoint] = append(s.queues[endpoint], source)
}

// take returns the zero AddrPort if the kernel should pick.
func (s *sources) take(endpoint netip.AddrPort) netip.AddrPort {
	s.mu.Lock()
	defer s.mu.Unlock()
	queue := s.queues[endpoint]
	if len(queue) < minQueued {
		return netip.AddrPort{}
	}
	s.queues[endpoint] = queue[1:]
	return queue[0]
}

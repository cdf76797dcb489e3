package ports

import (
	"time"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/dial"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

// Options are the limits of a Table and of the layers below it.
type Options struct {
	Clock  clock.WithDelayedExecution
	Filter link.Filter
	// BindGrace is how long a port may fail to bind before it is overdue.
	BindGrace time.Duration
	// ProbePatience is how long an endpoint may take to answer a probe before it counts as silent.
	ProbePatience time.Duration
	Dial          dial.Options
	Relay         relay.Options
	UDP           udp.Options
}

// DefaultOptions returns those that the proxy runs with, given the memory for its streams.
func DefaultOptions(memory *share.Budget) Options {
	return Options{
		Clock:         clock.RealClock{},
		Filter:        link.NoFilter{},
		BindGrace:     3 * time.Second,
		ProbePatience: time.Second,
		Dial: dial.Options{
			ParallelDelay: 250 * time.Millisecond,
			// This covers a lost SYN.
			StickyDelay: 3 * time.Second,
			Timeout:     30 * time.Second,
		},
		Relay: relay.Options{
			ResetGrace:   2 * time.Second,
			StallTimeout: 5 * time.Minute,
			GoneTimeout:  10 * time.Second,
			// The probes span 930 s, and the kernel retransmits for 925 s by default. So an idle
			// connection outlasts any outage that a busy one does.
			KeepAlive: sock.KeepAlive{Idle: 30 * time.Second, Interval: 15 * time.Second, Probes: 63},
			Memory:    memory,
		},
		UDP: udp.Options{
			Timeouts: udp.ConntrackTimeouts,
			// Each flow takes an ephemeral port, of which a node has 28,232 by default.
			MaxFlows:   8192,
			MaxSources: 65536,
		},
	}
}

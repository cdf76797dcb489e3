package localhostproxy

import (
	"context"
	"net/netip"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/probe"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// answerTimeout is how long a single probe, or a check, may take once it has its turn.
const answerTimeout = time.Second

var callersProbes = probe.NewQueue()

// Probe returns the source of a SYN, and no error if that is accepted within a second. It
// completes no handshake, and first waits for its turn among the process's probes.
// prepare may set options on the socket before it connects.
func Probe(ctx context.Context, to netip.AddrPort, prepare func(fd int) error) (source netip.AddrPort, err error) {
	return probeInTurn(ctx, callersProbes, to, prepare)
}

func probeInTurn(ctx context.Context, queue probe.Queue, to netip.AddrPort, prepare func(fd int) error) (source netip.AddrPort, err error) {
	if err := queue.AwaitTurn(ctx); err != nil {
		return source, err
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	return sock.Probe(ctx, to, prepare)
}

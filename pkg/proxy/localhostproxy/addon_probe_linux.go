package localhostproxy

import (
	"context"
	"net/netip"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/probe"
)

// Probe returns nil if a SYN is accepted within a second, and otherwise the cause. It
// completes no handshake, and first waits for its turn among the process's probes.
// prepare, unless nil, may set options on the socket before it connects.
func Probe(ctx context.Context, to netip.AddrPort, prepare func(fd int) error) error {
	if prepare == nil {
		prepare = func(int) error { return nil }
	}
	return probe.Once(ctx, to, prepare)
}

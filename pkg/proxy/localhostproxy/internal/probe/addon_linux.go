package probe

import (
	"context"
	"net/netip"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

var singles = newQueue()

// Once waits for its turn, and then gives an address a second to answer.
func Once(ctx context.Context, to netip.AddrPort, prepare func(fd int) error) error {
	if err := singles.awaitTurn(ctx); err != nil {
		return err
	}
	defer endTurn()
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	return sock.Probe(ctx, to, prepare)
}

package localhostproxy

import (
	"context"
	"fmt"
	"sync/atomic"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/snapshot"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Addon is a Proxy that also publishes ports, tells its status, recognises checks, and
// hands everything over. Its methods are safe for concurrent use.
type Addon struct {
	*Proxy
	table     *ports.Table
	clock     clock.PassiveClock
	published *publishedPorts
	filter    *addonFilter
	// fixesForHeld is never nil. The data path reads it, and so must not wait for a lock.
	fixesForHeld atomic.Pointer[map[Socket]string]
	// disputed has inherited ports that are not served yet. The Proxy's syncMu guards it.
	disputed []snapshot.Port
}

// NewAddon is [New] for an Addon. changed, unless nil, is called when [Addon.Ports] may have
// changed through a sync, a bind or a probe. It must neither block nor call the Addon.
func NewAddon(ctx context.Context, config Config, changed func()) (*Addon, error) {
	p, err := newProxy(ctx, config)
	if err != nil {
		return nil, err
	}
	if changed != nil {
		p.changed = changed
	}
	return extend(p, ports.DefaultOptions(streamMemory))
}

// extend starts a Proxy's data path, with the add-on's parts in it.
func extend(p *Proxy, options ports.Options) (*Addon, error) {
	a := &Addon{Proxy: p, clock: options.Clock, published: &publishedPorts{targets: targets{}}, filter: newAddonFilter(p)}
	p.further = a.published
	a.SetFixesForHeld(nil)
	p.knownFix = a.fixForHeld
	options.Filter = a.filter
	var err error
	a.table, err = p.startTable(options)
	if err != nil {
		return nil, fmt.Errorf("starting the %s localhost proxy: %w", p.config.Family, err)
	}
	return a, nil
}

// Release closes every port for good, so that a successor can bind it. Open
// TCP connections go on until they end or until [Shutdown].
func (a *Addon) Release() {
	a.Settle(true)
	a.release()
}

// MaxDescriptors returns how many the process may have open before its proxies turn clients away.
func MaxDescriptors() int {
	ceiling, _ := sock.Ceilings()
	return ceiling
}

package localhostproxy

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// Shutdown keeps the proxies serving until the TCP connections that are open now
// have ended. Then it closes their ports, and waits for those that came meanwhile.
// Once ctx is done it waits no longer, and resets the connections that remain. It
// returns when every socket and goroutine of the proxies is gone.
func Shutdown(ctx context.Context, proxies ...*Proxy) {
	proxies = slices.DeleteFunc(slices.Clone(proxies), func(p *Proxy) bool { return p == nil })
	drain(ctx, proxies)
	for _, p := range proxies {
		p.release()
	}
	drain(ctx, proxies)
	for _, p := range proxies {
		reset := p.path.Stop()
		if len(reset) > 0 {
			p.logger.Info("Resetting the localhost connections that are still open",
				"connections", len(reset), "services", servicesOf(reset))
		}
	}
}

// release closes every port for good. Open TCP connections go on.
func (p *Proxy) release() {
	p.syncMu.Lock()
	defer p.syncMu.Unlock()
	p.path.Release()
	p.setSkipped(nil)
	p.released = true
}

// servicesOf names the first few Services that have connections.
func servicesOf(links []link.Link) []string {
	const most = 20
	names := sets.New[string]()
	for _, l := range links {
		names.Insert(l.Service.Namespace + "/" + l.Service.Name)
	}
	if names.Len() > most {
		return append(sets.List(names)[:most], fmt.Sprintf("and %d more", names.Len()-most))
	}
	return sets.List(names)
}

// drain waits until the connections that are open now have ended, or ctx is done.
func drain(ctx context.Context, proxies []*Proxy) {
	var drains []<-chan struct{}
	for _, p := range proxies {
		open, drained := p.path.Drain()
		p.logger.V(2).Info("Waiting for open connections to end", "connections", open)
		drains = append(drains, drained)
	}
	for _, drained := range drains {
		select {
		case <-drained:
		case <-ctx.Done():
		}
	}
}

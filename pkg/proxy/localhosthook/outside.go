package localhosthook

// This file has what only programs outside Kubernetes' tree need. The patch series leaves it out.

import (
	"context"
	"os"
	"time"

	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// The program must have registered these gates.
const (
	// Gate serves TCP NodePorts on loopback from userspace, and UDPGate does the same for UDP.
	Gate    = gate
	UDPGate = udpGate
)

// FitMemory divides the cgroup's memory limit between streams and Go's runtime, for a program that has no Set.
func FitMemory(logger klog.Logger) {
	fitMemory(logger, os.DirFS("/"))
}

// Proxies has the localhost proxies of a program that has no Set. Every Add comes before Run.
type Proxies proxies

// Add takes a proxy, with the Config that it was made from.
func (ps Proxies) Add(logger klog.Logger, proxy *localhostproxy.Proxy, config localhostproxy.Config) {
	proxies(ps).add(logger, proxy, config)
}

// Run is like [Set.Run], and calls stopping before the drain.
func (ps Proxies) Run(ctx context.Context, timeout time.Duration, serve func() error, stopping func()) error {
	err := awaitStop(ctx, serve)
	stopping()
	proxies(ps).drain(ctx, timeout, err)
	return err
}

// Proxy is for a caller that has maps of its own, in place of calling Sync. It
// is nil if the family has no address to serve.
func (h *Hook) Proxy() *localhostproxy.Proxy {
	if h == nil {
		return nil
	}
	return h.proxy
}

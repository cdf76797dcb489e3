package localhosthook

import (
	"context"
	"maps"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// Proxies has the localhost proxies of one process. Every Add comes before Run.
type Proxies map[v1.IPFamily]*localhostproxy.Proxy

// Add takes a proxy, with the Config that it was made from.
func (ps Proxies) Add(logger klog.Logger, proxy *localhostproxy.Proxy, config localhostproxy.Config) {
	ps[config.Family] = proxy
	logger.Info("Localhost NodePorts are served from userspace",
		"ipFamily", config.Family, "addresses", config.Addresses, "udp", config.UDP)
}

// Run calls serve. Once that has returned or the process is told to stop, it calls
// stopping, and gives the open connections until the timeout to end. After a signal
// the result is nil, and serve goes on running, so that syncs can continue.
func (ps Proxies) Run(ctx context.Context, timeout time.Duration, serve func() error, stopping func()) error {
	signalled, stopCatching := signal.NotifyContext(ctx, syscall.SIGTERM, os.Interrupt)
	result := make(chan error, 1)
	go func() { result <- serve() }()
	var err error
	select {
	case err = <-result:
	case <-signalled.Done():
	}
	// From here a signal has its usual effect, and cuts the drain short.
	stopCatching()
	stopping()
	klog.FromContext(ctx).Info("Exiting once the open localhost connections have ended", "timeout", timeout, "cause", err)

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	localhostproxy.Shutdown(ctx, slices.Collect(maps.Values(ps))...)
	return err
}

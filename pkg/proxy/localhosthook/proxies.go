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

// proxies has the localhost proxies of one process.
type proxies map[v1.IPFamily]*localhostproxy.Proxy

// add takes a proxy, with the Config that it was made from.
func (ps proxies) add(logger klog.Logger, proxy *localhostproxy.Proxy, config localhostproxy.Config) {
	ps[config.Family] = proxy
	logger.Info("Localhost NodePorts are served from userspace",
		"ipFamily", config.Family, "addresses", config.Addresses, "udp", config.UDP)
}

// awaitStop calls serve, and waits until that has returned or the process is told to stop. After a signal
// the result is nil, and serve goes on running, so that syncs can continue. A further signal has its usual effect.
func awaitStop(ctx context.Context, serve func() error) error {
	signalled, stopCatching := signal.NotifyContext(ctx, syscall.SIGTERM, os.Interrupt)
	defer stopCatching()
	result := make(chan error, 1)
	go func() { result <- serve() }()
	select {
	case err := <-result:
		return err
	case <-signalled.Done():
		return nil
	}
}

// drain gives the open connections until the timeout to end.
func (ps proxies) drain(ctx context.Context, timeout time.Duration, cause error) {
	klog.FromContext(ctx).Info("Exiting once the open localhost connections have ended", "timeout", timeout, "cause", cause)
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	localhostproxy.Shutdown(ctx, slices.Collect(maps.Values(ps))...)
}

//go:build linux

package addon

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"
)

const metricsRetry = 500 * time.Millisecond

// serveMetrics serves /metrics until ctx is done. It keeps trying to bind,
// because during a rollout the old pod has the port.
func serveMetrics(ctx context.Context, addr netip.AddrPort) {
	if !addr.IsValid() {
		return
	}
	mux := http.NewServeMux()
	mux.Handle("/metrics", legacyregistry.Handler())
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() })

	reported := false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		listener, err := net.Listen("tcp", addr.String())
		if err == nil {
			klog.FromContext(ctx).V(2).Info("Serving metrics", "address", addr)
			err = server.Serve(listener)
		}
		if ctx.Err() == nil && !reported {
			klog.FromContext(ctx).Info("Cannot serve metrics yet, as is usual during a rollout; still trying", "address", addr, "err", err)
			reported = true
		}
	}, metricsRetry)
}

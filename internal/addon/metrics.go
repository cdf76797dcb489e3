//go:build linux

package addon

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
)

const metricsRetry = 500 * time.Millisecond

func registerMetrics(synced <-chan struct{}) {
	buildInfo := metrics.NewGauge(&metrics.GaugeOpts{
		Subsystem:      "kubeproxy",
		Name:           "localhost_nodeport_build_info",
		Help:           "Always 1, with the add-on's version as a label",
		ConstLabels:    map[string]string{"version": buildinfo.Version()},
		StabilityLevel: metrics.ALPHA,
	})
	legacyregistry.MustRegister(buildInfo)
	buildInfo.Set(1)
	legacyregistry.RawMustRegister(metrics.NewGaugeFunc(&metrics.GaugeOpts{
		Subsystem:      "kubeproxy",
		Name:           "localhost_nodeport_synced",
		Help:           "1 once the add-on has listed Services and EndpointSlices, and until then 0",
		StabilityLevel: metrics.ALPHA,
	}, func() float64 {
		if isClosed(synced) {
			return 1
		}
		return 0
	}))
}

// serveMetrics serves /metrics until ctx is done. It keeps trying to bind,
// because during a rollout the old pod has the port.
func serveMetrics(ctx context.Context, addr netip.AddrPort, synced <-chan struct{}) {
	if !addr.IsValid() {
		return
	}
	registerMetrics(synced)
	mux := http.NewServeMux()
	mux.Handle("/metrics", legacyregistry.Handler())
	server := newBoundedServer(mux)
	context.AfterFunc(ctx, server.close)

	reported := false
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		listener, err := net.Listen("tcp", addr.String())
		if err == nil {
			klog.FromContext(ctx).V(2).Info("Serving metrics", "address", addr)
			err = server.serve(listener)
		}
		if ctx.Err() == nil && !reported {
			klog.FromContext(ctx).Info("Cannot serve metrics yet, as is usual during a rollout; still trying", "address", addr, "err", err)
			reported = true
		}
	}, metricsRetry)
}

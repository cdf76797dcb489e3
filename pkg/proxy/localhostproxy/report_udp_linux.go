package localhostproxy

import (
	"k8s.io/component-base/metrics"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

// udpReporter adds what only flows have.
type udpReporter struct {
	*trafficReporter
	evicted metrics.CounterMetric
	dropped map[udp.Drop]metrics.CounterMetric
}

func newUDPReporter(common *reporting) *udpReporter {
	r := &udpReporter{trafficReporter: newTrafficReporter(common, link.UDP)}
	r.evicted = evictedFlows.WithLabelValues(r.labels()...)
	r.dropped = map[udp.Drop]metrics.CounterMetric{
		udp.NoFlow:     droppedDatagrams.WithLabelValues(r.labels("no_flow")...),
		udp.Rejected:   droppedDatagrams.WithLabelValues(r.labels("endpoint_failed")...),
		udp.SendFailed: droppedDatagrams.WithLabelValues(r.labels("send_failed")...),
		udp.QueueFull:  droppedDatagrams.WithLabelValues(r.labels("queue_full")...),
	}
	return r
}

func (r *udpReporter) Dropped(why udp.Drop, datagrams int) {
	r.dropped[why].Add(float64(datagrams))
}

func (r *udpReporter) Evicted() {
	r.evicted.Inc()
}

func (r *udpReporter) Opened(l link.Link) {
	r.connected.Inc()
	if logger := r.logger.V(4); logger.Enabled() {
		logger.Info("Opened a localhost UDP flow",
			"client", l.Client, "socket", r.socket(l.Port), "service", refTo(l.Service), "endpoint", l.Endpoint)
	}
}

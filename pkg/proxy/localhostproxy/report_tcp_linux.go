package localhostproxy

import (
	"net/netip"
	"time"

	"k8s.io/component-base/metrics"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// tcpReporter adds what only connections have.
type tcpReporter struct {
	*trafficReporter
	dialTime metrics.ObserverMetric
}

func newTCPReporter(common *reporting) *tcpReporter {
	r := &tcpReporter{trafficReporter: newTrafficReporter(common, link.TCP)}
	r.dialTime = dialDuration.WithLabelValues(r.labels()...)
	return r
}

func (r *tcpReporter) Connected(l link.Link, took time.Duration) {
	r.connected.Inc()
	r.dialTime.Observe(took.Seconds())
	if logger := r.logger.V(4); logger.Enabled() {
		logger.Info("Connected a localhost client",
			"client", l.Client, "socket", r.socket(l.Port), "service", refTo(l.Service), "endpoint", l.Endpoint)
	}
}

func (r *tcpReporter) Ended(l link.Link, e relay.Ending) {
	logger := r.logger.V(4)
	if !logger.Enabled() {
		return
	}
	how := "reset"
	if e.Clean {
		how = "closed"
	}
	logger.Info("Localhost connection ended",
		"client", l.Client, "service", refTo(l.Service), "how", how, "bytesToEndpoint", e.ToEndpoint, "bytesToClient", e.ToClient)
}

func (r *tcpReporter) Crowded(service link.Service, port netip.AddrPort) {
	if logger, due := r.loggerFor(atLimit, service); due {
		logger.Error(nil, "Leaving a Service's localhost clients in the accept queue, because those that wait for its pods "+
			"have its share of the open files (RLIMIT_NOFILE) or of the memory; check that its pods answer",
			"socket", r.socket(port), "openFilesLimit", sock.OpenFilesLimit())
	}
}

func (r *tcpReporter) HeldBack(service link.Service) {
	if logger, due := r.loggerFor(heldBack, service); due {
		logger.Error(nil, "Giving a Service's localhost streams small buffers, because stalled ones hold its share of the memory; "+
			"check that its clients and pods read, or raise the memory limit")
	}
}

func (r *tcpReporter) AcceptFailed(port netip.AddrPort, err error) {
	failures := r.faults.count(fault{kind: acceptFailing}, time.Now())
	if failures > 0 {
		r.logger.Error(err, "Cannot accept localhost connections; still trying", "socket", r.socket(port), "failures", failures)
	}
}

package localhostproxy

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const noEndpointAnswers = "No endpoint of a Service answers on behalf of a localhost client; " +
	"check its pods, its targetPort and network policies"

// reporting is what the reporters of one IP family share.
type reporting struct {
	logger klog.Logger
	config Config
	faults faultLog
}

func newReporting(logger klog.Logger, config Config) *reporting {
	return &reporting{logger: logger, config: config}
}

// trafficReporter turns what happens to one protocol's clients into metrics and
// logs. Looking its series up once keeps label hashing off the data path, and
// shows each from the start, at zero.
type trafficReporter struct {
	*reporting
	protocol link.Protocol

	active                                            metrics.GaugeMetric
	sent                                              [2]metrics.CounterMetric
	connected, endpointsFailed, overLimit, localError metrics.CounterMetric
	refused, silent, unreachable                      metrics.CounterMetric
}

func newTrafficReporter(common *reporting, protocol link.Protocol) *trafficReporter {
	r := &trafficReporter{reporting: common, protocol: protocol}
	r.active = activeConnections.WithLabelValues(r.labels()...)
	r.connected = connections.WithLabelValues(r.labels("connected")...)
	r.endpointsFailed = connections.WithLabelValues(r.labels("endpoints_failed")...)
	r.overLimit = connections.WithLabelValues(r.labels("over_limit")...)
	r.localError = connections.WithLabelValues(r.labels("local_error")...)
	r.refused = dialFailures.WithLabelValues(r.labels("refused")...)
	r.silent = dialFailures.WithLabelValues(r.labels("timeout")...)
	r.unreachable = dialFailures.WithLabelValues(r.labels("unreachable")...)
	r.sent[link.ToClient] = relayedBytes.WithLabelValues(r.labels("to_client")...)
	r.sent[link.ToEndpoint] = relayedBytes.WithLabelValues(r.labels("to_endpoint")...)

	// The ports' series show from the start too.
	listeners.WithLabelValues(r.labels()...)
	listenerFailures.WithLabelValues(r.labels()...)
	for _, reason := range unservedReasons {
		unservedPorts.WithLabelValues(r.labels(reason)...)
	}
	return r
}

// labels returns the values of ip_family and protocol, and then any others.
func (r *trafficReporter) labels(others ...string) []string {
	return append([]string{string(r.config.Family), string(r.protocol)}, others...)
}

func (r *trafficReporter) Active(change int) {
	r.active.Add(float64(change))
}

func (r *trafficReporter) Sent(to link.Direction, bytes int) {
	r.sent[to].Add(float64(bytes))
}

func (r *trafficReporter) socket(port netip.AddrPort) link.Socket {
	return link.Socket{Address: port, Protocol: r.protocol}
}

func (r *trafficReporter) EndpointFailed(l link.Link, err error) {
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		r.refused.Inc()
	case errors.Is(err, unix.ETIMEDOUT):
		r.silent.Inc()
	default:
		r.unreachable.Inc()
	}
	r.logger.V(4).Info("Endpoint failed", "socket", r.socket(l.Port), "endpoint", l.Endpoint, "err", err)
}

func (r *trafficReporter) TurnedAway(l link.Link, err error) {
	switch {
	case sock.IsOverLimit(err):
		r.overLimit.Inc()
		r.reportLimit(l.Service, err)
	case errors.Is(err, share.ErrMemoryLimit):
		r.overLimit.Inc()
		r.reportMemoryLimit(l.Service, err)
	case sock.IsLocal(err):
		r.localError.Inc()
		r.reportShortage(l.Service, err)
	default:
		r.endpointsFailed.Inc()
		r.AllFailing(l, err)
	}
}

// loggerFor returns one that names the fault's Service and counts its occurrences. It returns
// false if the fault has been logged lately.
func (r *trafficReporter) loggerFor(kind faultKind, service link.Service) (klog.Logger, bool) {
	clients := r.faults.count(fault{kind, service}, time.Now())
	if clients == 0 {
		return klog.Logger{}, false
	}
	return klog.LoggerWithValues(r.logger, "service", refTo(service), "portName", service.Port, "clients", clients), true
}

func (r *trafficReporter) reportLimit(service link.Service, err error) {
	if logger, due := r.loggerFor(atLimit, service); due {
		logger.Error(err, "Turning a Service's localhost clients away at its share of the open files; "+
			"check that its pods answer, or raise the limit (RLIMIT_NOFILE)", "openFilesLimit", sock.OpenFilesLimit())
	}
}

func (r *trafficReporter) reportMemoryLimit(service link.Service, err error) {
	if logger, due := r.loggerFor(outOfMemory, service); due {
		logger.Error(err, "Turning a Service's localhost clients away at its share of the memory; "+
			"check that its clients and pods read, or raise the memory limit")
	}
}

func (r *trafficReporter) reportShortage(service link.Service, err error) {
	if logger, due := r.loggerFor(nodeShortage, service); due {
		logger.Error(err, "Turning localhost clients away for lack of ephemeral ports or memory on this node; "+
			"check the sysctl net.ipv4.ip_local_port_range")
	}
}

func (r *trafficReporter) AllFailing(l link.Link, err error) {
	if logger, due := r.loggerFor(allFailing, l.Service); due {
		logger.Error(err, noEndpointAnswers, "socket", r.socket(l.Port))
	}
}

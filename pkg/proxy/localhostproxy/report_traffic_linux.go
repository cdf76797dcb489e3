package localhostproxy

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

const noEndpointAnswers = "No endpoint of a Service answers on behalf of a localhost client; " +
	"check its pods, its targetPort and network policies"

// trafficReporter turns what happens to one protocol's clients into metrics and
// logs. Looking its series up once keeps label hashing off the data path, and
// shows each from the start, at zero.
type trafficReporter struct {
	logger   klog.Logger
	faults   *faultLog
	protocol link.Protocol

	active                                            metrics.GaugeMetric
	sent                                              [2]metrics.CounterMetric
	connected, endpointsFailed, overLimit, localError metrics.CounterMetric
	refused, silent, unreachable                      metrics.CounterMetric
	// TCP has the first of these, and UDP the others.
	dialTime metrics.ObserverMetric
	evicted  metrics.CounterMetric
	dropped  map[udp.Drop]metrics.CounterMetric
}

func (p *Proxy) newTrafficReporter(faults *faultLog, protocol v1.Protocol) *trafficReporter {
	labels := []string{string(p.config.Family), string(protocol)}
	series := func(vec *metrics.CounterVec, label string) metrics.CounterMetric {
		return vec.WithLabelValues(append(labels, label)...)
	}
	r := &trafficReporter{
		logger:          p.logger,
		faults:          faults,
		protocol:        link.Protocol(protocol),
		active:          activeConnections.WithLabelValues(labels...),
		connected:       series(connections, "connected"),
		endpointsFailed: series(connections, "endpoints_failed"),
		overLimit:       series(connections, "over_limit"),
		localError:      series(connections, "local_error"),
		refused:         series(dialFailures, "refused"),
		silent:          series(dialFailures, "timeout"),
		unreachable:     series(dialFailures, "unreachable"),
	}
	r.sent[link.ToClient] = series(relayedBytes, "to_client")
	r.sent[link.ToEndpoint] = series(relayedBytes, "to_endpoint")
	if protocol == v1.ProtocolTCP {
		r.dialTime = dialDuration.WithLabelValues(labels...)
	} else {
		r.evicted = evictedFlows.WithLabelValues(labels...)
		r.dropped = map[udp.Drop]metrics.CounterMetric{
			udp.NoFlow:     series(droppedDatagrams, "no_flow"),
			udp.Rejected:   series(droppedDatagrams, "endpoint_failed"),
			udp.SendFailed: series(droppedDatagrams, "send_failed"),
			udp.QueueFull:  series(droppedDatagrams, "queue_full"),
		}
	}
	// The ports' series show from the start too.
	listeners.WithLabelValues(labels...)
	listenerFailures.WithLabelValues(labels...)
	for _, reason := range unservedReasons {
		unservedPorts.WithLabelValues(append(labels, reason)...)
	}
	return r
}

func (r *trafficReporter) Active(change int) {
	r.active.Add(float64(change))
}

func (r *trafficReporter) Sent(to link.Direction, bytes int) {
	r.sent[to].Add(float64(bytes))
}

func (r *trafficReporter) Dropped(why udp.Drop, datagrams int) {
	r.dropped[why].Add(float64(datagrams))
}

func (r *trafficReporter) Evicted() {
	r.evicted.Inc()
}

func (r *trafficReporter) socket(port netip.AddrPort) link.Socket {
	return link.Socket{Address: port, Protocol: r.protocol}
}

func (r *trafficReporter) Connected(l link.Link, took time.Duration) {
	r.connected.Inc()
	r.dialTime.Observe(took.Seconds())
	if logger := r.logger.V(4); logger.Enabled() {
		logger.Info("Connected a localhost client",
			"client", l.Client, "socket", r.socket(l.Port), "service", refTo(l.Service), "endpoint", l.Endpoint)
	}
}

func (r *trafficReporter) Opened(l link.Link) {
	r.connected.Inc()
	if logger := r.logger.V(4); logger.Enabled() {
		logger.Info("Opened a localhost UDP flow",
			"client", l.Client, "socket", r.socket(l.Port), "service", refTo(l.Service), "endpoint", l.Endpoint)
	}
}

func (r *trafficReporter) Ended(l link.Link, e relay.Ending) {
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

func (r *trafficReporter) Crowded(service link.Service, port netip.AddrPort) {
	if logger, due := r.loggerFor(atLimit, service); due {
		logger.Error(nil, "Leaving a Service's localhost clients in the accept queue, because those that wait for its pods "+
			"have its share of the open files (RLIMIT_NOFILE) or of the memory; check that its pods answer",
			"socket", r.socket(port), "openFilesLimit", sock.OpenFilesLimit())
	}
}

func (r *trafficReporter) HeldBack(service link.Service) {
	if logger, due := r.loggerFor(heldBack, service); due {
		logger.Error(nil, "Giving a Service's localhost streams small buffers, because stalled ones hold its share of the memory; "+
			"check that its clients and pods read, or raise the memory limit")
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

func (r *trafficReporter) AcceptFailed(port netip.AddrPort, err error) {
	failures := r.faults.count(fault{kind: acceptFailing}, time.Now())
	if failures > 0 {
		r.logger.Error(err, "Cannot accept localhost connections; still trying", "socket", r.socket(port), "failures", failures)
	}
}

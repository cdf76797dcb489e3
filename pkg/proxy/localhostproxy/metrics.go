package localhostproxy

import (
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const subsystem = "kubeproxy"

var (
	listeners = metrics.NewGaugeVec(&metrics.GaugeOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_listeners",
		Help:           "Sockets that the localhost proxy has bound, with or without endpoints",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol"})
	listenerFailures = metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_listener_creation_failures_total",
		Help:           "Failed attempts to bind a socket, retries included",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol"})
	unservedPorts = metrics.NewGaugeVec(&metrics.GaugeOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_unserved_ports",
		Help:           "Ports that the localhost proxy does not serve now, by reason",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol", "reason"})
	connections = metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_connections_total",
		Help:           "TCP connections and UDP flows that clients began, by how setting them up ended",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol", "result"})
	activeConnections = metrics.NewGaugeVec(&metrics.GaugeOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_active_connections",
		Help:           "Open TCP connections and UDP flows",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol"})
	relayedBytes = metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_bytes_total",
		Help:           "Payload bytes relayed, counted as they pass",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol", "direction"})
	dialFailures = metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_dial_failures_total",
		Help:           "Times that an endpoint failed to answer, whether or not another one then did",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol", "reason"})
	dialDuration = metrics.NewHistogramVec(&metrics.HistogramOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_dial_duration_seconds",
		Help:           "Time from accepting a client to reaching an endpoint, failover included",
		Buckets:        metrics.ExponentialBuckets(0.000125, 2, 17),
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol"})
	droppedDatagrams = metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_dropped_datagrams_total",
		Help:           "UDP datagrams that the localhost proxy could not pass on, by reason",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol", "reason"})
	evictedFlows = metrics.NewCounterVec(&metrics.CounterOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_evicted_flows_total",
		Help:           "UDP flows that were ended before their idle timeout to make room for new ones",
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family", "protocol"})
	syncDuration = metrics.NewHistogramVec(&metrics.HistogramOpts{
		Subsystem:      subsystem,
		Name:           "localhost_nodeport_sync_duration_seconds",
		Help:           "Time that one sync of the localhost proxy's sockets took",
		Buckets:        metrics.ExponentialBuckets(0.000125, 2, 15),
		StabilityLevel: metrics.ALPHA,
	}, []string{"ip_family"})
)

// registerMetrics waits for the first Proxy, so that a process without one
// shows none of the series.
var registerMetrics = sync.OnceFunc(func() {
	legacyregistry.MustRegister(listeners, listenerFailures, unservedPorts, connections, activeConnections,
		relayedBytes, dialFailures, dialDuration, syncDuration)
	legacyregistry.MustRegister(droppedDatagrams, evictedFlows)
	legacyregistry.RawMustRegister(
		metrics.NewGaugeFunc(&metrics.GaugeOpts{
			Subsystem:      subsystem,
			Name:           "localhost_nodeport_stream_memory_bytes",
			Help:           "Memory that TCP streams hold or have been allowed, the kernel's buffers included",
			StabilityLevel: metrics.ALPHA,
		}, func() float64 {
			used, _ := streamMemory.Use()
			return float64(used)
		}),
		metrics.NewGaugeFunc(&metrics.GaugeOpts{
			Subsystem:      subsystem,
			Name:           "localhost_nodeport_stream_memory_limit_bytes",
			Help:           "Memory that all TCP streams together may hold",
			StabilityLevel: metrics.ALPHA,
		}, func() float64 {
			_, limit := streamMemory.Use()
			return float64(limit)
		}),
	)
})

// These are the reasons for which a port is not served.
const (
	reasonBindFailed          = "bind_failed"
	reasonEndpointsFailing    = "endpoints_failing"
	reasonNoEndpoints         = "no_endpoints"
	reasonProtocolDisabled    = "protocol_disabled"
	reasonProtocolUnsupported = "protocol_unsupported"
)

// meterSkipped moves the count of NodePorts that get no socket because of
// their protocol.
func meterSkipped(family v1.IPFamily, before, after map[v1.Protocol]int) {
	reasons := map[v1.Protocol]string{v1.ProtocolUDP: reasonProtocolDisabled, v1.ProtocolSCTP: reasonProtocolUnsupported}
	for protocol, reason := range reasons {
		change := after[protocol] - before[protocol]
		unservedPorts.WithLabelValues(string(family), string(protocol), reason).Add(float64(change))
	}
}

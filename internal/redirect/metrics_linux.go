package redirect

import (
	"net/netip"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

var redirectedPorts = metrics.NewGaugeVec(&metrics.GaugeOpts{
	Subsystem:      "kubeproxy",
	Name:           "localhost_nodeport_redirected_ports",
	Help:           "Sockets whose clients the kernel sends straight to the cluster IP",
	StabilityLevel: metrics.ALPHA,
}, []string{"ip_family", "protocol"})

var registerMetric = sync.OnceFunc(func() {
	legacyregistry.MustRegister(redirectedPorts)
	meter(netip.IPv4Unspecified(), 0)
	meter(netip.IPv6Unspecified(), 0)
})

func meter(addr netip.Addr, change float64) {
	family := v1.IPv6Protocol
	if addr.Is4() {
		family = v1.IPv4Protocol
	}
	redirectedPorts.WithLabelValues(string(family), string(v1.ProtocolTCP)).Add(change)
}

package localhostprovider

import (
	"fmt"
	"net"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	apiservice "k8s.io/kubernetes/pkg/api/v1/service"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// servicePort is a proxy.ServicePort that reads from the informer's object. It
// shows the Service without its external and load-balancer addresses, which
// play no part in choosing an endpoint for a socket on the node.
type servicePort struct {
	service *v1.Service
	port    *v1.ServicePort
	family  v1.IPFamily
	gap     localhostproxy.SliceGap
}

func (s *servicePort) String() string {
	return fmt.Sprintf("%s:%d/%s", s.ClusterIP(), s.Port(), s.Protocol())
}

func (s *servicePort) ClusterIP() net.IP {
	return netutils.ParseIPSloppy(proxyutil.GetClusterIPByFamily(s.family, s.service))
}

func (s *servicePort) StickyMaxAgeSeconds() int {
	config := s.service.Spec.SessionAffinityConfig
	if s.SessionAffinityType() != v1.ServiceAffinityClientIP || config == nil || config.ClientIP == nil {
		return 0
	}
	return int(ptr.Deref(config.ClientIP.TimeoutSeconds, 0))
}

func (s *servicePort) UsesClusterEndpoints() bool {
	return s.ExternallyAccessible() || !s.InternalPolicyLocal()
}

func (s *servicePort) UsesLocalEndpoints() bool {
	return s.ExternallyAccessible() && s.ExternalPolicyLocal() || s.InternalPolicyLocal()
}

func (s *servicePort) SessionAffinityType() v1.ServiceAffinity { return s.service.Spec.SessionAffinity }

// UID lets Events about the port show in "kubectl describe".
func (s *servicePort) UID() types.UID { return s.service.UID }

// SliceGap lets the status say why the port has no endpoint.
func (s *servicePort) SliceGap() localhostproxy.SliceGap { return s.gap }

func (s *servicePort) Port() int                  { return int(s.port.Port) }
func (s *servicePort) Protocol() v1.Protocol      { return s.port.Protocol }
func (s *servicePort) NodePort() int              { return int(s.port.NodePort) }
func (s *servicePort) HealthCheckNodePort() int   { return int(s.service.Spec.HealthCheckNodePort) }
func (s *servicePort) ExternalPolicyLocal() bool  { return apiservice.ExternalPolicyLocal(s.service) }
func (s *servicePort) InternalPolicyLocal() bool  { return apiservice.InternalPolicyLocal(s.service) }
func (s *servicePort) ExternallyAccessible() bool { return s.port.NodePort != 0 }

func (*servicePort) ExternalIPs() []net.IP                  { return nil }
func (*servicePort) LoadBalancerVIPs() []net.IP             { return nil }
func (*servicePort) LoadBalancerSourceRanges() []*net.IPNet { return nil }

// endpoint is a proxy.Endpoint that reads from the informer's object. There can
// be tens of thousands, so it keeps not even its parsed address.
type endpoint struct {
	source *discoveryv1.Endpoint
	port   uint16
	local  bool
}

// addr is not valid if the object has no IP address.
func (e *endpoint) addr() netip.AddrPort {
	if len(e.source.Addresses) == 0 {
		return netip.AddrPort{}
	}
	ip, _ := netip.AddrFromSlice(netutils.ParseIPSloppy(e.source.Addresses[0]))
	return netip.AddrPortFrom(ip.Unmap(), e.port)
}

func (e *endpoint) String() string      { return e.addr().String() }
func (e *endpoint) IP() string          { return e.addr().Addr().String() }
func (e *endpoint) Port() int           { return int(e.port) }
func (e *endpoint) IsLocal() bool       { return e.local }
func (e *endpoint) IsReady() bool       { return ptr.Deref(e.source.Conditions.Ready, true) }
func (e *endpoint) IsServing() bool     { return ptr.Deref(e.source.Conditions.Serving, true) }
func (e *endpoint) IsTerminating() bool { return ptr.Deref(e.source.Conditions.Terminating, false) }

func (e *endpoint) ZoneHints() sets.Set[string] {
	if e.source.Hints == nil {
		return nil
	}
	return hintNames(e.source.Hints.ForZones)
}

func (e *endpoint) NodeHints() sets.Set[string] {
	if e.source.Hints == nil {
		return nil
	}
	return hintNames(e.source.Hints.ForNodes)
}

func hintNames[Hint discoveryv1.ForZone | discoveryv1.ForNode](hints []Hint) sets.Set[string] {
	names := sets.New[string]()
	for _, hint := range hints {
		names.Insert(discoveryv1.ForZone(hint).Name)
	}
	return names
}

package localhostproxy

import (
	"fmt"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"
	"k8s.io/utils/ptr"
)

const thisNode = "node-a"

// cluster turns API objects into maps through the change trackers, as a
// proxier does.
type cluster struct {
	serviceChanges  *proxy.ServiceChangeTracker
	endpointChanges *proxy.EndpointsChangeTracker
	services        proxy.ServicePortMap
	endpoints       proxy.EndpointsMap
	topologyLabels  map[string]string

	// stored and storedSlices are what an informer would hold, by Service name.
	stored       map[string]*v1.Service
	storedSlices map[string][]*discovery.EndpointSlice
}

func newCluster(family v1.IPFamily) *cluster {
	return &cluster{
		serviceChanges:  proxy.NewServiceChangeTracker(family, nil, nil),
		endpointChanges: proxy.NewEndpointsChangeTracker(family, thisNode, nil, nil),
		services:        proxy.ServicePortMap{},
		endpoints:       proxy.EndpointsMap{},
		topologyLabels:  map[string]string{},
		stored:          map[string]*v1.Service{},
		storedSlices:    map[string][]*discovery.EndpointSlice{},
	}
}

// put creates or updates a Service, and makes pods its only endpoints.
func (c *cluster) put(service *v1.Service, pods ...pod) {
	c.serviceChanges.Update(c.stored[service.Name], service)
	c.stored[service.Name] = service.DeepCopy()
	c.putSlices(service.Name, slicesFor(service, pods))
}

func (c *cluster) delete(service *v1.Service) {
	c.serviceChanges.Update(c.stored[service.Name], nil)
	delete(c.stored, service.Name)
	c.putSlices(service.Name, nil)
}

func (c *cluster) putSlices(service string, slices []*discovery.EndpointSlice) {
	current := map[string]bool{}
	for _, slice := range slices {
		current[slice.Name] = true
		c.endpointChanges.EndpointSliceUpdate(slice, false)
	}
	for _, slice := range c.storedSlices[service] {
		if !current[slice.Name] {
			c.endpointChanges.EndpointSliceUpdate(slice, true)
		}
	}
	c.storedSlices[service] = slices
}

// flush brings the maps up to date.
func (c *cluster) flush() {
	c.services.Update(c.serviceChanges)
	c.endpoints.Update(c.endpointChanges)
}

// slicesFor makes one slice for each family and target port among pods.
func slicesFor(service *v1.Service, pods []pod) []*discovery.EndpointSlice {
	var slices []*discovery.EndpointSlice
	byName := map[string]*discovery.EndpointSlice{}
	for _, p := range pods {
		family := familyOf(p.addr.Addr())
		name := fmt.Sprintf("%s-%s-%d", service.Name, family, p.addr.Port())
		slice := byName[name]
		if slice == nil {
			slice = &discovery.EndpointSlice{
				ObjectMeta:  metav1.ObjectMeta{Namespace: service.Namespace, Name: name, Labels: map[string]string{discovery.LabelServiceName: service.Name}},
				AddressType: discovery.AddressType(family),
			}
			for _, port := range service.Spec.Ports {
				slice.Ports = append(slice.Ports, discovery.EndpointPort{Name: &port.Name, Protocol: &port.Protocol, Port: ptr.To(int32(p.addr.Port()))})
			}
			byName[name], slices = slice, append(slices, slice)
		}
		endpoint := p.endpoint
		endpoint.Addresses = []string{p.addr.Addr().String()}
		slice.Endpoints = append(slice.Endpoints, endpoint)
	}
	return slices
}

// An edit changes the Service that newService makes.
type edit func(*v1.ServiceSpec)

// newService returns a dual-stack Service with one TCP NodePort.
func newService(name string, nodePort uint16, edits ...edit) *v1.Service {
	service := &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
		Spec: v1.ServiceSpec{
			Type:       v1.ServiceTypeNodePort,
			IPFamilies: []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol},
			ClusterIP:  "10.96.0.10",
			ClusterIPs: []string{"10.96.0.10", "fd00:96::10"},
			Ports:      []v1.ServicePort{{Name: "TCP", Protocol: v1.ProtocolTCP, Port: 80, NodePort: int32(nodePort)}},
		},
	}
	for _, edit := range edits {
		edit(&service.Spec)
	}
	return service
}

// over gives the Service one port for each protocol, all with the same number.
func over(protocols ...v1.Protocol) edit {
	return func(spec *v1.ServiceSpec) {
		port := spec.Ports[0]
		spec.Ports = nil
		for _, protocol := range protocols {
			port.Name, port.Protocol = string(protocol), protocol
			spec.Ports = append(spec.Ports, port)
		}
	}
}

var (
	overUDP  = over(v1.ProtocolUDP)
	overBoth = over(v1.ProtocolTCP, v1.ProtocolUDP)
)

func externalLocal(spec *v1.ServiceSpec) {
	spec.ExternalTrafficPolicy = v1.ServiceExternalTrafficPolicyLocal
}

func internalLocal(spec *v1.ServiceSpec) {
	spec.InternalTrafficPolicy = ptr.To(v1.ServiceInternalTrafficPolicyLocal)
}

func sticky(spec *v1.ServiceSpec) {
	spec.SessionAffinity = v1.ServiceAffinityClientIP
	spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: ptr.To(v1.DefaultClientIPServiceAffinitySeconds)}}
}

func loadBalancer(spec *v1.ServiceSpec) {
	spec.Type = v1.ServiceTypeLoadBalancer
}

func clusterIPOnly(spec *v1.ServiceSpec) {
	spec.Type = v1.ServiceTypeClusterIP
	for i := range spec.Ports {
		spec.Ports[i].NodePort = 0
	}
}

func ipv4Only(spec *v1.ServiceSpec) {
	spec.IPFamilies, spec.ClusterIPs = spec.IPFamilies[:1], spec.ClusterIPs[:1]
}

func ipv6Only(spec *v1.ServiceSpec) {
	spec.IPFamilies, spec.ClusterIPs, spec.ClusterIP = spec.IPFamilies[1:], spec.ClusterIPs[1:], spec.ClusterIPs[1]
}

func portName(service *v1.Service, protocol v1.Protocol) proxy.ServicePortName {
	return proxy.ServicePortName{
		NamespacedName: types.NamespacedName{Namespace: service.Namespace, Name: service.Name},
		Port:           string(protocol),
		Protocol:       protocol,
	}
}

func nodePortOn(addr netip.Addr, service *v1.Service) netip.AddrPort {
	return netip.AddrPortFrom(addr, uint16(service.Spec.Ports[0].NodePort))
}

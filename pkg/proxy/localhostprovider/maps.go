package localhostprovider

import (
	"maps"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// familyMaps holds what a proxier of one family would hold for the wanted Services.
type familyMaps struct {
	family     v1.IPFamily
	nodeName   string
	reconciler Reconciler

	services  proxy.ServicePortMap
	endpoints proxy.EndpointsMap
	// sources has the Service behind the entries of each name.
	sources map[types.NamespacedName]*v1.Service
}

func newFamilyMaps(family v1.IPFamily, nodeName string, reconciler Reconciler) *familyMaps {
	return &familyMaps{
		family:     family,
		nodeName:   nodeName,
		reconciler: reconciler,
		services:   proxy.ServicePortMap{},
		endpoints:  proxy.EndpointsMap{},
		sources:    map[types.NamespacedName]*v1.Service{},
	}
}

func portName(service types.NamespacedName, port *v1.ServicePort) proxy.ServicePortName {
	return proxy.ServicePortName{NamespacedName: service, Port: port.Name, Protocol: port.Protocol}
}

func isProxied(service *v1.Service, family v1.IPFamily) bool {
	return !proxyutil.ShouldSkipService(service) && proxyutil.GetClusterIPByFamily(family, service) != ""
}

// apply returns the names of the entries that it has touched.
func (f *familyMaps) apply(u update) (changed []proxy.ServicePortName) {
	old := f.sources[u.name]
	if old != nil && old != u.service {
		for i := range old.Spec.Ports {
			name := portName(u.name, &old.Spec.Ports[i])
			changed = append(changed, name)
			delete(f.services, name)
			delete(f.endpoints, name)
		}
		delete(f.sources, u.name)
	}
	if u.service == nil || !isProxied(u.service, f.family) {
		return changed
	}

	f.sources[u.name] = u.service
	for i := range u.service.Spec.Ports {
		port := &u.service.Spec.Ports[i]
		name := portName(u.name, port)
		changed = append(changed, name)
		view := servicePort{service: u.service, port: port, family: f.family}
		f.endpoints[name] = f.endpointsOf(port, u.slices)
		if len(f.endpoints[name]) == 0 {
			delete(f.endpoints, name)
			view.gap = f.gapIn(u.slices, port)
		}
		// The reconciler tells by identity that only the endpoints have changed.
		if known, _ := f.services[name].(*servicePort); known == nil || *known != view {
			f.services[name] = &view
		}
	}
	return changed
}

// gapIn says why a Service's slices give no endpoint for one of its ports.
func (f *familyMaps) gapIn(endpointSlices []*discoveryv1.EndpointSlice, port *v1.ServicePort) localhostproxy.SliceGap {
	gap := localhostproxy.NoGap
	for _, slice := range endpointSlices {
		switch {
		case len(slice.Endpoints) == 0:
		case string(slice.AddressType) != string(f.family):
			gap = localhostproxy.LacksFamily
		case targetPort(port, slice) == 0:
			return localhostproxy.LacksPort
		}
	}
	return gap
}

// endpointsOf returns a port's endpoints, in order of address and once each.
func (f *familyMaps) endpointsOf(port *v1.ServicePort, endpointSlices []*discoveryv1.EndpointSlice) []proxy.Endpoint {
	found := map[netip.AddrPort]*endpoint{}
	for _, slice := range endpointSlices {
		number := targetPort(port, slice)
		if number == 0 || string(slice.AddressType) != string(f.family) {
			continue
		}
		for i := range slice.Endpoints {
			source := &slice.Endpoints[i]
			e := &endpoint{source: source, port: number, local: ptr.Equal(source.NodeName, &f.nodeName)}
			// A new pod can get the address of one that is still terminating.
			if addr := e.addr(); addr.IsValid() && (found[addr] == nil || !e.IsTerminating()) {
				found[addr] = e
			}
		}
	}

	endpoints := make([]proxy.Endpoint, len(found))
	for i, addr := range slices.SortedFunc(maps.Keys(found), netip.AddrPort.Compare) {
		endpoints[i] = found[addr]
	}
	return endpoints
}

// targetPort returns the port that a slice gives for a Service port, or 0.
func targetPort(port *v1.ServicePort, slice *discoveryv1.EndpointSlice) uint16 {
	for _, candidate := range slice.Ports {
		if ptr.Equal(candidate.Name, &port.Name) && ptr.Equal(candidate.Protocol, &port.Protocol) {
			if number := ptr.Deref(candidate.Port, 0); number == int32(uint16(number)) {
				return uint16(number)
			}
		}
	}
	return 0
}

package localhostprovider

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/go-logr/logr"
	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy"
	"k8s.io/utils/ptr"
)

const thisNode = "node-a"

var (
	bothFamilies = []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol}
	extraService = types.NamespacedName{Namespace: "ns0", Name: "svc0"}
)

// TestMapsEqualThoseOfKubernetesTrackers sends the same random events to a
// Provider and, through it, to the change trackers that every proxier uses.
func TestMapsEqualThoseOfKubernetesTrackers(t *testing.T) {
	// The trackers log each odd slice, and these are odd on purpose.
	klog.SetLogger(logr.Discard())
	t.Cleanup(klog.ClearLogger)
	compared := 0
	for seed := range uint64(60) {
		w := world{Rand: rand.New(rand.NewPCG(seed, 0)), services: map[types.NamespacedName]*v1.Service{}, slices: map[string]*discoveryv1.EndpointSlice{}}
		stock := newTrackers()
		ours := map[v1.IPFamily]*snapshot{v1.IPv4Protocol: {}, v1.IPv6Protocol: {}}
		p := New(Config{
			NodeName:      thisNode,
			Rules:         stock,
			ExtraServices: []types.NamespacedName{extraService},
			Reconcilers:   map[v1.IPFamily]Reconciler{v1.IPv4Protocol: ours[v1.IPv4Protocol], v1.IPv6Protocol: ours[v1.IPv6Protocol]},
		})
		for _, f := range p.families {
			f.reconciler = &changeChecker{t: t, next: f.reconciler}
		}
		p.OnServiceSynced()
		p.OnEndpointSlicesSynced()

		for step := range 60 {
			for range 1 + w.IntN(4) {
				w.change(p)
			}
			// Sync only when asked, so that a change that fails to ask is caught.
			select {
			case <-p.changed:
				p.syncReconcilers()
			default:
			}
			for _, family := range bothFamilies {
				want := stock.describe(family, w.wanted)
				if diff := cmp.Diff(want, ours[family].state); diff != "" {
					t.Fatalf("seed %d, step %d, %s (-trackers +provider):\n%s", seed, step, family, diff)
				}
				for _, lines := range want {
					compared += len(lines) - 1
				}
			}
		}
	}
	if compared < 10000 {
		t.Errorf("only %d endpoints were compared", compared)
	}
}

// changeChecker checks that each sync names every entry that is not the same
// as in the sync before.
type changeChecker struct {
	t         *testing.T
	next      Reconciler
	services  proxy.ServicePortMap
	endpoints proxy.EndpointsMap
}

func (c *changeChecker) Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, topologyLabels map[string]string,
	changed []proxy.ServicePortName) {
	for name := range sets.KeySet(services).Union(sets.KeySet(c.services)).Delete(changed...) {
		if services[name] != c.services[name] || !slices.Equal(endpoints[name], c.endpoints[name]) {
			c.t.Fatalf("%s has changed, but the sync names only %v", name, changed)
		}
	}
	c.services, c.endpoints = maps.Clone(services), maps.Clone(endpoints)
	c.next.Sync(services, endpoints, topologyLabels, changed)
}

// state has, for each Service port, a line about it and one per endpoint.
type state map[string][]string

func describe(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, include func(types.NamespacedName) bool) state {
	s := state{}
	for name, p := range services {
		if !include(name.NamespacedName) {
			continue
		}
		var lines []string
		for _, e := range endpoints[name] {
			lines = append(lines, fmt.Sprintln(e.String(), e.IP(), e.Port(), e.IsLocal(), e.IsReady(), e.IsServing(), e.IsTerminating(), sets.List(e.ZoneHints()), sets.List(e.NodeHints())))
		}
		slices.Sort(lines)
		s[fmt.Sprint(name, name.Protocol)] = append(lines, fmt.Sprintln(p.String(), p.ClusterIP(), p.Port(), p.Protocol(), p.NodePort(), p.HealthCheckNodePort(),
			p.SessionAffinityType(), p.StickyMaxAgeSeconds(), p.ExternalPolicyLocal(), p.InternalPolicyLocal(),
			p.ExternallyAccessible(), p.UsesClusterEndpoints(), p.UsesLocalEndpoints()))
	}
	return s
}

// snapshot is a Reconciler that keeps a description of its last sync.
type snapshot struct{ state state }

func (s *snapshot) Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, _ map[string]string, _ []proxy.ServicePortName) {
	s.state = describe(services, endpoints, func(types.NamespacedName) bool { return true })
	for name := range endpoints {
		if services[name] == nil {
			s.state["leaked endpoints of "+name.String()] = nil
		}
	}
}

// trackers is a rules backend that only keeps a proxier's maps.
type trackers struct {
	noRules
	byFamily map[v1.IPFamily]*familyTrackers
}

type familyTrackers struct {
	serviceChanges  *proxy.ServiceChangeTracker
	endpointChanges *proxy.EndpointsChangeTracker
	services        proxy.ServicePortMap
	endpoints       proxy.EndpointsMap
}

func newTrackers() *trackers {
	t := &trackers{byFamily: map[v1.IPFamily]*familyTrackers{}}
	for _, family := range bothFamilies {
		t.byFamily[family] = &familyTrackers{
			proxy.NewServiceChangeTracker(family, nil, nil), proxy.NewEndpointsChangeTracker(family, thisNode, nil, nil),
			proxy.ServicePortMap{}, proxy.EndpointsMap{},
		}
	}
	return t
}

func (t *trackers) describe(family v1.IPFamily, include func(types.NamespacedName) bool) state {
	f := t.byFamily[family]
	f.services.Update(f.serviceChanges)
	f.endpoints.Update(f.endpointChanges)
	return describe(f.services, f.endpoints, include)
}

func (t *trackers) OnServiceAdd(service *v1.Service)    { t.OnServiceUpdate(nil, service) }
func (t *trackers) OnServiceDelete(service *v1.Service) { t.OnServiceUpdate(service, nil) }

func (t *trackers) OnServiceUpdate(old, service *v1.Service) {
	for _, f := range t.byFamily {
		f.serviceChanges.Update(old, service)
	}
}

func (t *trackers) OnEndpointSliceAdd(slice *discoveryv1.EndpointSlice)       { t.slice(slice, false) }
func (t *trackers) OnEndpointSliceUpdate(_, slice *discoveryv1.EndpointSlice) { t.slice(slice, false) }
func (t *trackers) OnEndpointSliceDelete(slice *discoveryv1.EndpointSlice)    { t.slice(slice, true) }

func (t *trackers) slice(slice *discoveryv1.EndpointSlice, remove bool) {
	for _, f := range t.byFamily {
		f.endpointChanges.EndpointSliceUpdate(slice, remove)
	}
}

// world is a cluster that changes at random.
type world struct {
	*rand.Rand
	services map[types.NamespacedName]*v1.Service
	slices   map[string]*discoveryv1.EndpointSlice
}

func oneOf[T any](w world, choices ...T) T {
	return choices[w.IntN(len(choices))]
}

func (w world) wanted(name types.NamespacedName) bool {
	return name == extraService || slices.ContainsFunc(w.services[name].Spec.Ports, func(p v1.ServicePort) bool { return p.NodePort != 0 })
}

func (w world) change(p *Provider) {
	name := types.NamespacedName{Namespace: oneOf(w, "ns0", "ns1"), Name: oneOf(w, "svc0", "svc1")}
	remove := w.IntN(5) == 0
	if w.IntN(4) == 0 {
		old, service := w.services[name], w.service(name)
		switch w.services[name] = service; {
		case old == nil:
			p.OnServiceAdd(service)
		case remove:
			delete(w.services, name)
			p.OnServiceDelete(old)
		default:
			p.OnServiceUpdate(old, service)
		}
		return
	}
	slice := w.slice(name)
	key := slice.Namespace + "/" + slice.Name
	old := w.slices[key]
	switch w.slices[key] = slice; {
	case old == nil:
		p.OnEndpointSliceAdd(slice)
	case remove:
		delete(w.slices, key)
		p.OnEndpointSliceDelete(old)
	default:
		p.OnEndpointSliceUpdate(old, slice)
	}
}

func (w world) service(name types.NamespacedName) *v1.Service {
	s := &v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name}}
	s.Spec.Type = oneOf(w, v1.ServiceTypeNodePort, v1.ServiceTypeNodePort, v1.ServiceTypeLoadBalancer, v1.ServiceTypeClusterIP)
	s.Spec.IPFamilies = oneOf(w, bothFamilies, bothFamilies, bothFamilies[:1], bothFamilies[1:])
	for _, family := range s.Spec.IPFamilies {
		s.Spec.ClusterIPs = append(s.Spec.ClusterIPs, map[v1.IPFamily]string{v1.IPv4Protocol: "10.96.0.9", v1.IPv6Protocol: "fd00::9"}[family])
	}
	if s.Spec.Type == v1.ServiceTypeClusterIP && w.IntN(3) == 0 {
		s.Spec.ClusterIPs = []string{v1.ClusterIPNone}
	}
	s.Spec.ClusterIP = s.Spec.ClusterIPs[0]
	s.Spec.InternalTrafficPolicy = oneOf(w, nil, ptr.To(v1.ServiceInternalTrafficPolicyLocal), ptr.To(v1.ServiceInternalTrafficPolicyCluster))
	s.Spec.ExternalTrafficPolicy = oneOf(w, v1.ServiceExternalTrafficPolicyCluster, v1.ServiceExternalTrafficPolicyLocal)
	if s.Spec.Type == v1.ServiceTypeLoadBalancer && s.Spec.ExternalTrafficPolicy == v1.ServiceExternalTrafficPolicyLocal {
		s.Spec.HealthCheckNodePort = 32000
	}
	if s.Spec.SessionAffinity = oneOf(w, v1.ServiceAffinityNone, v1.ServiceAffinityClientIP); s.Spec.SessionAffinity == v1.ServiceAffinityClientIP {
		s.Spec.SessionAffinityConfig = &v1.SessionAffinityConfig{ClientIP: &v1.ClientIPConfig{TimeoutSeconds: ptr.To(1 + w.Int32N(99))}}
	}
	for i, portName := range oneOf(w, []string{""}, []string{"a"}, []string{"a", "b"}) {
		port := v1.ServicePort{Name: portName, Port: 80 + int32(i), Protocol: oneOf(w, v1.ProtocolTCP, v1.ProtocolTCP, v1.ProtocolUDP)}
		if s.Spec.Type != v1.ServiceTypeClusterIP && w.IntN(6) > 0 {
			port.NodePort = 30000 + w.Int32N(50)
		}
		s.Spec.Ports = append(s.Spec.Ports, port)
	}
	return s
}

func (w world) slice(owner types.NamespacedName) *discoveryv1.EndpointSlice {
	// A slice's address type and owner follow from its name, since the trackers
	// do not expect either to change.
	number := w.IntN(6)
	s := &discoveryv1.EndpointSlice{ObjectMeta: metav1.ObjectMeta{Namespace: owner.Namespace, Name: fmt.Sprint(owner.Name, "-", number)}}
	s.AddressType = []discoveryv1.AddressType{"IPv4", "IPv4", "IPv6", "IPv6", "FQDN", "IPv4"}[number]
	if number < 5 {
		s.Labels = map[string]string{discoveryv1.LabelServiceName: owner.Name}
	}
	for _, name := range []*string{nil, ptr.To(""), ptr.To("a"), ptr.To("b")} {
		if w.IntN(5) > 0 {
			s.Ports = append(s.Ports, discoveryv1.EndpointPort{
				Name:     name,
				Protocol: ptr.To(oneOf(w, v1.ProtocolTCP, v1.ProtocolTCP, v1.ProtocolUDP)),
				Port:     oneOf(w, nil, ptr.To[int32](0), ptr.To[int32](8080), ptr.To[int32](8080), ptr.To[int32](8080), ptr.To[int32](65535)),
			})
		}
	}
	conditions := []*bool{nil, ptr.To(true), ptr.To(false)}
	for range w.IntN(8) {
		// Addresses repeat within a slice only. Across slices the trackers' winner
		// depends on the order of a map.
		format := oneOf(w, "10.0.%d.%d", "10.0.0%d.%d")
		if s.AddressType == discoveryv1.AddressTypeIPv6 {
			format = oneOf(w, "fd00::%d:%d", "FD00:0::%d:%d")
		}
		e := discoveryv1.Endpoint{
			NodeName:   oneOf(w, nil, ptr.To(thisNode), ptr.To("node-b")),
			Conditions: discoveryv1.EndpointConditions{Ready: oneOf(w, conditions...), Serving: oneOf(w, conditions...), Terminating: oneOf(w, conditions...)},
			Hints: oneOf(w, nil, &discoveryv1.EndpointHints{},
				&discoveryv1.EndpointHints{ForZones: []discoveryv1.ForZone{{Name: "z1"}, {Name: "z2"}}, ForNodes: []discoveryv1.ForNode{{Name: thisNode}}}),
		}
		for range oneOf(w, 0, 1, 1, 1, 2) {
			e.Addresses = append(e.Addresses, fmt.Sprintf(format, number, 1+w.IntN(5)))
		}
		s.Endpoints = append(s.Endpoints, e)
	}
	return s
}

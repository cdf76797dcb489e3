package localhostprovider

import (
	"context"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

var webPort = proxy.ServicePortName{NamespacedName: types.NamespacedName{Namespace: "ns", Name: "web"}, Protocol: v1.ProtocolTCP}

func service(name string, nodePort int32) *v1.Service {
	return &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: name},
		Spec:       v1.ServiceSpec{ClusterIP: "10.96.0.9", Ports: []v1.ServicePort{{Protocol: v1.ProtocolTCP, Port: 80, NodePort: nodePort}}},
	}
}

func sliceOf(owner, address string) *discoveryv1.EndpointSlice {
	return &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: "ns", Name: "slice", Labels: map[string]string{discoveryv1.LabelServiceName: owner}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Name: ptr.To(""), Protocol: ptr.To(v1.ProtocolTCP), Port: ptr.To[int32](8080)}},
		Endpoints:   []discoveryv1.Endpoint{{Addresses: []string{address}}},
	}
}

// recorder is a Reconciler that keeps copies of what it was last given.
type recorder struct {
	// Embedding a Proxy must not divert calls from Sync.
	*localhostproxy.Proxy
	syncs     int
	services  proxy.ServicePortMap
	endpoints proxy.EndpointsMap
	topology  map[string]string
}

func (r *recorder) Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, topology map[string]string, _ []proxy.ServicePortName) {
	*r = recorder{nil, r.syncs + 1, maps.Clone(services), maps.Clone(endpoints), maps.Clone(topology)}
}

// withProvider runs a Provider on a fake clock.
func withProvider(t *testing.T, rules proxy.Provider, test func(*testing.T, *Provider, *recorder)) {
	synctest.Test(t, func(t *testing.T) {
		r := &recorder{}
		p := New(Config{NodeName: thisNode, Rules: rules, Reconcilers: map[v1.IPFamily]Reconciler{v1.IPv4Protocol: r}})
		ctx, cancel := context.WithCancel(t.Context())
		defer settle()
		defer cancel()
		go p.Run(ctx)
		test(t, p, r)
	})
}

func settle() {
	time.Sleep(time.Second)
	synctest.Wait()
}

func listWeb(p *Provider) *discoveryv1.EndpointSlice {
	slice := sliceOf("web", "10.0.0.1")
	p.OnServiceAdd(service("web", 30000))
	p.OnEndpointSliceAdd(slice)
	p.OnServiceSynced()
	p.OnEndpointSlicesSynced()
	settle()
	return slice
}

func TestNothingIsSyncedBeforeBothListsAreWhole(t *testing.T) {
	for name, order := range map[string][2]func(*Provider){
		"Services first": {(*Provider).OnServiceSynced, (*Provider).OnEndpointSlicesSynced},
		"slices first":   {(*Provider).OnEndpointSlicesSynced, (*Provider).OnServiceSynced},
	} {
		t.Run(name, func(t *testing.T) {
			withProvider(t, nil, func(t *testing.T, p *Provider, r *recorder) {
				p.OnServiceAdd(service("web", 30000))
				order[0](p)
				settle()
				select {
				case <-p.Synced():
					t.Fatal("Synced is closed after one list")
				default:
				}
				order[1](p)
				<-p.Synced()
				if r.syncs != 1 || r.services[webPort] == nil {
					t.Errorf("got %d syncs and Services %v, want one sync with %s", r.syncs, r.services, webPort)
				}
			})
		})
	}
}

// stuckRules is a backend whose calls wait for a rules sync that does not end.
type stuckRules struct {
	noRules
	release chan struct{}
}

func (s *stuckRules) OnEndpointSlicesSynced()                               { <-s.release }
func (s *stuckRules) OnEndpointSliceUpdate(_, _ *discoveryv1.EndpointSlice) { <-s.release }

func TestSyncsDoNotWaitForTheRules(t *testing.T) {
	rules := &stuckRules{}
	withProvider(t, rules, func(t *testing.T, p *Provider, r *recorder) {
		rules.release = make(chan struct{})
		defer close(rules.release)
		p.OnServiceAdd(service("web", 30000))
		p.OnServiceSynced()
		go p.OnEndpointSlicesSynced()
		go p.OnEndpointSliceUpdate(sliceOf("web", "10.0.0.1"), sliceOf("web", "10.0.0.2"))
		settle()
		if got := r.endpoints[webPort]; len(got) != 1 || got[0].IP() != "10.0.0.2" {
			t.Errorf("endpoints are %v, want 10.0.0.2", got)
		}
	})
}

func TestEventsThatChangeNothingCauseNoSync(t *testing.T) {
	withProvider(t, nil, func(t *testing.T, p *Provider, r *recorder) {
		slice := listWeb(p)
		before := r.syncs
		other := sliceOf("internal", "10.0.0.7")
		other.Name = "other"
		p.OnServiceAdd(service("internal", 0))
		p.OnEndpointSliceAdd(other)
		p.OnEndpointSliceUpdate(slice, slice)
		settle()
		if r.syncs != before {
			t.Errorf("got %d more syncs", r.syncs-before)
		}
		p.Sync()
		settle()
		if r.syncs != before+1 {
			t.Errorf("Sync caused %d syncs, want 1", r.syncs-before)
		}
	})
}

func TestServicePortKeepsItsIdentityWhenOnlyEndpointsChange(t *testing.T) {
	withProvider(t, nil, func(t *testing.T, p *Provider, r *recorder) {
		slice := listWeb(p)
		before := r.services[webPort]
		p.OnEndpointSliceUpdate(slice, sliceOf("web", "10.0.0.2"))
		settle()
		if r.services[webPort] != before {
			t.Error("the Service port was replaced")
		}
	})
}

func TestRelabelledSliceLeavesItsOldService(t *testing.T) {
	withProvider(t, nil, func(t *testing.T, p *Provider, r *recorder) {
		slice := listWeb(p)
		p.OnServiceAdd(service("next", 30001))
		p.OnEndpointSliceUpdate(slice, sliceOf("next", "10.0.0.1"))
		settle()
		if _, stale := r.endpoints[webPort]; stale || len(r.endpoints) != 1 {
			t.Errorf("endpoints are %v, want only those of ns/next", r.endpoints)
		}
	})
}

func TestTopologyChangeIsSynced(t *testing.T) {
	withProvider(t, nil, func(t *testing.T, p *Provider, r *recorder) {
		listWeb(p)
		p.OnTopologyChange(map[string]string{v1.LabelTopologyZone: "z1"})
		settle()
		if got := r.topology[v1.LabelTopologyZone]; got != "z1" {
			t.Errorf("zone is %q, want z1", got)
		}
	})
}

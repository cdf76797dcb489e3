//go:build linux

package addon

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
)

// passed is what a sieve has passed on and not taken back: Services by name, and each
// slice's address by its Service's name and its own.
type passed struct {
	handler
	objects map[string]string
}

func sliceKey(slice *discoveryv1.EndpointSlice) string {
	return slice.Labels[discoveryv1.LabelServiceName] + "/" + slice.Name
}

func (p passed) OnServiceAdd(service *v1.Service)    { p.objects[service.Name] = "" }
func (p passed) OnServiceDelete(service *v1.Service) { delete(p.objects, service.Name) }
func (p passed) OnEndpointSliceAdd(slice *discoveryv1.EndpointSlice) {
	p.objects[sliceKey(slice)] = slice.Endpoints[0].Addresses[0]
}
func (p passed) OnEndpointSliceDelete(slice *discoveryv1.EndpointSlice) {
	delete(p.objects, sliceKey(slice))
}

func TestSievePassesOnJustWhatIsServedInAnyOrderOfEvents(t *testing.T) {
	random, names := rand.New(rand.NewPCG(1, 2)), []string{"published", "a", "b"}
	got := passed{objects: map[string]string{}}
	s := newSieve(got, []types.NamespacedName{{Name: "published"}})
	trim := func(object any) any {
		trimmed, err := s.trim(object)
		if err != nil {
			t.Fatal(err)
		}
		return trimmed
	}
	served, slices, cached := map[string]bool{}, map[string]*discoveryv1.EndpointSlice{}, map[string]any{}
	for step := range 5000 {
		name, sliceName := names[random.IntN(len(names))], fmt.Sprint("slice-", random.IntN(4))
		service := &v1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.ServiceSpec{Ports: []v1.ServicePort{{NodePort: random.Int32N(2)}}}}
		switch old := cached[sliceName]; random.IntN(4) {
		case 0:
			served[name] = name == "published" || service.Spec.Ports[0].NodePort != 0
			s.OnServiceUpdate(nil, trim(trim(service)).(*v1.Service))
		case 1:
			served[name] = false
			s.OnServiceDelete(service)
		case 2:
			slices[sliceName] = &discoveryv1.EndpointSlice{
				ObjectMeta: metav1.ObjectMeta{Name: sliceName, Labels: map[string]string{discoveryv1.LabelServiceName: name}},
				Endpoints:  []discoveryv1.Endpoint{{Addresses: []string{fmt.Sprint("10.0.0.", step%250)}}},
			}
			if cached[sliceName] = trim(trim(slices[sliceName].DeepCopy())); old == nil {
				s.sliceHandler().OnAdd(cached[sliceName], false)
			} else {
				s.sliceHandler().OnUpdate(old, cached[sliceName])
			}
		case 3:
			if old != nil {
				s.sliceHandler().OnDelete(cache.DeletedFinalStateUnknown{Obj: old})
				delete(slices, sliceName)
				delete(cached, sliceName)
			}
		}

		want := map[string]string{}
		for _, name := range names {
			if served[name] {
				want[name] = ""
			}
		}
		for _, slice := range slices {
			if served[slice.Labels[discoveryv1.LabelServiceName]] {
				want[sliceKey(slice)] = slice.Endpoints[0].Addresses[0]
			}
		}
		if diff := cmp.Diff(want, got.objects); diff != "" {
			t.Fatalf("after step %d (-want +got):\n%s", step, diff)
		}
	}
}

// lastSlice keeps the slice that a sieve passed on last.
type lastSlice struct {
	handler
	slice *discoveryv1.EndpointSlice
}

func (l *lastSlice) OnServiceAdd(*v1.Service)                            {}
func (l *lastSlice) OnEndpointSliceAdd(slice *discoveryv1.EndpointSlice) { l.slice = slice }

func TestSieveKeepsOfASliceJustWhatPicksAnEndpoint(t *testing.T) {
	want := &discoveryv1.EndpointSlice{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "web", Name: "front-1", ResourceVersion: "7", Labels: map[string]string{discoveryv1.LabelServiceName: "front"},
		},
		AddressType: discoveryv1.AddressTypeIPv6,
		Ports:       []discoveryv1.EndpointPort{{Name: new("dns"), Protocol: new(v1.ProtocolUDP), Port: new(int32(5353))}},
		Endpoints: []discoveryv1.Endpoint{{
			Addresses:  []string{"2001:db8::1"},
			Conditions: discoveryv1.EndpointConditions{Ready: new(false), Serving: new(true), Terminating: new(true)},
			NodeName:   new("worker-1"),
			Hints: &discoveryv1.EndpointHints{
				ForZones: []discoveryv1.ForZone{{Name: "zone-a"}},
				ForNodes: []discoveryv1.ForNode{{Name: "worker-1"}},
			},
		}, {
			// An unset condition is not a false one.
			Addresses: []string{"2001:db8::2"},
		}},
	}
	sent := want.DeepCopy()
	sent.Annotations = map[string]string{"note": "unused"}
	sent.Endpoints[0].TargetRef = &v1.ObjectReference{Kind: "Pod", Name: "front-abcde"}

	got := &lastSlice{}
	s := newSieve(got, []types.NamespacedName{{Namespace: "web", Name: "front"}})
	packed, err := s.trim(sent)
	if err != nil {
		t.Fatal(err)
	}
	s.sliceHandler().OnAdd(packed, false)
	s.OnServiceAdd(&v1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: "web", Name: "front"}})
	diff := cmp.Diff(want, got.slice)
	if diff != "" {
		t.Errorf("the slice that is passed on (-want +got):\n%s", diff)
	}
}

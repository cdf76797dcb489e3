package localhostprovider

import (
	"slices"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// index points at the informers' objects by Service, and notes which of the
// wanted Services have changed.
type index struct {
	extra    sets.Set[types.NamespacedName]
	services map[types.NamespacedName]*v1.Service
	// slices covers every Service: any of them may gain a NodePort, and its
	// slices are not sent again then.
	slices map[types.NamespacedName][]*discoveryv1.EndpointSlice
	dirty  sets.Set[types.NamespacedName]
}

// update is the new state of one Service.
type update struct {
	name types.NamespacedName
	// service is nil if it is gone, or no longer wanted.
	service *v1.Service
	slices  []*discoveryv1.EndpointSlice
}

func newIndex(extra []types.NamespacedName) *index {
	return &index{
		extra:    sets.New(extra...),
		services: map[types.NamespacedName]*v1.Service{},
		slices:   map[types.NamespacedName][]*discoveryv1.EndpointSlice{},
		dirty:    sets.New[types.NamespacedName](),
	}
}

func nameOf(service *v1.Service) types.NamespacedName {
	return types.NamespacedName{Namespace: service.Namespace, Name: service.Name}
}

func ownerOf(slice *discoveryv1.EndpointSlice) types.NamespacedName {
	return types.NamespacedName{Namespace: slice.Namespace, Name: slice.Labels[discoveryv1.LabelServiceName]}
}

// setService stores a Service, or nil for none, and reports whether that matters.
func (x *index) setService(name types.NamespacedName, service *v1.Service) bool {
	hasNodePort := func(port v1.ServicePort) bool { return port.NodePort != 0 }
	if service != nil && !x.extra.Has(name) && !slices.ContainsFunc(service.Spec.Ports, hasNodePort) {
		service = nil
	}
	if x.services[name] == service {
		return false
	}
	if service == nil {
		delete(x.services, name)
	} else {
		x.services[name] = service
	}
	x.dirty.Insert(name)
	return true
}

// replaceSlice swaps one slice for another, and reports whether that matters.
// Either may be nil, and they may belong to different Services.
func (x *index) replaceSlice(old, current *discoveryv1.EndpointSlice) bool {
	if old == current {
		return false
	}
	matters := false
	for _, slice := range [...]*discoveryv1.EndpointSlice{old, current} {
		if slice == nil {
			continue
		}
		owner := ownerOf(slice)
		list := slices.DeleteFunc(x.slices[owner], func(other *discoveryv1.EndpointSlice) bool { return other.Name == slice.Name })
		if slice == current && owner.Name != "" {
			list = append(list, slice)
		}
		if x.slices[owner] = list; len(list) == 0 {
			delete(x.slices, owner)
		}
		if x.services[owner] != nil {
			x.dirty.Insert(owner)
			matters = true
		}
	}
	return matters
}

func (x *index) takeUpdates() []update {
	updates := make([]update, 0, len(x.dirty))
	for name := range x.dirty {
		updates = append(updates, update{name, x.services[name], slices.Clone(x.slices[name])})
	}
	x.dirty = sets.New[types.NamespacedName]()
	return updates
}

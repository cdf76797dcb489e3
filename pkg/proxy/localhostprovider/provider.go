// Package localhostprovider feeds a localhost proxy from outside a proxier.
//
// Kubernetes' proxiers keep their Service and endpoint maps private, and a
// second set of its change trackers would corrupt kube-proxy's metrics. So a
// [Provider] stands between the informers and the proxier, and derives the two
// maps for the Services that need them.
package localhostprovider

import (
	"context"
	"maps"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"
)

// syncPause follows each sync, so that a storm of events is taken in batches.
const syncPause = 10 * time.Millisecond

// Reconciler is given the whole state of one IP family after each change, with the
// names of the entries that have changed. It must not keep or edit the maps.
// *localhostproxy.Proxy is one.
type Reconciler interface {
	Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap,
		topologyLabels map[string]string, changed []proxy.ServicePortName)
}

// Config says whom a Provider feeds.
type Config struct {
	NodeName    string
	Reconcilers map[v1.IPFamily]Reconciler
	// Rules gets every call after the Provider has noted it. Nil means that
	// there is no rules backend.
	Rules proxy.Provider
	// ExtraServices are in the maps even if they have no NodePort.
	ExtraServices []types.NamespacedName
}

// Provider is a proxy.Provider that passes each event on to a rules backend,
// and syncs its reconcilers on a goroutine of its own, so that neither waits
// for the other.
type Provider struct {
	proxy.Provider
	families []*familyMaps
	changed  chan struct{}
	synced   chan struct{}

	// mu guards the fields below.
	mu                           sync.Mutex
	index                        *index
	topologyLabels               map[string]string
	servicesListed, slicesListed bool
}

// New returns a Provider. Nothing is synced until [Provider.Run] is called.
func New(config Config) *Provider {
	p := &Provider{
		Provider: config.Rules,
		changed:  make(chan struct{}, 1),
		synced:   make(chan struct{}),
		index:    newIndex(config.ExtraServices),
	}
	if p.Provider == nil {
		p.Provider = noRules{}
	}
	for family, reconciler := range config.Reconcilers {
		p.families = append(p.families, newFamilyMaps(family, config.NodeName, reconciler))
	}
	return p
}

// Run syncs the reconcilers after each change until ctx is done. The first sync
// waits until both Services and EndpointSlices have been listed in full.
func (p *Provider) Run(ctx context.Context) {
	announce := sync.OnceFunc(func() { close(p.synced) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-p.changed:
		}
		if p.syncReconcilers() {
			announce()
			time.Sleep(syncPause)
		}
	}
}

// Synced is closed after the first sync of the reconcilers.
func (p *Provider) Synced() <-chan struct{} {
	return p.synced
}

// TCPNodePorts returns those of one family. They are at least as recent as the rules backend's view.
func (p *Provider) TCPNodePorts(family v1.IPFamily) []uint16 {
	p.mu.Lock()
	defer p.mu.Unlock()
	var ports []uint16
	for _, service := range p.index.services {
		if !isProxied(service, family) {
			continue
		}
		for _, port := range service.Spec.Ports {
			if port.NodePort != 0 && port.Protocol == v1.ProtocolTCP {
				ports = append(ports, uint16(port.NodePort))
			}
		}
	}
	return ports
}

func (p *Provider) syncReconcilers() bool {
	p.mu.Lock()
	if !p.servicesListed || !p.slicesListed {
		p.mu.Unlock()
		return false
	}
	updates, topologyLabels := p.index.takeUpdates(), p.topologyLabels
	p.mu.Unlock()

	for _, f := range p.families {
		var changed []proxy.ServicePortName
		for _, u := range updates {
			changed = append(changed, f.apply(u)...)
		}
		f.reconciler.Sync(f.services, f.endpoints, topologyLabels, changed)
	}
	return true
}

// note makes an edit, and asks for a sync if the edit says that it matters.
func (p *Provider) note(edit func() (matters bool)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if edit() {
		select {
		case p.changed <- struct{}{}:
		default:
		}
	}
}

// Sync asks for a sync of the reconcilers and of the rules.
func (p *Provider) Sync() {
	p.note(func() bool { return true })
	p.Provider.Sync()
}

// OnServiceAdd is part of proxy.Provider.
func (p *Provider) OnServiceAdd(service *v1.Service) {
	p.note(func() bool { return p.index.setService(nameOf(service), service) })
	p.Provider.OnServiceAdd(service)
}

// OnServiceUpdate is part of proxy.Provider.
func (p *Provider) OnServiceUpdate(old, service *v1.Service) {
	p.note(func() bool { return p.index.setService(nameOf(service), service) })
	p.Provider.OnServiceUpdate(old, service)
}

// OnServiceDelete is part of proxy.Provider.
func (p *Provider) OnServiceDelete(service *v1.Service) {
	p.note(func() bool { return p.index.setService(nameOf(service), nil) })
	p.Provider.OnServiceDelete(service)
}

// OnServiceSynced is part of proxy.Provider.
func (p *Provider) OnServiceSynced() {
	p.note(func() bool { p.servicesListed = true; return true })
	p.Provider.OnServiceSynced()
}

// OnEndpointSliceAdd is part of proxy.Provider.
func (p *Provider) OnEndpointSliceAdd(slice *discoveryv1.EndpointSlice) {
	p.note(func() bool { return p.index.replaceSlice(nil, slice) })
	p.Provider.OnEndpointSliceAdd(slice)
}

// OnEndpointSliceUpdate is part of proxy.Provider.
func (p *Provider) OnEndpointSliceUpdate(old, slice *discoveryv1.EndpointSlice) {
	p.note(func() bool { return p.index.replaceSlice(old, slice) })
	p.Provider.OnEndpointSliceUpdate(old, slice)
}

// OnEndpointSliceDelete is part of proxy.Provider.
func (p *Provider) OnEndpointSliceDelete(slice *discoveryv1.EndpointSlice) {
	p.note(func() bool { return p.index.replaceSlice(slice, nil) })
	p.Provider.OnEndpointSliceDelete(slice)
}

// OnEndpointSlicesSynced is part of proxy.Provider.
func (p *Provider) OnEndpointSlicesSynced() {
	p.note(func() bool { p.slicesListed = true; return true })
	p.Provider.OnEndpointSlicesSynced()
}

// OnTopologyChange is part of proxy.Provider.
func (p *Provider) OnTopologyChange(topologyLabels map[string]string) {
	p.note(func() bool { p.topologyLabels = maps.Clone(topologyLabels); return true })
	p.Provider.OnTopologyChange(topologyLabels)
}

// noRules is the backend of a Provider that has none.
type noRules struct{}

func (noRules) Sync()                                                 {}
func (noRules) SyncLoop()                                             { select {} }
func (noRules) OnServiceAdd(*v1.Service)                              {}
func (noRules) OnServiceUpdate(_, _ *v1.Service)                      {}
func (noRules) OnServiceDelete(*v1.Service)                           {}
func (noRules) OnServiceSynced()                                      {}
func (noRules) OnEndpointSliceAdd(*discoveryv1.EndpointSlice)         {}
func (noRules) OnEndpointSliceUpdate(_, _ *discoveryv1.EndpointSlice) {}
func (noRules) OnEndpointSliceDelete(*discoveryv1.EndpointSlice)      {}
func (noRules) OnEndpointSlicesSynced()                               {}
func (noRules) OnTopologyChange(map[string]string)                    {}
func (noRules) OnServiceCIDRsChanged([]string)                        {}

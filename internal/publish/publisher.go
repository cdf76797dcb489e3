package publish

import (
	"fmt"
	"maps"
	"net/netip"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/events"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// Config says what a Publisher publishes, and where it sends the result.
type Config struct {
	Entries []Entry
	// UDP says whether UDP sockets would be served.
	UDP      bool
	NodeName string
	Recorder events.EventRecorder
	// Apply is given all the sockets whenever they change.
	Apply func(Sockets)
}

// Publisher keeps the sockets of its entries in step with their Services and
// with the node's addresses. It is a Service handler of kube-proxy's kind.
type Publisher struct {
	logger klog.Logger
	config Config

	// mu guards the fields below.
	mu             sync.Mutex
	services       map[types.NamespacedName]*v1.Service
	servicesListed bool
	nodeAddrs      []netip.Addr
	addrsListed    bool
	applied        Sockets
	// problems has what was last reported for each entry.
	problems []string
}

// New returns a Publisher. Entries with a CIDR need [Publisher.Run].
func New(logger klog.Logger, config Config) *Publisher {
	p := &Publisher{logger: logger, config: config, services: map[types.NamespacedName]*v1.Service{}, problems: make([]string, len(config.Entries))}
	for _, e := range config.Entries {
		p.services[e.service] = nil
	}
	return p
}

// OnServiceAdd is part of config.ServiceHandler.
func (p *Publisher) OnServiceAdd(service *v1.Service) { p.setService(service, service) }

// OnServiceUpdate is part of config.ServiceHandler.
func (p *Publisher) OnServiceUpdate(_, service *v1.Service) { p.setService(service, service) }

// OnServiceDelete is part of config.ServiceHandler.
func (p *Publisher) OnServiceDelete(service *v1.Service) { p.setService(service, nil) }

// OnServiceSynced is part of config.ServiceHandler.
func (p *Publisher) OnServiceSynced() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.servicesListed = true
	p.update()
}

func (p *Publisher) setService(named, current *v1.Service) {
	p.mu.Lock()
	defer p.mu.Unlock()
	name := types.NamespacedName{Namespace: named.Namespace, Name: named.Name}
	if _, published := p.services[name]; published {
		p.services[name] = current
		p.update()
	}
}

func (p *Publisher) setNodeAddrs(addrs []netip.Addr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.nodeAddrs, p.addrsListed = addrs, true
	p.update()
}

func (p *Publisher) update() {
	if !p.servicesListed {
		return
	}
	all := Sockets{}
	for i, e := range p.config.Entries {
		if e.within.IsValid() && !p.addrsListed {
			continue
		}
		sockets, problem := e.resolve(p.services[e.service], p.nodeAddrs, p.config.UDP)
		maps.Copy(all, sockets)
		p.report(i, problem)
	}
	if !maps.Equal(all, p.applied) {
		p.applied = all
		p.config.Apply(all)
	}
}

// report speaks once for each change in an entry's state.
func (p *Publisher) report(i int, problem error) {
	e, text := p.config.Entries[i], ""
	if problem != nil {
		text = problem.Error()
	}
	if text == p.problems[i] {
		return
	}
	p.problems[i] = text
	if problem == nil {
		p.logger.Info("A published port is served now", "entry", e)
		return
	}
	p.logger.Error(problem, "A published port is not served in full; it will be once that changes", "entry", e)
	// The Event is the Node's, since the Service and its namespace may not exist.
	service := &v1.ObjectReference{APIVersion: "v1", Kind: "Service", Namespace: e.service.Namespace, Name: e.service.Name, FieldPath: e.text}
	if current := p.services[e.service]; current != nil {
		// The recorder merges Events with equal references, and keeps the first one's text.
		service.UID, service.ResourceVersion = current.UID, current.ResourceVersion
	}
	events := localhostproxy.Events{Recorder: p.config.Recorder, NodeName: p.config.NodeName, Action: "Publish"}
	events.WarnOnNode(service, "PublishedPortUnavailable", fmt.Sprintf("--publish %s: %v", e, problem))
}

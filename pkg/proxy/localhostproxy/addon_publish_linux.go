package localhostproxy

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/kubernetes/pkg/proxy"
)

// publishedPorts is the planner that asks for sockets beside the NodePorts.
type publishedPorts struct {
	sockets map[Socket]proxy.ServicePortName
	// edited is set from a change of sockets until the next sync.
	edited  bool
	targets targets
}

// Publish names sockets to serve beside the NodePorts, from the next sync on. Each leads to
// the endpoints that a client of the Service port's cluster IP would reach from this node,
// and refuses while there is no such Service port. A published socket takes precedence over
// a NodePort. Sockets of another family, wildcard addresses, and protocols that are not served
// or are not the Service port's are ignored.
func (a *Addon) Publish(sockets map[Socket]proxy.ServicePortName) {
	sockets = maps.Clone(sockets)
	maps.DeleteFunc(sockets, func(socket Socket, name proxy.ServicePortName) bool {
		bindable := familyOf(socket.Address.Addr()) == a.config.Family && socket.Address.Port() != 0
		return !bindable || !a.config.serves(socket.Protocol) || socket.Protocol != name.Protocol
	})
	a.syncMu.Lock()
	defer a.syncMu.Unlock()
	if !maps.Equal(sockets, a.published.sockets) {
		a.published.sockets = sockets
		a.published.edited = true
	}
}

func (p *publishedPorts) update(run *syncRun) {
	if !run.whole && !p.edited {
		for _, name := range run.changed {
			if p.targets[name] != nil {
				p.targets.keep(run, name, clusterIPScope)
			}
		}
		return
	}
	run.replan = run.replan || p.edited
	p.edited = false
	wanted := sets.New(slices.Collect(maps.Values(p.sockets))...)
	for name := range p.targets {
		if !wanted.Has(name) {
			p.targets.drop(run, name)
		}
	}
	for name := range wanted {
		p.targets.keep(run, name, clusterIPScope)
	}
}

func (p *publishedPorts) claim(sockets map[Socket]*target) {
	for socket, name := range p.sockets {
		// There is none until the sync after Publish.
		if t := p.targets[name]; t != nil {
			sockets[socket] = t
		}
	}
}

func clusterIPScope(port proxy.ServicePort) scope {
	if port.InternalPolicyLocal() {
		return thisNodeOnly
	}
	return wholeCluster
}

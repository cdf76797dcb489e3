package localhostproxy

import (
	"net/netip"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

// syncRun is the input of one sync, and what the planners make of it.
type syncRun struct {
	config         *Config
	shuffle        func([]netip.AddrPort)
	services       proxy.ServicePortMap
	endpoints      proxy.EndpointsMap
	topologyLabels map[string]string
	// Unless whole is set, only the entries in changed can differ from those of the last sync.
	whole           bool
	changed         []proxy.ServicePortName
	topologyChanged bool

	// replan is set if the last plan no longer holds.
	replan bool
	// reviewed has the pools whose ports may have to accept again, or be probed.
	reviewed []*pool.Pool
	// emptied has the pools that have lost their last endpoint, but are yet to be
	// told: the clients in their ports' queues are served first.
	emptied map[*pool.Pool]pool.Route
}

// target is what sockets lead to, with what that was last worked out from.
type target struct {
	ports.Target
	name proxy.ServicePortName
	// port is nil if the Service port does not exist.
	port      proxy.ServicePort
	endpoints []proxy.Endpoint
}

// targets keeps pools in step with a proxier's maps.
type targets map[proxy.ServicePortName]*target

// keep adds a target, or brings it up to date. Of its endpoints, only a first or a last
// one concerns the plan.
func (all targets) keep(run *syncRun, name proxy.ServicePortName, scopeOf func(proxy.ServicePort) scope) {
	port, endpoints := run.services[name], run.endpoints[name]
	t := all[name]
	if t == nil {
		service := link.Service{Namespace: name.Namespace, Name: name.Name, Port: name.Port}
		t = &target{name: name}
		t.Pool = &pool.Pool{Service: service, Node: run.config.NodeName}
		all[name] = t
		run.replan = true
	} else if !run.topologyChanged && t.port == port && slices.Equal(t.endpoints, endpoints) {
		return
	}
	t.port = port
	t.endpoints = slices.Clone(endpoints)

	var route pool.Route
	if port != nil && run.config.serves(name.Protocol) {
		route = run.route(port, endpoints, scopeOf(port))
	}
	planned := ports.Target{Pool: t.Pool, UID: uidOf(port), HasEndpoints: !route.Empty()}
	if planned != t.Target {
		t.Target = planned
		run.replan = true
	}
	if route.Empty() {
		run.emptied[t.Pool] = route
		return
	}
	t.Pool.Update(route)
	run.reviewed = append(run.reviewed, t.Pool)
}

// drop removes a target, if there is one.
func (all targets) drop(run *syncRun, name proxy.ServicePortName) {
	if t := all[name]; t != nil {
		delete(all, name)
		run.emptied[t.Pool] = pool.Route{}
		run.replan = true
	}
}

// uidOf is empty for the proxiers' own ServicePorts, which do not keep it.
func uidOf(port proxy.ServicePort) string {
	if port, ok := port.(interface{ UID() types.UID }); ok {
		return string(port.UID())
	}
	return ""
}

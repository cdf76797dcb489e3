package localhostproxy

import (
	"fmt"
	"net/netip"

	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

// nodePorts says which sockets should lead to which Service ports: each NodePort on each address.
// It touches no socket.
type nodePorts struct {
	addresses []netip.Addr
	targets   targets
}

func (n *nodePorts) update(run *syncRun) {
	if len(n.addresses) == 0 {
		return
	}
	if !run.whole {
		for _, name := range run.changed {
			n.review(run, name)
		}
		return
	}
	for name := range n.targets {
		n.review(run, name)
	}
	for name, port := range run.services {
		if port.NodePort() != 0 && n.targets[name] == nil {
			n.review(run, name)
		}
	}
}

func (n *nodePorts) review(run *syncRun, name proxy.ServicePortName) {
	port := run.services[name]
	if port == nil || port.NodePort() == 0 {
		n.targets.drop(run, name)
		return
	}
	if t := n.targets[name]; t != nil && t.port.NodePort() != port.NodePort() {
		run.replan = true
	}
	n.targets.keep(run, name, nodePortScope)
}

func (n *nodePorts) claim(sockets map[Socket]*target) {
	for name, t := range n.targets {
		for _, addr := range n.addresses {
			socket := Socket{netip.AddrPortFrom(addr, uint16(t.port.NodePort())), name.Protocol}
			// Two Services claim one port for a moment when an informer lists
			// anew. Either will do, if it is the same one on each sync.
			other := sockets[socket]
			if other == nil || fmt.Sprint(t.Pool.Service) < fmt.Sprint(other.Pool.Service) {
				sockets[socket] = t
			}
		}
	}
}

// claims returns what each socket leads to, whether or not its protocol is served.
func (p *Proxy) claims() map[Socket]*target {
	sockets := map[Socket]*target{}
	p.nodePorts.claim(sockets)
	if p.further != nil {
		p.further.claim(sockets)
	}
	return sockets
}

// applyPlan also counts the NodePorts that get no socket because of their protocol.
func (p *Proxy) applyPlan() {
	claims := p.claims()
	plan := make(ports.Plan, len(claims))
	skipped := map[v1.Protocol]int{}
	for socket, t := range claims {
		if p.config.serves(socket.Protocol) {
			plan[socket.inner()] = t.Target
		} else if socket.Address.Addr() == p.config.Addresses[0] {
			skipped[socket.Protocol]++
			p.warnIfUDPIsLost(t.name)
		}
	}
	p.path.Apply(plan)
	p.setSkipped(skipped)
}

func (p *Proxy) setSkipped(skipped map[v1.Protocol]int) {
	meterSkipped(p.config.Family, p.skipped, skipped)
	p.skipped = skipped
}

func (p *Proxy) warnIfUDPIsLost(service proxy.ServicePortName) {
	if service.Protocol != v1.ProtocolUDP || !p.config.replacesKernelUDP || p.warnedAboutUDP {
		return
	}
	p.warnedAboutUDP = true
	p.logger.Error(nil, "UDP NodePorts are no longer served on loopback; to keep them, enable the feature gate LocalhostNodePortUDPProxy",
		"firstService", service)
}

//go:build linux

package addon

import (
	"context"
	"maps"

	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostprovider"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// announcing calls synced after each sync of a Reconciler.
type announcing struct {
	localhostprovider.Reconciler
	synced func()
}

func (a announcing) Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, topologyLabels map[string]string,
	changed []proxy.ServicePortName) {
	a.Reconciler.Sync(services, endpoints, topologyLabels, changed)
	a.synced()
}

// dualStack makes one of the two families' proxies.
type dualStack struct {
	ipv4, ipv6 *localhostproxy.Addon
}

func (d dualStack) Release() {
	d.ipv4.Release()
	d.ipv6.Release()
}

func (d dualStack) Sockets() []localhostproxy.Socket {
	return append(d.ipv4.Sockets(), d.ipv6.Sockets()...)
}

func (d dualStack) Ports() []localhostproxy.Port {
	return append(d.ipv4.Ports(), d.ipv6.Ports()...)
}

func (d dualStack) Connections() map[localhostproxy.Socket]int {
	counts := d.ipv4.Connections()
	maps.Copy(counts, d.ipv6.Connections())
	return counts
}

func (d dualStack) Publish(sockets map[localhostproxy.Socket]proxy.ServicePortName) {
	d.ipv4.Publish(sockets)
	d.ipv6.Publish(sockets)
}

func (d dualStack) SetIntercepted(sockets []localhostproxy.Socket) {
	d.ipv4.SetIntercepted(sockets)
	d.ipv6.SetIntercepted(sockets)
}

func (d dualStack) SetFixesForHeld(fixes map[localhostproxy.Socket]string) {
	d.ipv4.SetFixesForHeld(fixes)
	d.ipv6.SetFixesForHeld(fixes)
}

func (d dualStack) Check(ctx context.Context, port localhostproxy.Socket) localhostproxy.Arrival {
	return d.of(port).Check(ctx, port)
}

func (d dualStack) Doubt(port localhostproxy.Socket) {
	d.of(port).Doubt(port)
}

func (d dualStack) of(socket localhostproxy.Socket) *localhostproxy.Addon {
	if socket.Address.Addr().Is4() {
		return d.ipv4
	}
	return d.ipv6
}

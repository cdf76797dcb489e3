package redirect

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

var (
	web       = port(30080, "10.96.0.1:80")
	shop      = port(30081, "10.96.0.2:80")
	nodePorts = sources{netip.MustParseAddr("192.0.2.1"), 32768, 60999}
)

func port(number uint16, clusterIP string) localhostproxy.Port {
	socket := localhostproxy.Socket{Address: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), number), Protocol: v1.ProtocolTCP}
	return localhostproxy.Port{Socket: socket, State: localhostproxy.Serving, ClusterIP: netip.MustParseAddrPort(clusterIP)}
}

func in(state localhostproxy.PortState, p localhostproxy.Port) localhostproxy.Port {
	p.State = state
	return p
}

// node plays both the proxies and the kernel, for a Redirector on a fake clock.
type node struct {
	*Redirector
	t *testing.T

	mu       sync.Mutex
	ports    []localhostproxy.Port
	answer   func(ctx context.Context, clusterIP netip.AddrPort) finding
	routes   map[netip.AddrPort]route
	outsider netip.AddrPort
	// readTime is how long Ports takes.
	readTime               time.Duration
	reads, checks, doubted int
}

// onNode runs a test with one whose checks get no result until it calls answerWith.
func onNode(t *testing.T, test func(n *node)) {
	synctest.Test(t, func(t *testing.T) { test(startNode(t)) })
}

func startNode(t *testing.T) *node {
	n := &node{t: t, routes: map[netip.AddrPort]route{}}
	n.answer = func(ctx context.Context, _ netip.AddrPort) finding {
		<-ctx.Done()
		return finding{}
	}
	n.Redirector = newRedirector(logr.Discard(), n)
	n.kernel = n
	var running sync.WaitGroup
	running.Go(func() { n.Run(t.Context()) })
	t.Cleanup(running.Wait)
	synctest.Wait()
	return n
}

// do waits until the Redirector has nothing to do before and after a change.
func (n *node) do(change func()) {
	synctest.Wait()
	n.mu.Lock()
	change()
	n.mu.Unlock()
	synctest.Wait()
}

func (n *node) sync(ports ...localhostproxy.Port) {
	n.do(func() {
		n.ports = ports
		n.Synced()
	})
}

// answerWith gives the checks these failures in turn, over and over.
func (n *node) answerWith(relayAnswers bool, failures ...error) {
	turn := 0
	n.do(func() {
		n.answer = func(context.Context, netip.AddrPort) finding {
			n.mu.Lock()
			defer n.mu.Unlock()
			turn++
			return finding{failure: failures[(turn-1)%len(failures)], relayAnswers: relayAnswers, scarce: nodePorts}
		}
	})
}

func (n *node) count(counter *int) (value int) {
	n.do(func() { value = *counter })
	return value
}

func (n *node) routeOf(p localhostproxy.Port) (r route) {
	n.do(func() { r = n.routes[p.Address] })
	return r
}

// wantRoutes wants the kernel to have those of these ports, and no other.
func (n *node) wantRoutes(when string, ports ...localhostproxy.Port) {
	n.t.Helper()
	got, want := map[netip.AddrPort]netip.AddrPort{}, map[netip.AddrPort]netip.AddrPort{}
	n.do(func() {
		for socket, r := range n.routes {
			got[socket] = r.ClusterIP
		}
	})
	for _, p := range ports {
		want[p.Address] = p.ClusterIP
		if !n.HasRoute(p.Socket) {
			n.t.Errorf("%s, %s does not count as redirected", when, p.Socket)
		}
	}
	if !maps.Equal(got, want) || n.HasRoutes() != (len(ports) > 0) {
		n.t.Fatalf("%s, the routes are %v, not %v", when, got, want)
	}
}

func (n *node) wantWhyNot(p localhostproxy.Port, text string) {
	n.t.Helper()
	if got := n.WhyNot(p); !strings.Contains(got, text) || n.Redirects(p.Socket) {
		n.t.Errorf("the reason is %q, and lacks %q, or the port counts as redirected", got, text)
	}
}

func (n *node) Ports() []localhostproxy.Port {
	n.mu.Lock()
	ports, readTime := slices.Clone(n.ports), n.readTime
	n.reads++
	n.mu.Unlock()
	time.Sleep(readTime)
	return ports
}

func (n *node) Doubt(localhostproxy.Socket) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.doubted++
}

func (n *node) put(r route) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.routes[r.Socket] = r
	return nil
}

func (n *node) remove(socket netip.AddrPort) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.routes, socket)
}

func (n *node) check(ctx context.Context, _, clusterIP netip.AddrPort) finding {
	n.mu.Lock()
	answer := n.answer
	n.checks++
	n.mu.Unlock()
	return answer(ctx, clusterIP)
}

func (n *node) findOutsider() (netip.AddrPort, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.outsider, nil
}

func (n *node) close() {
	n.mu.Lock()
	defer n.mu.Unlock()
	clear(n.routes)
}

package localhostproxy

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func (f *addonFixture) port(addr netip.AddrPort) Port {
	f.t.Helper()
	for _, port := range f.addon.Ports() {
		if port.Address == addr {
			return port
		}
	}
	f.t.Fatalf("there is no port at %s", addr)
	return Port{}
}

func TestPortsSayWhatClientsMeetAndWhy(t *testing.T) {
	f := startAddon(t)
	a, down, busy := f.pod("a"), f.refusingPod(), f.service()
	f.listenTCP(f.addr(busy))
	failing, silent := f.set(f.service(), down), f.set(f.service(), f.silentPod())
	f.wantMetric(failingPorts, 2)
	for addr, want := range map[netip.AddrPort]struct {
		state     PortState
		endpoints int
		words     string
	}{
		f.set(f.service(), a, f.pod("b"), down.unready()): {Serving, 2, ""},
		f.set(f.service(), a.unready()):                   {NoEndpoints, 0, "readiness"},
		f.set(f.service(externalLocal, internalLocal), a): {NoEndpoints, 0, "policy is Local"},
		f.set(busy, a):                             {BindFailed, 1, "address already in use"},
		f.set(f.service(overUDP), a):               {ProtocolDisabled, 0, "LocalhostNodePortUDPProxy"},
		f.set(f.service(over(v1.ProtocolSCTP)), a): {ProtocolUnsupported, 0, "SCTP"},
		failing: {EndpointsFailing, 1, "(connect: connection refused), so the port refuses"},
		silent:  {EndpointsFailing, 1, "(connect: connection timed out), so the port holds clients back"},
	} {
		got := f.port(addr)
		if got.State != want.state || got.Endpoints != want.endpoints || got.Service.Name != fmt.Sprint("web-", addr.Port()) || (got.Fix == "") != (want.state == Serving) {
			t.Errorf("got %+v, want %+v", got, want)
		}
		wantMentions(t, got.Cause+got.Fix, want.words)
	}
	f.run("back", down)
	eventuallyEqual(t, "the state once an endpoint is back", Serving, func() PortState { return f.port(failing).State })
}

func TestFixForAHeldPortIsTheCallersInStatusLogAndEvent(t *testing.T) {
	const fix = "Ask its holder."
	f := startAddon(t, shortGrace)
	known, other := f.service(), f.service()
	f.addon.SetFixesForHeld(map[Socket]string{tcpAt(f.addr(known)): fix})
	for service, want := range map[*v1.Service]string{known: fix, other: "Stop the program"} {
		f.listenTCP(f.addr(service))
		addr := f.set(service)
		wantMentions(t, nettest.Await(t, "a warning", f.recorder.Events), want)
		wantMentions(t, f.port(addr).Fix, want)
		f.wantLogged(1, want)
	}
}

func TestOneWayUDPServiceFailsOnlyWhileItsDatagramsAreRejected(t *testing.T) {
	f := startAddon(t, withUDP)
	p := f.refusingPod()
	addr := f.set(f.service(overUDP), p)
	client := f.dialUDP(addr)
	state := func() PortState { return f.port(addr).State }
	for rejected := range 3 {
		send(t, client, []byte("lost"))
		f.wantMetric("dial_failures_total", rejected+1)
		f.advance(5 * time.Second)
		wantEqual(t, "the state while the pod is down", EndpointsFailing, state())
	}
	p = f.open(p)
	f.sourceOf(client, p)
	wantEqual(t, "the state once a datagram has arrived", Serving, state())

	p.crash()
	send(t, client, []byte("lost"))
	eventuallyEqual(t, "the state after another crash", EndpointsFailing, state)
	f.advance(time.Minute)
	wantEqual(t, "the state when nobody has sent for long", Serving, state())
}

func TestDoubtFindsPodsThatHaveDiedUnseen(t *testing.T) {
	f := startAddon(t)
	p := f.pod("a")
	addr := f.set(f.service(), p)
	f.awaitProbes()
	p.crash()
	f.addon.Doubt(tcpAt(addr))
	f.wantMetric(failingPorts, 1)
}

func TestPortNamesItsClusterIPOnlyIfThatLeadsToTheSameEndpoints(t *testing.T) {
	f := startAddon(t)
	here, there := f.refusingPod().local(), f.refusingPod()
	for name, test := range map[string]struct {
		addr netip.AddrPort
		same bool
	}{
		"both Cluster":              {f.set(f.service(), here, there), true},
		"both Local":                {f.set(f.service(externalLocal, internalLocal), here, there), true},
		"both Local, none here":     {f.set(f.service(externalLocal, internalLocal), there), false},
		"external Local":            {f.set(f.service(externalLocal), here, there), false},
		"external Local, none here": {f.set(f.service(externalLocal), there), true},
		"internal Local":            {f.set(f.service(internalLocal), here, there), false},
		"no endpoint":               {f.set(f.service()), false},
	} {
		wantEqual(t, name, test.same, f.port(test.addr).ClusterIP == netip.MustParseAddrPort("10.96.0.10:80"))
	}
}

func TestConnectionsAreCountedByPort(t *testing.T) {
	f := startAddon(t, withUDP, withoutParallelDials)
	p := f.passivePod()
	addr, slow := f.set(f.service(overBoth), p), f.set(f.service(), f.silentPod())
	for _, size := range []int{1, 4 << 20} {
		client, server := f.connect(addr, p)
		f.transfer(server, client, randomBytes(size))
	}
	f.sourceOf(f.dialUDP(addr), p)
	f.dial(slow)
	f.wantMetric("active_connections", 4)
	wantEqual(t, "counts", map[Socket]int{tcpAt(addr): 2, udpAt(addr): 1, tcpAt(slow): 1}, f.addon.Connections())
}

func TestClientThatHasGivenUpInAPortsQueueReachesNoPod(t *testing.T) {
	f := startAddon(t)
	p := f.pod("a")
	addr := f.set(f.service(), p)
	resume := f.pause()
	abort(t, f.dial(addr))
	resume()
	wantEqual(t, "answer", "a", f.who(addr))
	wantEqual(t, "the pod's clients", 1, p.clients.Load())
	f.wantMetric("connections_total", 1)
}

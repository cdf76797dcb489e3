package selfcheck

import (
	"net/netip"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

const (
	gateOff     = "turn that gate off."
	loopbackOut = "take loopback out of nodePortAddresses"
)

func withEndpoint(address string) localhostproxy.Port {
	port := portAt(netip.MustParseAddrPort(address))
	port.Endpoints = 1
	return port
}

func TestFixForAPortThatKubeProxyHoldsFollowsItsVersionAndList(t *testing.T) {
	port := withEndpoint("127.0.0.1:30000")
	f := start(t)
	f.unbound = []localhostproxy.Port{port}
	for entry, want := range map[string]map[stockfeature.State]string{
		"localhost":    {stockfeature.Alpha: gateOff, stockfeature.Beta: loopbackOut},
		"127.0.0.1/32": {stockfeature.Alpha: gateOff, stockfeature.Beta: loopbackOut},
		"127.0.1.1/32": {stockfeature.Alpha: gateOff},
		"127.0.0.1/1":  {stockfeature.Beta: loopbackOut},
		"::1/128":      {},
		"0.0.0.0/0":    {},
		"all":          {},
		"primary":      {},
	} {
		for _, feature := range []stockfeature.State{stockfeature.Alpha, stockfeature.Beta, stockfeature.Off} {
			f.node = nftablesWith(feature, "192.0.2.0/24", entry)
			f.pass(interval)
			got := f.fixes[port.Socket]
			if !strings.Contains(got, want[feature]) || (got == "") != (want[feature] == "") {
				t.Errorf("with %s and feature %d: got %q, want %q", entry, feature, got, want[feature])
			}
		}
	}
}

func TestKubeProxyIsNotBlamedForAPortThatItNeverOpens(t *testing.T) {
	udp, published := withEndpoint("127.0.0.1:30000"), withEndpoint("127.0.0.1:8000")
	udp.Protocol, published.Published = v1.ProtocolUDP, true
	noEndpoint := portAt(netip.MustParseAddrPort("127.0.0.1:30001"))
	held := withEndpoint("[::1]:30000")

	f := start(t)
	f.node = nftablesWith(stockfeature.Beta, "localhost")
	f.unbound = []localhostproxy.Port{udp, published, noEndpoint, withEndpoint("127.0.1.1:30000"), held}
	f.pass(interval)
	if len(f.fixes) != 1 || f.fixes[held.Socket] == "" {
		t.Errorf("got %v, want a fix for %s alone", f.fixes, held.Socket)
	}
}

//go:build linux

package e2e

import (
	"context"
	"net/netip"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("kube-proxy", nativeModes, func(mode string) {
	for _, stack := range allStacks {
		specs := []func(*fixture){reachSpecs, kernelSpecs}
		if stack == cluster.DualStack {
			// Both programs relay an open stream with the same code, so the add-on leaves out the specs of that.
			specs = []func(*fixture){portableSpecs, relaySpecs, endingSpecs, fidelitySpecs, neighbourRuleSpecs, dnsSpecs, registrySpecs}
		}
		withSharedFixture(mode, stack, serveWithKubeProxy, specs...)
	}
})

// ipvs mode often needs a slow guest. Its specs of restarts run on IPv4 nodes, and so cover those.
var _ = describeModes("kube-proxy", []string{ipvs}, func(mode string) {
	withSharedFixture(mode, cluster.IPv6Only, serveWithKubeProxy, reachSpecs, kernelSpecs)
	withSharedFixture(mode, cluster.DualStack, serveWithKubeProxy, portableSpecs, neighbourRuleSpecs, registrySpecs)
})

// portableSpecs hold whichever program serves loopback, on dual-stack nodes.
func portableSpecs(f *fixture) {
	reachSpecs(f)
	poolSpecs(f)
	serviceSpecs(f)
	udpSpecs(f)
	outlivingSpecs(f)
	topologySpecs(f)
	kernelSpecs(f)
}

// relaySpecs do too, but the rules play no part in them that portableSpecs do not show.
func relaySpecs(f *fixture) {
	affinitySpecs(f)
	failoverSpecs(f)
	truthSpecs(f)
	ownershipSpecs(f)
	reportingSpecs(f)
}

func reachSpecs(f *fixture) {
	for _, loopback := range f.loopbacks() {
		for _, network := range []string{"tcp", "udp"} {
			It("serves "+network+" at "+loopback.String()+" from pods on this node and on another", func(ctx context.Context) {
				near, far := f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote)
				s := f.addService(ctx, alsoOver(v1.ProtocolUDP))
				s.setEndpoints(ctx, near.endpoint(), far.endpoint())
				f.awaitPool(ctx, network, s.at(loopback), near, far)
			})
		}
	}
	if f.stack != cluster.DualStack {
		return
	}

	It("leads each loopback to the endpoints of its own family", func(ctx context.Context) {
		four, six := f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)
		only4, only6 := four.endpoint(), six.endpoint()
		only4.ips, only6.ips = []netip.Addr{four.IPv4()}, []netip.Addr{six.IPv6()}
		s := f.addService(ctx)
		s.setEndpoints(ctx, only4, only6)
		f.awaitPool(ctx, "tcp", s.at(loopback4), four)
		f.awaitPool(ctx, "tcp", s.at(loopback6), six)
	})

	It("serves a single-stack Service on the loopback of its family only", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		four, six := f.addServiceFor(ctx, pod, inStack(cluster.IPv4Only)), f.addServiceFor(ctx, pod, inStack(cluster.IPv6Only))
		f.expectAnswer(ctx, "tcp", pod, four.at(loopback4), six.at(loopback6))
		for _, other := range []netip.AddrPort{four.at(loopback6), six.at(loopback4)} {
			Expect(f.failing(ctx, "tcp", other)()).To(beRefused())
			closeLater(must(f.local.Listen("tcp", other.String())))
		}
	})
}

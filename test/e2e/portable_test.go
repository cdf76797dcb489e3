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

var _ = describeModes("kube-proxy", allModes, func(mode string) {
	for _, stack := range allStacks {
		specs := append(portableSpecs(stack), kernelSpecs)
		if stack == cluster.DualStack {
			specs = append(specs, neighbourRuleSpecs, dnsSpecs, registrySpecs)
		}
		withSharedFixture(mode, stack, serveWithKubeProxy, specs...)
	}
})

// portableSpecs returns the specs that hold whichever program serves loopback.
// Those that do not depend on the IP family run on dual-stack nodes only.
func portableSpecs(stack cluster.Stack) []func(*fixture) {
	if stack != cluster.DualStack {
		return []func(*fixture){reachSpecs}
	}
	return []func(*fixture){reachSpecs, poolSpecs, serviceSpecs, udpSpecs, outlivingSpecs, topologySpecs, affinitySpecs, unlessEmulated(
		failoverSpecs, truthSpecs, endingSpecs, fidelitySpecs, ownershipSpecs, reportingSpecs,
	)}
}

// unlessEmulated leaves specs out of ipvs mode, which often needs a slow guest.
// It is for those in which the rules play no part that other specs do not show.
func unlessEmulated(specs ...func(*fixture)) func(*fixture) {
	return func(f *fixture) {
		if f.mode != ipvs {
			for _, declare := range specs {
				declare(f)
			}
		}
	}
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

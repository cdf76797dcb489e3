//go:build linux

package e2e

import (
	"context"

	. "github.com/onsi/ginkgo/v2"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("kube-proxy", allModes, func(mode string) {
	for _, stack := range allStacks {
		withSharedFixture(mode, stack, serveWithKubeProxy, portableSpecs(stack)...)
	}
})

// portableSpecs returns the specs that hold whichever program serves loopback.
// Those that do not depend on the IP family run on dual-stack nodes only.
func portableSpecs(stack cluster.Stack) []func(*fixture) {
	return []func(*fixture){reachSpecs}
}

func reachSpecs(f *fixture) {
	It("reaches a pod on the same node", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.local)
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
		f.expectPool(ctx, "udp", s.addr(), pod)
	})
}

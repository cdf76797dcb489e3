//go:build linux

package e2e

import (
	"context"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("the add-on's metrics port", []string{nftables}, func(mode string) {
	It("leaves clients their descriptors, and answers a scrape, beside a crowd of idle scrapers", func(ctx context.Context) {
		const maxFiles, scrapers, maxMetricsConns = 256, 600, 16
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		ourAddon(ctx, f, maxFiles)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Eventually(f.metric(ctx, "synced")).Should(BeEquivalentTo(1))
		held := len(descriptors(f.proxy))

		for range scrapers {
			closeLater(must(f.local.Dial(ctx, "tcp", addonMetricsAddress)))
		}
		Expect(f.answers(ctx, "tcp", s.addr(), 20)).To(HaveEach(pod.Name))
		// The last client's two may still be open.
		Expect(len(descriptors(f.proxy)) - held).To(BeNumerically("<=", maxMetricsConns+2))
		Expect(f.metric(ctx, "synced")()).To(BeEquivalentTo(1))
	})
}, own)

//go:build linux

package e2e

import (
	"context"
	"regexp"
	"syscall"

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

		for range scrapers {
			closeLater(must(f.local.Dial(ctx, "tcp", addonMetricsAddress)))
		}
		Expect(f.answers(ctx, "tcp", s.addr(), 20)).To(HaveEach(pod.Name))
		Expect(f.acceptedScrapers(ctx)).To(And(BeNumerically(">", 0), BeNumerically("<=", maxMetricsConns)))
		Expect(f.metric(ctx, "synced")()).To(BeEquivalentTo(1))
	})
}, own)

// acceptedScrapers counts the connections at the metrics port that have a descriptor. The
// add-on stands still meanwhile, so that the count is of one moment.
func (f *fixture) acceptedScrapers(ctx context.Context) int {
	GinkgoHelper()
	Expect(f.proxy.Suspend()).To(Succeed())
	sockets := f.run(ctx, "ss", "-Htne", "state", "established", "src", addonMetricsAddress)
	Expect(f.proxy.Signal(syscall.SIGCONT)).To(Succeed())
	// One that is still in the accept queue has the inode 0.
	return len(regexp.MustCompile(` ino:[1-9]`).FindAllString(sockets, -1))
}

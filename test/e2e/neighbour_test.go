//go:build linux

package e2e

import (
	"context"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// stockFeature is nftables mode's own support for localhost NodePorts, in the release beside the add-on.
type stockFeature struct {
	// alpha is set for 1.37, whose rules reject whatever it does not serve.
	alpha bool
	// on has the arguments that it needs, and fix is what the add-on must advise where it is in the way.
	on  []string
	fix string
}

func (f *fixture) stockFeature(ctx context.Context) stockFeature {
	GinkgoHelper()
	words := strings.Fields(f.run(ctx, cluster.StockKubeProxy, "--version"))
	release := must(version.ParseGeneric(words[len(words)-1]))
	if release.LessThan(version.MajorMinor(1, 38)) {
		return stockFeature{alpha: true, on: []string{"--feature-gates=" + alphaGate + "=true"}, fix: "turn that gate off"}
	}
	return stockFeature{fix: "take loopback out of nodePortAddresses"}
}

var _ = describeModes("add-on beside Kubernetes' own localhost NodePorts", []string{nftables}, func(mode string) {
	It("gives that release's fix for the ports that it holds or rejects, and serves once the fix is made", func(ctx context.Context) {
		const bindGrace = 30 * time.Second
		f := newFixture(ctx, mode, cluster.DualStack)
		feature := f.stockFeature(ctx)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		stock := f.startKubeProxy(ctx, f.stock(append(feature.on, "--nodeport-addresses=primary,localhost")...))
		f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
		addon := f.addonStart(ctx, addonUDP)

		theFix := And(ContainSubstring(feature.fix), Not(ContainSubstring("; or ")))
		held := And(HaveField("Protocol", "TCP"), inState("bind_failed"), HaveField("Fix", theFix))
		rejected := And(HaveField("Protocol", "UDP"), inState("intercepted"), HaveField("Fix", theFix))
		Eventually(addon.status, selfCheckBound, time.Second).WithContext(ctx).Should(HaveField("Ports", ConsistOf(held, held, rejected, rejected)))
		Eventually(logLines, bindGrace+*patience).WithArguments(addon.Process, "Cannot serve a port").Should(ConsistOf(theFix, theFix))
		for _, reason := range []string{"LocalhostNodePortUnavailable", "LocalhostNodePortIntercepted"} {
			Eventually(eventsAbout).WithArguments(ctx, s.Name).Should(ContainElement(And(HaveField("Reason", reason), HaveField("Note", theFix))))
		}

		By("changing only what the fix names, and leaving the old rules to kube-proxy")
		stock.Kill()
		if feature.alpha {
			f.startKubeProxy(ctx, f.stock("--nodeport-addresses=primary,localhost"))
		} else {
			f.startKubeProxy(ctx, f.stock("--nodeport-addresses=primary"))
		}
		Eventually(addon.status, selfCheckBound, time.Second).WithContext(ctx).Should(HaveField("Ports", HaveEach(inState("serving"))))
		f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
		f.expectAnswer(ctx, "udp", pod, s.addrs()...)
	})
}, own)

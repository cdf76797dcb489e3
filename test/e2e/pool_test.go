//go:build linux

package e2e

import (
	"context"
	"fmt"
	"slices"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

func poolSpecs(f *fixture) {
	Context("choosing endpoints", func() {
		var near, far *backend
		BeforeEach(func(ctx context.Context) {
			near, far = f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote)
		})

		It("uses the whole cluster under external policy Cluster, whatever the internal one", func(ctx context.Context) {
			s := f.addService(ctx, internalLocal)
			s.setEndpoints(ctx, near.endpoint(), far.endpoint())
			f.awaitPool(ctx, "tcp", s.addr(), near, far)
		})

		It("prefers this node's ready endpoints under external policy Local", func(ctx context.Context) {
			s := f.addService(ctx, externalLocal)
			s.setEndpoints(ctx, near.endpoint(), far.endpoint())
			f.awaitPool(ctx, "tcp", s.addr(), near)
			s.setEndpoints(ctx, near.endpoint().terminating(), far.endpoint())
			f.awaitPool(ctx, "tcp", s.addr(), far)
		})

		It("crosses nodes under external policy Local when this one has no endpoint", func(ctx context.Context) {
			s := f.addServiceFor(ctx, far, externalLocal, alsoOver(v1.ProtocolUDP))
			// Once the node's own address answers, so do any rules that could drop loopback.
			f.expectAnswer(ctx, "tcp", far, f.atNodeIPs(s)...)
			if f.rulesCoverLoopback {
				// They do. The add-on cannot prevent that, and crosses nodes once an operator's rule has.
				f.expectDropped(ctx, "tcp", s.addrs()...)
				f.acceptOnLoopback(ctx, s)
			}
			f.expectAnswer(ctx, "tcp", far, f.comparableAddrs(s)...)
		})

		for _, network := range []string{"tcp", "udp"} {
			It("keeps "+network+" on this node when both policies are Local, and fails rather than cross", func(ctx context.Context) {
				s := f.addService(ctx, externalLocal, internalLocal, alsoOver(v1.ProtocolUDP))
				s.setEndpoints(ctx, near.endpoint(), far.endpoint())
				f.awaitPool(ctx, network, s.addr(), near)
				s.setEndpoints(ctx, near.endpoint().unready(), far.endpoint())
				if f.rulesCoverLoopback {
					f.expectDropped(ctx, network, s.addrs()...)
				} else {
					f.expectRefused(ctx, network, s.addrs()...)
				}
			})
		}

		It("follows pods through readiness and termination", func(ctx context.Context) {
			labels := map[string]string{"app": uniqueName("app")}
			old, fresh := f.addBackend(ctx, f.local, labelled(labels)), f.addBackend(ctx, f.remote, labelled(labels))
			s := f.addService(ctx, selecting(labels))
			f.awaitPool(ctx, "tcp", s.addr(), old, fresh)

			By("leaving a terminating pod out while another is ready")
			Expect(old.Terminate(ctx)).To(Succeed())
			f.awaitPool(ctx, "tcp", s.addr(), fresh)

			By("falling back on it when none is")
			Expect(fresh.SetReady(ctx, false)).To(Succeed())
			f.awaitPool(ctx, "tcp", s.addr(), old)

			By("refusing once it stops serving too")
			Expect(old.SetReady(ctx, false)).To(Succeed())
			f.expectRefused(ctx, "tcp", s.addr())
		})

		It("merges a Service's slices", func(ctx context.Context) {
			s := f.addServiceFor(ctx, near)
			s.setSlice(ctx, "second", near.endpoint(), far.endpoint())
			f.awaitPool(ctx, "tcp", s.addr(), near, far)
			s.setSlice(ctx, "second")
			f.awaitPool(ctx, "tcp", s.addr(), near)
		})
	})
}

func topologySpecs(f *fixture) {
	It("follows the hints that trafficDistribution asks for", func(ctx context.Context) {
		labels := map[string]string{"app": uniqueName("app")}
		sameNode := f.addBackend(ctx, f.local, labelled(labels))
		sameZone := f.addBackend(ctx, f.addNode(ctx, localZone), labelled(labels))
		otherZone := f.addBackend(ctx, f.remote, labelled(labels))
		s := f.addService(ctx, selecting(labels))
		f.awaitPool(ctx, "tcp", s.addr(), sameNode, sameZone, otherZone)

		s.update(ctx, func(s *v1.Service) { s.Spec.TrafficDistribution = ptr.To(v1.ServiceTrafficDistributionPreferSameZone) })
		f.awaitPool(ctx, "tcp", s.addr(), sameNode, sameZone)
		s.update(ctx, func(s *v1.Service) { s.Spec.TrafficDistribution = ptr.To(v1.ServiceTrafficDistributionPreferSameNode) })
		f.awaitPool(ctx, "tcp", s.addr(), sameNode)
	})

	It("follows a change of the node's zone", func(ctx context.Context) {
		setZone := func(ctx context.Context, zone string) {
			patch := fmt.Appendf(nil, `{"metadata":{"labels":{%q:%q}}}`, v1.LabelTopologyZone, zone)
			must(testCluster.Client.CoreV1().Nodes().Patch(ctx, f.local.Name, types.MergePatchType, patch, metav1.PatchOptions{}))
		}
		first, second := f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)
		s := f.addService(ctx)
		s.setEndpoints(ctx, first.endpoint().forZone(localZone), second.endpoint().forZone(remoteZone))
		f.awaitPool(ctx, "tcp", s.addr(), first)

		setZone(ctx, remoteZone)
		DeferCleanup(setZone, localZone)
		f.awaitPool(ctx, "tcp", s.addr(), second)
	})
}

func affinitySpecs(f *fixture) {
	Context("with two endpoints", func() {
		var pods []*backend
		BeforeEach(func(ctx context.Context) {
			pods = []*backend{f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote)}
		})
		addService := func(ctx context.Context, edits ...func(*v1.Service)) *service {
			s := f.addService(ctx, edits...)
			s.setEndpoints(ctx, pods[0].endpoint(), pods[1].endpoint())
			f.settle(ctx)
			return s
		}

		It("takes them in turn", own, func(ctx context.Context) {
			names := must(f.answers(ctx, "tcp", addService(ctx).addr(), 10))
			Expect(slices.Compact(slices.Clone(names))).To(Equal(names))
		})

		It("keeps a sticky client with one until it leaves the pool", func(ctx context.Context) {
			s := addService(ctx, sticky(3600))
			if first := must(f.asking(ctx, "tcp", s.addr())()); first != pods[0].Name {
				slices.Reverse(pods)
			}
			Expect(f.answers(ctx, "tcp", s.addr(), 16)).To(HaveEach(pods[0].Name))

			s.setEndpoints(ctx, pods[1].endpoint())
			f.expectAnswer(ctx, "tcp", pods[1], s.addr())
			s.setEndpoints(ctx, pods[0].endpoint(), pods[1].endpoint())
			f.settle(ctx)
			Expect(f.answers(ctx, "tcp", s.addr(), 16)).To(HaveEach(pods[1].Name))
		})

		It("forgets a sticky client after the timeout", func(ctx context.Context) {
			s := addService(ctx, sticky(1))
			first := must(f.asking(ctx, "tcp", s.addr())())
			// A proxy that picks at random needs several tries.
			Eventually(f.asking(ctx, "tcp", s.addr())).WithPolling(1200 * time.Millisecond).WithTimeout(20 * time.Second).ShouldNot(Equal(first))
		})
	})
}

func failoverSpecs(f *fixture) {
	It("hides a refusing and a silent endpoint while one works", func(ctx context.Context) {
		const clients, rivalDelay = 200, 250 * time.Millisecond
		good, refusing, silent := f.addPod(ctx, f.remote), f.addPod(ctx, f.remote), f.addPod(ctx, f.remote)
		accepted := &countingListener{Listener: good.listen()}
		go greetConnections(accepted, good.Name+"\n")
		Expect(silent.Close()).To(Succeed())
		s := f.addService(ctx)
		s.setEndpoints(ctx, refusing.endpoint(), silent.endpoint(), good.endpoint())
		f.settle(ctx)

		waited := 0
		for i := range clients {
			start := time.Now()
			Expect(ask(ctx, f.local.Host, "tcp", s.addr())).To(Equal(good.Name), "client %d", i)
			if time.Since(start) >= rivalDelay {
				waited++
			}
		}
		Expect(accepted.count.Load()).To(BeEquivalentTo(clients))
		// A third would wait if failures were not remembered.
		Expect(waited).To(BeNumerically("<", clients/6))
	})

	It("moves a sticky client whose endpoint starts to refuse", func(ctx context.Context) {
		first, second := f.addPod(ctx, f.remote), f.addBackend(ctx, f.remote)
		listener := first.listen()
		go greetConnections(listener, first.Name+"\n")
		s := f.addServiceFor(ctx, first, sticky(3600))
		f.expectAnswer(ctx, "tcp", first, s.addr())
		s.setEndpoints(ctx, first.endpoint(), second.endpoint())
		f.settle(ctx)

		Expect(listener.Close()).To(Succeed())
		Expect(f.answers(ctx, "tcp", s.addr(), 8)).To(HaveEach(second.Name))
	})

	It("crosses nodes under external policy Local when this one's endpoint fails", func(ctx context.Context) {
		refusing, far := f.addPod(ctx, f.local), f.addBackend(ctx, f.remote)
		s := f.addService(ctx, externalLocal)
		s.setEndpoints(ctx, refusing.endpoint(), far.endpoint())
		f.settle(ctx)
		Expect(f.answers(ctx, "tcp", s.addr(), 16)).To(HaveEach(far.Name))
	})

	It("refuses when every endpoint refuses", func(ctx context.Context) {
		s := f.addService(ctx)
		s.setEndpoints(ctx, f.addPod(ctx, f.local).endpoint(), f.addPod(ctx, f.remote).endpoint())
		f.settle(ctx)
		Eventually(f.failing(ctx, "tcp", s.addr())).Should(beRefused())
	})
}

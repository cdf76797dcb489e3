//go:build linux

package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	noDrain    = "--drain-timeout=1ms"
	noHandover = "--handover-secret="
)

// handOverTo ends a pod whose successor is ready, and wants that to have taken over.
func (p *addonPod) handOverTo(ctx context.Context, next *addonPod) *addonPod {
	GinkgoHelper()
	Expect(p.Signal(syscall.SIGTERM)).To(Succeed())
	return p.awaitHandOver(ctx, next)
}

func (p *addonPod) awaitHandOver(ctx context.Context, next *addonPod) *addonPod {
	GinkgoHelper()
	Expect(exitStatus(ctx, p.Process)).To(BeZero())
	Expect(logLines(p.Process, "Handed over")).To(HaveLen(1))
	Eventually(logLines).WithArguments(next.Process, "Took over").Should(HaveLen(1))
	return next
}

// repeat calls step until finish is called, which returns the first error.
func repeat(ctx context.Context, pause time.Duration, steps ...func() error) (finish func() error) {
	running, stop := context.WithCancel(ctx)
	var group errgroup.Group
	for _, step := range steps {
		group.Go(func() error {
			for ; running.Err() == nil; time.Sleep(pause) {
				if err := step(); err != nil {
					return err
				}
			}
			return step()
		})
	}
	return func() error {
		stop()
		return group.Wait()
	}
}

// No kube-proxy runs here. Of the native modes, this is the one with time to spare.
var _ = describeModes("add-on's hand-over", []string{iptables}, func(mode string) {
	var f *fixture
	BeforeEach(func(ctx context.Context) { f = newFixture(ctx, mode, cluster.DualStack) })

	// The programs take turns. Every fifth rollout also has a reset and a dial under way.
	DescribeTable("goes unnoticed by every kind of client, 20 times over", func(ctx context.Context, programs []string) {
		startPod := func(turn int) *addonPod {
			return f.addonStartProgram(ctx, programs[turn%len(programs)], addonUDP, noDrain)
		}
		echoing, passive := f.addBackend(ctx, f.remote), f.addPod(ctx, f.remote)
		listener, packets := passive.listen(), closeLater(must(passive.ListenPacket("udp", fmt.Sprint(":", backendPort))))
		echo, s, empty := f.addServiceFor(ctx, echoing), f.addServiceFor(ctx, passive, alsoOver(v1.ProtocolUDP)), f.addService(ctx)
		addon := startPod(0)

		idle, bulk, stalled, halfClosed := f.connect(ctx, s, listener), f.connect(ctx, s, listener), f.connect(ctx, s, listener), f.connect(ctx, s, listener)
		for _, st := range []stream{bulk, stalled} {
			Expect(st.allow(10 * *patience)).To(Succeed())
			go func() { _, _ = io.Copy(st.server, noise(1<<50)) }()
		}
		expectDelivery(halfClosed.client, halfClosed.server, mebibyte)
		wanted, flow := noise(1<<50), f.dial(ctx, "udp", s.addr())
		var source net.Addr
		finishEchoes := f.addonLoad(ctx, echo.at(loopback6), 4)
		finish := repeat(ctx, time.Millisecond,
			func() error {
				got, err := io.ReadAll(io.LimitReader(bulk.client, mebibyte/4))
				if want, _ := io.ReadAll(io.LimitReader(wanted, mebibyte/4)); err == nil && !bytes.Equal(got, want) {
					return errors.New("the bulk stream has a wrong byte, or has ended")
				}
				return err
			},
			func() error { _, err := ask(ctx, f.local.Host, "tcp", echo.addr()); return err },
			func() error {
				deadline := time.Now().Add(*patience)
				_, sendErr := flow.Write([]byte("?"))
				deadlineErr := errors.Join(packets.SetDeadline(deadline), flow.SetDeadline(deadline))
				_, from, err := packets.ReadFrom(make([]byte, 1))
				if err := errors.Join(sendErr, deadlineErr, err); err != nil || source != nil && from.String() != source.String() {
					return fmt.Errorf("the flow went from %v to %v: %w", source, from, err)
				}
				source = from
				_, sendErr = packets.WriteTo([]byte("!"), from)
				_, err = flow.Read(make([]byte, 1))
				return errors.Join(sendErr, err)
			},
			func() error {
				if err := f.bindError(empty.addr()); !errors.Is(err, syscall.EADDRINUSE) {
					return fmt.Errorf("binding a port that refuses gives %v", err)
				}
				return nil
			})

		for rollout := range 20 {
			next := startPod(rollout + 1)
			if rollout%5 != 0 {
				addon = addon.handOverTo(ctx, next)
				continue
			}
			// The reset must wait for a client that takes none of the bytes before it.
			resetting := f.connect(ctx, s, listener)
			unmuteClient, unmutePod := mute(resetting.client), mute(listener)
			must(io.WriteString(resetting.server, "last words"))
			abort(resetting.server)
			dialling := f.dial(ctx, "tcp", s.addr())
			Expect(addon.Signal(syscall.SIGTERM)).To(Succeed())
			// It waits for only 2 s, so the old pod's exit comes after.
			Eventually(next.Log).Should(ContainSubstring("Took over"))
			unmuteClient()
			unmutePod()
			addon = addon.awaitHandOver(ctx, next)
			words, err := io.ReadAll(resetting.client)
			Expect(err).To(beReset())
			Expect(words).To(BeEquivalentTo("last words"))
			Expect(stream{dialling.(*net.TCPConn), closeLater(must(listener.AcceptTCP()))}.exchange()).To(Succeed())
		}

		Expect(errors.Join(finish(), finishEchoes(), idle.exchange(), halfClosed.allow(*patience))).To(Succeed())
		expectDelivery(halfClosed.server, halfClosed.client, mebibyte)
		Expect(checksum(io.LimitReader(stalled.client, 32*mebibyte))).To(Equal(must(checksum(noise(32 * mebibyte)))))
		Eventually(f.metric(ctx, "handovers_total", "result=taken")).Should(BeEquivalentTo(1))
		Expect(addon.Log()).NotTo(MatchRegexp(`(?m)^E\d`))
	},
		Entry("within this release", []string{addonName}),
		Entry("up from the last release, and back to it", []string{addonReleased, addonName}),
	)

	It("keeps affinity through an upgrade from the last release, and a rollback to it", func(ctx context.Context) {
		pods := []*backend{f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)}
		addon := f.addonStartProgram(ctx, addonReleased)
		// Each Service's client is tied to another pod, so the hash cannot account for both.
		var tied []*service
		for _, pod := range pods {
			s := f.addServiceFor(ctx, pod, sticky(3600))
			f.expectAnswer(ctx, "tcp", pod, s.addr())
			s.setEndpoints(ctx, pods[0].endpoint(), pods[1].endpoint())
			tied = append(tied, s)
		}
		f.settle(ctx)
		for _, program := range []string{addonName, addonReleased} {
			addon = addon.handOverTo(ctx, f.addonStartProgram(ctx, program))
			for i, s := range tied {
				Expect(f.answers(ctx, "tcp", s.addr(), 3)).To(HaveEach(pods[i].Name))
			}
		}
	})

	It("gives the streams to a successor with other addresses and gates, which closes the ports that it does not want", func(ctx context.Context) {
		old := f.addonStart(ctx, addonUDP, noDrain)
		st, s, _ := f.openStream(ctx)
		udp := f.addServiceFor(ctx, f.addBackend(ctx, f.remote), alsoOver(v1.ProtocolUDP))
		Eventually(f.retrying(ctx, "udp", udp.addr())).ShouldNot(BeEmpty())
		old.handOverTo(ctx, f.addonStart(ctx, "--nodeport-addresses=::1/128"))
		Expect(st.exchange()).To(Succeed())
		for _, s := range []*service{s, udp} {
			Expect(f.sockets(ctx, s.nodePort())).To(ConsistOf(socketNames("tcp", s.at(loopback6))))
		}
	})

	It("neither refuses nor misleads a client when the successor has missed the end of an outage", func(ctx context.Context) {
		pod, deleted := f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)
		filled, gone := f.addService(ctx), f.addServiceFor(ctx, deleted)
		old, next := f.addonStart(ctx, noDrain), f.addonStart(ctx, noDrain)
		Expect(next.Suspend()).To(Succeed())
		testCluster.StopAPIServer()
		Expect(testCluster.StartAPIServer(ctx)).To(Succeed())
		filled.setEndpoints(ctx, pod.endpoint())
		gone.delete(ctx)
		heir := f.addServiceFor(ctx, pod, atNodePort(gone.nodePort()))
		f.expectAnswer(ctx, "tcp", pod, filled.addr(), heir.addr())
		// The rule stands for a long back-off of the successor's informers.
		f.run(ctx, "nft", fmt.Sprintf("add table inet outage; add chain inet outage out { type filter hook output priority 0; }; "+
			"add rule inet outage out tcp dport %d reject with tcp reset", cluster.APIServerAddress(f.stack).Port()))
		Expect(next.Signal(syscall.SIGCONT)).To(Succeed())
		Eventually(next.Log).Should(ContainSubstring("Cannot reach the API server"))

		old.handOverTo(ctx, next)
		clients := []net.Conn{f.dial(ctx, "tcp", filled.addr()), f.dial(ctx, "tcp", heir.addr())}
		f.run(ctx, "nft", "delete table inet outage")
		for _, client := range clients {
			Expect(askUntil(client, time.Now().Add(2**patience))).To(Equal(pod.Name))
		}
	}, SpecPriority(-1))

	It("gives everything to a successor that is ready while another exits and a third refuses", func(ctx context.Context) {
		s := f.addServiceFor(ctx, f.addBackend(ctx, f.remote))
		addon := f.addonStart(ctx, noDrain)
		finishStreams := f.addonLoad(ctx, s.addr(), 2)
		for range 100 {
			f.dial(ctx, "tcp", s.addr())
		}
		refusing := f.addonNew(ctx, noDrain)
		refusing.command.MaxFiles = 200
		refusing.start().awaitReady(ctx)
		for range 8 {
			exiting, next := f.addonStart(ctx, noDrain), f.addonStart(ctx, noDrain)
			Expect(errors.Join(addon.Signal(syscall.SIGTERM), exiting.Signal(syscall.SIGTERM))).To(Succeed())
			Expect(exitStatus(ctx, addon.Process)).To(BeZero())
			Expect(exitStatus(ctx, exiting.Process)).To(BeZero())
			addon = next
		}
		Expect(finishStreams()).To(Succeed())
	})

	It("keeps its key when the manifests are applied again", func(ctx context.Context) {
		f.addonStart(ctx)
		secrets := testCluster.Client.CoreV1().Secrets(metav1.NamespaceSystem)
		before := must(secrets.Get(ctx, addonName, metav1.GetOptions{})).Data
		Expect(before).To(HaveKeyWithValue("key.v1", HaveLen(32)))
		Expect(testCluster.Apply(ctx, addonDeploy(ctx).text)).To(Succeed())
		Expect(must(secrets.Get(ctx, addonName, metav1.GetOptions{})).Data).To(Equal(before))
	})

	for name, failure := range map[string]struct {
		old, next []string
		noSecret  bool
		maxFiles  int
		killed    bool
		stopped   bool
		// cause is empty if the predecessor should not even try.
		cause string
	}{
		"the successor is killed":               {killed: true, cause: "no successor"},
		"the successor is stopped":              {stopped: true, cause: "none answered"},
		"the successor is short of descriptors": {maxFiles: 200, cause: "RLIMIT_NOFILE"},
		"the successor knows of no hand-over":   {next: []string{noHandover}, cause: "no successor"},
		"the predecessor knows of no hand-over": {old: []string{noHandover}},
		"the Secret is not there":               {noSecret: true, cause: "not found"},
		"the Secret is forbidden":               {old: []string{noHandover + "default/other"}, next: []string{noHandover + "default/other"}, cause: "forbidden"},
	} {
		It("falls back on a drain if "+name, func(ctx context.Context) {
			pod := f.addBackend(ctx, f.remote)
			s := f.addServiceFor(ctx, pod)
			if manifest := addonDeploy(ctx); failure.noSecret {
				Expect(testCluster.Client.CoreV1().Secrets(metav1.NamespaceSystem).Delete(ctx, addonName, metav1.DeleteOptions{})).To(Succeed())
				DeferCleanup(testCluster.Apply, manifest.text)
			}
			old := f.addonStart(ctx, failure.old...)
			finishStreams := f.addonLoad(ctx, s.addr(), 2)
			var idle []net.Conn
			for range 100 {
				idle = append(idle, f.dial(ctx, "tcp", s.addr()))
			}
			next := f.addonNew(ctx, failure.next...)
			next.command.MaxFiles = failure.maxFiles
			next.start().awaitReady(ctx)
			if failure.killed {
				next.Kill()
			} else if failure.stopped {
				Expect(next.Suspend()).To(Succeed())
			}

			Expect(old.Signal(syscall.SIGTERM)).To(Succeed())
			Eventually(old.Log).Should(ContainSubstring("Released the ports"))
			// A line from start-up may name the same cause.
			_, explanation, tried := strings.Cut(old.Log(), "Did not hand over")
			if failure.cause == "" {
				Expect(tried).To(BeFalse(), "it has tried to hand over")
			} else {
				Expect(explanation).To(ContainSubstring(failure.cause))
			}
			if !failure.killed {
				Expect(next.Signal(syscall.SIGCONT)).To(Succeed())
				f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
			}
			if failure.maxFiles != 0 {
				Eventually(f.metric(ctx, "handovers_total", "result=refused")).Should(BeEquivalentTo(1))
			}
			for _, conn := range idle {
				Expect(askOver(conn)).To(Equal(pod.Name))
				Expect(conn.Close()).To(Succeed())
			}
			Expect(finishStreams()).To(Succeed())
			Expect(exitStatus(ctx, old.Process)).To(BeZero())
		})
	}
}, own)

//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/types"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// recoveryTime is how soon a port must accept again, with few others failing.
var recoveryTime = slowness * 2 * time.Second

// connecting returns a function, for Eventually, with a client that writes, closes and never reads.
func (f *fixture) connecting(ctx context.Context, addr netip.AddrPort, timeout time.Duration) func() error {
	return func() error {
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		conn, err := f.local.Dial(ctx, "tcp", addr.String())
		if err != nil {
			return err
		}
		// A reset may come at any moment from here on, unknown to such a client.
		_, _ = io.WriteString(conn, "a line for the log\n")
		return conn.Close()
	}
}

func timeOut() types.GomegaMatcher { return MatchError(os.IsTimeout, "IsTimeout") }

// truthSpecs are about what connect tells a client, whose kernel has been answered by the node's own.
func truthSpecs(f *fixture) {
	It("lets a client's connect time out while the only pod is silent, and serves it once that answers", func(ctx context.Context) {
		pod := f.addPod(ctx, f.remote)
		listener := pod.listen()
		go greetConnections(listener, pod.Name+"\n")
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())

		unmute := mute(listener)
		impatient := f.connecting(ctx, s.addr(), 200*time.Millisecond)
		Eventually(impatient).WithTimeout(attemptTimeout()).Should(timeOut())
		Consistently(impatient, time.Second).Should(timeOut())
		time.AfterFunc(100*time.Millisecond, unmute)
		Expect(greetingWithin(*patience, f, s)).To(Equal(pod.Name))
	})

	It("lets a client of localhost fall back from ::1 where the pod listens on IPv4 only", func(ctx context.Context) {
		pod := f.addPod(ctx, f.remote)
		go greetConnections(closeLater(must(pod.Listen("tcp4", fmt.Sprint(":", backendPort)))), pod.Name+"\n")
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.at(loopback4))
		// No client has come to ::1 before this one.
		time.Sleep(recoveryTime / 2)
		Expect(f.connecting(ctx, s.at(loopback6), attemptTimeout())()).To(beRefused())
	})

	It("fails the connect of all but the first client once the only pod's server has stopped, and serves when it is back", func(ctx context.Context) {
		pod := f.addPod(ctx, f.remote)
		listener := pod.listen()
		go greetConnections(listener, pod.Name+"\n")
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())

		Expect(listener.Close()).To(Succeed())
		Expect(f.failing(ctx, "tcp", s.addr())()).To(Or(beRefused(), beReset()))
		for client := range 9 {
			Expect(f.connecting(ctx, s.addr(), attemptTimeout())()).To(beRefused(), "client %d", client+2)
			time.Sleep(200 * time.Millisecond)
		}
		go greetConnections(pod.listen(), pod.Name+"\n")
		time.Sleep(recoveryTime)
		Expect(f.answers(ctx, "tcp", s.addr(), 10)).To(HaveEach(pod.Name))
	})
}

var _ = describeModes("add-on's ports of dead Services", []string{iptables}, func(mode string) {
	It("cost under a twentieth of a core where there are 2,768 in both families, and all recover", func(ctx context.Context) {
		const ports, probesPerSecond = 2768, 200
		round := 2 * ports * time.Second / probesPerSecond
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addPod(ctx, f.remote)
		addrs := f.addPorts(ctx, pod, cluster.DualStack, 30000, ports)
		addon := f.addonStart(ctx)

		By("having a client try each, which is quicker than the probes")
		for _, addr := range addrs {
			Expect(f.failing(ctx, "tcp", addr)()).To(Or(beRefused(), beReset()))
		}
		failing := f.metric(ctx, "unserved_ports", "reason=endpoints_failing")
		Eventually(failing).Should(BeEquivalentTo(2 * ports))

		const spell = 5 * time.Second
		Eventually(func() time.Duration {
			before := cpuTime(addon.Process)
			time.Sleep(spell)
			used := cpuTime(addon.Process) - before
			AddReportEntry("share of a core", float64(used)/float64(spell))
			return used
		}).Should(BeNumerically("<", spell/20))

		accepted := &countingListener{Listener: pod.listen()}
		go greetConnections(accepted, pod.Name+"\n")
		Eventually(failing, round+*patience, time.Second).Should(BeZero())
		Expect(accepted.count.Load()).To(BeZero(), "connections that probes have made")
	})

	It("go on refusing and holding through a rollout, and none is deaf after a rollback", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		stopped, silent := f.addPod(ctx, f.remote), f.addPod(ctx, f.remote)
		listener := silent.listen()
		go greetConnections(listener, silent.Name+"\n")
		unmute := mute(listener)
		refusing, holding := f.addServiceFor(ctx, stopped), f.addServiceFor(ctx, silent)
		addon := f.addonStart(ctx)
		Eventually(f.metric(ctx, "unserved_ports", "reason=endpoints_failing")).Should(BeEquivalentTo(4))

		addon = addon.handOverTo(ctx, f.addonStart(ctx))
		for i := range f.loopbacks() {
			Expect(f.connecting(ctx, holding.addrs()[i], 200*time.Millisecond)()).To(timeOut())
			Expect(f.connecting(ctx, refusing.addrs()[i], attemptTimeout())()).To(beRefused())
		}

		addon.handOverTo(ctx, f.addonStartProgram(ctx, addonReleased))
		unmute()
		go greetConnections(stopped.listen(), stopped.Name+"\n")
		f.expectAnswer(ctx, "tcp", silent, holding.addrs()...)
		f.expectAnswer(ctx, "tcp", stopped, refusing.addrs()...)
	})

	// The last release spoils the socket of such a port if it gets one that refuses, even from itself.
	DescribeTable("relay both ways if they had no endpoint", func(ctx context.Context, programs []string) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod, s := f.addPod(ctx, f.remote), f.addService(ctx)
		addon := f.addonStartProgram(ctx, programs[0])
		Eventually(f.metric(ctx, "unserved_ports", "reason=no_endpoints")).Should(BeEquivalentTo(2))
		for _, program := range programs[1:] {
			addon = addon.handOverTo(ctx, f.addonStartProgram(ctx, program))
			for _, addr := range s.addrs() {
				Expect(f.connecting(ctx, addr, attemptTimeout())()).To(beRefused())
			}
		}

		listener := pod.listen()
		s.setEndpoints(ctx, pod.endpoint())
		Eventually(f.metric(ctx, "listeners")).Should(BeEquivalentTo(2))
		Eventually(f.metric(ctx, "unserved_ports")).Should(BeZero())
		Expect(f.connect(ctx, s, listener).exchange()).To(Succeed())
	},
		Entry("during a rollback", []string{addonName, addonReleased}),
		Entry("during an upgrade, and the last release's rollout before it", []string{addonReleased, addonReleased, addonName}),
	)
}, own)

//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	eventsv1 "k8s.io/api/events/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

func ownershipSpecs(f *fixture) {
	It("serves or fails each client while the only endpoint comes and goes", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		addr := s.addr()
		f.expectAnswer(ctx, "tcp", pod, addr)

		flapping, stop := context.WithCancel(ctx)
		defer stop()
		var client errgroup.Group
		client.Go(func() error {
			for ; flapping.Err() == nil; time.Sleep(5 * time.Millisecond) {
				_, err := ask(ctx, f.local.Host, "tcp", addr)
				if err != nil && !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, syscall.ECONNRESET) {
					return err
				}
			}
			return nil
		})
		for range 10 {
			s.setEndpoints(ctx)
			f.expectRefused(ctx, "tcp", addr)
			s.setEndpoints(ctx, pod.endpoint())
			f.expectAnswer(ctx, "tcp", pod, addr)
		}
		stop()
		Expect(client.Wait()).To(Succeed())
		Eventually(func() string {
			return f.run(ctx, "ss", "-Htn", "state", "close-wait", fmt.Sprintf("sport = :%d or dport = :%d", addr.Port(), backendPort))
		}).Should(BeEmpty())
	})

	It("serves a port soon after another program lets go of it, with no change in the API", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s, holder := f.addServiceOnBusyPort(ctx, pod)
		// Not settle, whose last step is a change that could cause another try.
		f.expectAnswer(ctx, "tcp", pod, f.addServiceFor(ctx, pod, inStack(cluster.IPv4Only)).addr())
		Expect(holder.Close()).To(Succeed())
		// Well before a periodic sync could do it.
		Eventually(f.asking(ctx, "tcp", s.addr())).WithTimeout(attemptTimeout() + time.Second).Should(Equal(pod.Name))
	})

	It("lets no other program take the traffic of a port that has no endpoints", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		s.setEndpoints(ctx)
		f.expectRefused(ctx, "tcp", s.addr())

		for _, address := range []string{s.addr().String(), fmt.Sprint(":", s.nodePort())} {
			// Rules keep the traffic without keeping the port.
			if listener, err := f.local.Listen("tcp", address); err == nil {
				go greetConnections(closeLater(listener), "another program\n")
			}
			Expect(f.failing(ctx, "tcp", s.addr())()).To(beRefused(), "after trying to listen at %s", address)
		}
	})

	It("holds two descriptors and no pipe for an idle connection", func(ctx context.Context) {
		const idle, slack = 2000, 20
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		before := len(descriptors(f.proxy))
		held := func() int { return len(descriptors(f.proxy)) - before }

		var conns []net.Conn
		for range idle {
			conn := must(f.local.Dial(ctx, "tcp", s.addr().String()))
			defer func() { _ = conn.Close() }()
			Expect(askOver(conn)).To(Equal(pod.Name))
			conns = append(conns, conn)
		}
		Eventually(held).Should(BeNumerically("<=", 2*idle+slack))
		pipes := slices.DeleteFunc(descriptors(f.proxy), func(target string) bool { return !strings.HasPrefix(target, "pipe:") })
		Expect(len(pipes)).To(BeNumerically("<", slack))

		for _, conn := range conns {
			Expect(conn.Close()).To(Succeed())
		}
		Eventually(held).Should(BeNumerically("<=", slack))
	})
}

// addServiceOnBusyPort adds an IPv4 Service whose port another program holds.
func (f *fixture) addServiceOnBusyPort(ctx context.Context, pod *backend) (*service, net.Listener) {
	GinkgoHelper()
	port := uniqueNodePort()
	holder := closeLater(must(f.local.Listen("tcp4", fmt.Sprint(":", port))))
	return f.addServiceFor(ctx, pod, atNodePort(port), inStack(cluster.IPv4Only)), holder
}

func reportingSpecs(f *fixture) {
	It("reports a busy port once, in the log and in an Event", own, func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		started := time.Now()
		s, holder := f.addServiceOnBusyPort(ctx, pod)
		events := func() ([]eventsv1.Event, error) { return eventsAbout(ctx, s.Name) }
		warning := And(
			HaveField("Type", v1.EventTypeWarning),
			HaveField("Reason", "LocalhostNodePortUnavailable"),
			HaveField("Regarding.UID", s.UID),
			HaveField("Note", And(ContainSubstring(s.Name), ContainSubstring(f.local.Name), ContainSubstring("Stop the program"))),
			HaveField("EventTime.Time", BeTemporally(">=", started.Add(f.bindGrace))),
			HaveField("Series", BeNil()))
		Eventually(events).WithTimeout(f.bindGrace + *patience).Should(ConsistOf(warning))
		Expect(f.metric(ctx, "unserved_ports", "reason=bind_failed")()).To(BeEquivalentTo(1))

		By("waiting for more retries")
		retries := f.metric(ctx, "listener_creation_failures_total")
		Eventually(retries).Should(BeNumerically(">", must(retries())+2))
		Expect(holder.Close()).To(Succeed())
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Eventually(events).Should(ConsistOf(warning, HaveField("Reason", "LocalhostNodePortRecovered")))
		Eventually(logLines).WithArguments(f.proxy, s.addr().String()).Should(HaveExactElements(HavePrefix("E"), HavePrefix("I")))
	})

	It("logs once, at the default verbosity, that every endpoint of a Service fails", own, func(ctx context.Context) {
		s := f.addServiceFor(ctx, f.addPod(ctx, f.remote), inStack(cluster.IPv4Only))
		f.settle(ctx)
		failing := f.metric(ctx, "unserved_ports", "reason=endpoints_failing")
		Eventually(failing).Should(BeEquivalentTo(1))
		for range 5 {
			Expect(f.failing(ctx, "tcp", s.addr())()).To(beRefused())
		}
		Eventually(logLines).WithArguments(f.proxy, "default/"+s.Name).Should(HaveLen(1))
	})

	It("opens no socket for SCTP, and counts the port as unserved", own, func(ctx context.Context) {
		s := f.addServiceFor(ctx, f.addBackend(ctx, f.remote), func(s *v1.Service) { s.Spec.Ports[0].Protocol = v1.ProtocolSCTP })
		unserved := f.metric(ctx, "unserved_ports", "protocol=SCTP", "reason=protocol_unsupported")
		Eventually(unserved).Should(BeEquivalentTo(len(s.addrs())))
		f.settle(ctx)
		Expect(f.sockets(ctx, s.nodePort())).To(BeEmpty())
		Expect(f.metric(ctx, "listeners", "protocol=SCTP")()).To(BeZero())
		s.delete(ctx)
		Eventually(unserved).Should(BeZero())
	})
}

//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// program starts one of ours with TCP and UDP on, a limit on open files, and its log in a pipe.
type program func(ctx context.Context, f *fixture, maxFiles int, args ...string)

func ourKubeProxy(ctx context.Context, f *fixture, maxFiles int, args ...string) {
	k := f.underTest(args...)
	k.MaxFiles, k.PipeLog = maxFiles, true
	f.startKubeProxy(ctx, k)
}

func ourAddon(ctx context.Context, f *fixture, maxFiles int, args ...string) {
	pod := f.addonNew(ctx, append(args, addonUDP)...)
	pod.command.MaxFiles, pod.command.PipeLog = maxFiles, true
	pod.start().awaitReady(ctx)
}

// describePrograms declares specs once for each of our programs, with a fixture that runs nothing yet.
func describePrograms(text string, body func(f *fixture, start program)) bool {
	return describeModes(text, []string{nftables}, func(mode string) {
		for i, start := range []program{ourKubeProxy, ourAddon} {
			Context([]string{"in kube-proxy", "in the add-on"}[i], func() {
				f := &fixture{}
				BeforeEach(func(ctx context.Context) {
					*f = fixture{mode: mode, stack: cluster.IPv4Only}
					f.open(ctx)
				})
				body(f, start)
			})
		}
	}, own)
}

var _ = describePrograms("isolation", func(f *fixture, start program) {
	It("gives no UDP client another's late reply", func(ctx context.Context) {
		const clients = 2000
		pod := f.addPod(ctx, f.remote)
		server := closeLater(must(pod.ListenPacket("udp", fmt.Sprint(":", backendPort))))
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		start(ctx, f, 4096)
		f.settle(ctx)

		Expect(server.SetDeadline(time.Now().Add(*patience))).To(Succeed())
		var sockets []net.Conn
		var sources []net.Addr
		for range clients {
			sockets = append(sockets, closeLater(must(f.local.Dial(ctx, "udp", s.addr().String()))))
		}
		for _, socket := range sockets {
			must(socket.Write([]byte("?")))
			_, source, err := server.ReadFrom(make([]byte, 1))
			Expect(err).NotTo(HaveOccurred())
			sources = append(sources, source)
		}
		evicted := int(must(f.metric(ctx, "evicted_flows_total")()))
		Expect(evicted).To(BeNumerically(">", clients/2))
		for i, source := range sources {
			must(server.WriteTo(fmt.Append(nil, i), source))
		}
		// A reply that went astray would be ahead of the client's own.
		for i := evicted; i < clients; i++ {
			reply := make([]byte, 8)
			Expect(sockets[i].SetDeadline(time.Now().Add(*patience))).To(Succeed())
			Expect(string(reply[:must(sockets[i].Read(reply))])).To(Equal(fmt.Sprint(i)))
		}
	})

	It("serves a healthy Service beside one whose endpoints drop SYNs", func(ctx context.Context) {
		pod, sick := f.addBackend(ctx, f.remote), f.addService(ctx)
		healthy := f.addServiceFor(ctx, pod)
		sick.setEndpoints(ctx, f.silentEndpoints(ctx, 1000))
		start(ctx, f, 1024)
		f.expectAnswer(ctx, "tcp", pod, healthy.addr())
		held := len(descriptors(f.proxy))

		// They come before the probes have found every endpoint silent.
		for range 30 {
			f.connectAtOnce(sick.addr(), 10)
			Expect(f.answers(ctx, "tcp", healthy.addr(), 3)).To(HaveEach(pod.Name))
			Expect(len(descriptors(f.proxy))-held).To(BeNumerically("<=", 1024/4+1024/16), "those of waiting clients, and of probes")
			time.Sleep(100 * time.Millisecond)
		}
		Eventually(logLines).WithArguments(f.proxy, "share of the open files").Should(ConsistOf(ContainSubstring(sick.Name)))
	})

	It("relays and syncs while its stderr is a full pipe, and counts the lines that it drops", func(ctx context.Context) {
		start(ctx, f, 0, "-v=4")
		st, _, _ := f.openStream(ctx)
		resume := f.proxy.StallLog()
		defer resume()

		broken, pod := f.addServiceFor(ctx, f.addPod(ctx, f.remote)), f.addBackend(ctx, f.remote)
		Eventually(f.failing(ctx, "tcp", broken.addr())).Should(beRefused())
		f.settle(ctx)
		fresh := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, fresh.addr())
		// Each makes two lines, and the log's queue holds 8,192.
		Expect(f.answers(ctx, "tcp", fresh.addr(), 4500)).To(HaveEach(pod.Name))
		Expect(st.exchange()).To(Succeed())
		Eventually(f.metric(ctx, "dropped_log_lines_total")).ShouldNot(BeZero())

		resume()
		Eventually(logLines).WithArguments(f.proxy, "No endpoint of a Service answers").Should(ConsistOf(ContainSubstring(broken.Name)))
	})
})

// silentEndpoints returns addresses that the local node routes to a host that drops their packets.
func (f *fixture) silentEndpoints(ctx context.Context, count int) endpoint {
	GinkgoHelper()
	sink := f.addNeighbour(ctx)
	Expect(sink.SetSysctl("net.ipv4.ip_forward", "0")).To(Succeed())
	must(sink.Run(ctx, "ip", "route", "add", "blackhole", unusedRange.String()))
	f.run(ctx, "ip", "route", "add", unusedRange.String(), "via", sink.IPv4().String())
	return endpoint{ips: unusedAddresses(count)}
}

// unusedRange is no host's. A spec must give its node a route for it.
var unusedRange = netip.MustParsePrefix("198.18.0.0/16")

func unusedAddresses(count int) (addrs []netip.Addr) {
	for addr := unusedRange.Addr().Next(); len(addrs) < count; addr = addr.Next() {
		addrs = append(addrs, addr)
	}
	return addrs
}

var _ = describeModes("isolation", nativeModes, func(mode string) {
	It("cuts a loop from a published port through a NodePort, and reports it", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		// Each Service's one endpoint is this node.
		toNodeAt := func(port int32, edits ...func(*v1.Service)) *service {
			s := f.addService(ctx, append(edits, func(s *v1.Service) { s.Spec.Ports[0].TargetPort = intstr.FromInt32(port) }, alsoOver(v1.ProtocolUDP))...)
			s.setEndpoints(ctx, endpoint{ips: f.local.IPs})
			return s
		}
		published := toNodeAt(toNodeAt(publishPort).nodePort(), publishClusterIP)
		f.addonBesideStock(ctx)
		f.awaitMarker(ctx, f.atNodeIPs)
		addon := f.addonStart(ctx, addonUDP, publishFlag(f.local.IPv4(), published.Name), publishFlag("["+f.local.IPv6().String()+"]", published.Name))

		for _, ip := range f.local.IPs {
			addr := netip.AddrPortFrom(ip, publishPort)
			Expect(f.failing(ctx, "tcp", addr)()).To(beReset())
			must(f.dial(ctx, "udp", addr).Write([]byte("?")))
		}
		Eventually(logLines).WithArguments(addon.Process, "Cut a loop").Should(And(HaveLen(4), HaveEach(ContainSubstring(published.Name))))
		Expect(f.metric(ctx, "connections_total")()).To(BeEquivalentTo(4 * 4))
	})
}, own)

var _ = describeModes("isolation", []string{iptables}, func(mode string) {
	It("resets none of 16 busy clients when kube-proxy gets SIGTERM", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addPod(ctx, f.remote)
		go answerAfter(pod.listen(), 200*time.Millisecond)
		s := f.addServiceFor(ctx, pod)
		f.startProxy(ctx)
		f.settle(ctx)

		var clients errgroup.Group
		var answered atomic.Int64
		for range 16 {
			// Each starts at another moment, so that some are always half way.
			time.Sleep(12 * time.Millisecond)
			clients.Go(func() error {
				for {
					if _, err := ask(ctx, f.local.Host, "tcp", s.addr()); errors.Is(err, syscall.ECONNREFUSED) {
						return nil
					} else if err != nil {
						return err
					}
					answered.Add(1)
				}
			})
		}
		Eventually(answered.Load).Should(BeNumerically(">", 16))
		Expect(f.proxy.Signal(syscall.SIGTERM)).To(Succeed())
		Expect(clients.Wait()).To(Succeed())
		Expect(exitStatus(ctx, f.proxy)).To(BeZero())
	})
}, own)

func answerAfter(listener net.Listener, delay time.Duration) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		time.AfterFunc(delay, func() {
			_, _ = io.WriteString(conn, "done\n")
			_ = conn.Close()
		})
	}
}

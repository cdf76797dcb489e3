//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"time"

	"github.com/cilium/ebpf"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("add-on's kernel redirect", allModes, func(mode string) {
	It("carries TCP at both loopbacks past the relay, and clients see loopback as their peer", func(ctx context.Context) {
		f := newRedirectFixture(ctx, mode)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		f.addonBesideStock(ctx)
		addon := f.start(ctx, addonUDP)
		f.awaitRedirected(ctx, 2)
		for _, client := range []struct {
			domain int
			addr   netip.AddrPort
		}{{unix.AF_INET, s.at(loopback4)}, {unix.AF_INET6, s.at(loopback6)}, {unix.AF_INET6, s.at(loopback4)}} {
			name, peer := f.askWith(client.domain, client.addr, asItIs)
			Expect([]string{name, peer}).To(Equal([]string{pod.Name, client.addr.String()}))
		}
		Expect(f.series(ctx, "connections_total")()).To(BeZero())
		Expect(addon.port(ctx, "TCP", s.addr())()).To(And(inState("serving"), HaveField("Redirected", true)))

		f.expectAnswer(ctx, "udp", pod, s.addrs()...)
		Expect(f.metric(ctx, "connections_total", "protocol=UDP")()).To(BeNumerically(">=", 2))
	})
}, own, needsBPF)

var _ = describeModes("add-on's kernel redirect", []string{nftables}, func(mode string) {
	var (
		f   redirectFixture
		pod *backend
		s   *service
	)
	BeforeEach(func(ctx context.Context) {
		f = newRedirectFixture(ctx, mode)
		pod = f.addBackend(ctx, f.remote)
		s = f.addServiceFor(ctx, pod)
	})

	It("leaves alone a pod's loopback, a port that it does not serve or hold, and a socket that is bound", func(ctx context.Context) {
		taken, unserved := netip.AddrPortFrom(loopback4, uint16(uniqueNodePort())), netip.AddrPortFrom(loopback4, uint16(uniqueNodePort()))
		neighbour := f.addPod(ctx, f.local)
		answerAs(f.local.Host, taken.String(), "holder")
		answerAs(f.local.Host, unserved.String(), "other")
		for _, addr := range s.addrs() {
			answerAs(neighbour.Host, addr.String(), "own")
		}
		f.addServiceFor(ctx, pod, atNodePort(int32(taken.Port())), inStack(cluster.IPv4Only))
		f.addonBesideStock(ctx)
		f.start(ctx)
		f.awaitRedirected(ctx, 2)

		Expect(f.answers(ctx, "tcp", taken, 3)).To(HaveEach("holder"))
		Expect(f.answers(ctx, "tcp", unserved, 3)).To(HaveEach("other"))
		for _, addr := range s.addrs() {
			Expect(ask(ctx, neighbour.Host, "tcp", addr)).To(Equal("own"))
		}
		Expect(f.failing(ctx, "tcp", s.at(netip.MustParseAddr("127.0.0.2")))()).To(beRefused())

		f.askWith(unix.AF_INET, s.at(loopback4), func(fd int) error { return unix.Bind(fd, &unix.SockaddrInet4{Addr: loopback4.As4()}) })
		f.askWith(unix.AF_INET6, s.at(loopback6), func(fd int) error { return unix.Bind(fd, &unix.SockaddrInet6{Addr: loopback6.As16()}) })
		f.askWith(unix.AF_INET, s.at(loopback4), func(fd int) error { return unix.BindToDevice(fd, "lo") })
		Eventually(f.metric(ctx, "connections_total")).Should(BeEquivalentTo(3))
	})

	It("keeps a node-local daemon local, and refuses at once without endpoints", func(ctx context.Context) {
		near := f.addBackend(ctx, f.local)
		daemon, preferring := f.addService(ctx, externalLocal, internalLocal), f.addService(ctx, externalLocal)
		for _, each := range []*service{daemon, preferring} {
			each.setEndpoints(ctx, near.endpoint(), pod.endpoint())
		}
		f.addonBesideStock(ctx)
		addon := f.start(ctx)
		f.awaitRedirected(ctx, 4)
		Expect(addon.tcpPort(ctx, preferring.addr())()).To(relayedBecause("only one of the Service's traffic policies"))
		for _, each := range []*service{daemon, preferring} {
			Expect(f.answers(ctx, "tcp", each.addr(), 16)).To(HaveEach(near.Name))
		}

		// kube-proxy's rules would drop these clients.
		daemon.setEndpoints(ctx, pod.endpoint())
		f.awaitRedirected(ctx, 2)
		Expect(f.failing(ctx, "tcp", daemon.addr())()).To(beRefused())
	})

	It("relays until kube-proxy has its rules and again once they have gone, and no pod sees its probes", func(ctx context.Context) {
		watched := f.addPod(ctx, f.remote)
		accepted := &countingListener{Listener: watched.listen()}
		go greetConnections(accepted, watched.Name+"\n")
		s.setEndpoints(ctx, watched.endpoint())
		addon := f.start(ctx)
		Expect(f.answers(ctx, "tcp", s.addr(), 5)).To(HaveEach(watched.Name))
		Consistently(f.series(ctx, "redirected_ports"), time.Second).Should(BeZero())

		stock := f.addonBesideStock(ctx)
		f.metricsAddress = addonMetricsAddress
		f.awaitRedirected(ctx, 2)
		Expect(accepted.count.Load()).To(BeEquivalentTo(5))

		stock.Kill()
		f.run(ctx, "nft", "flush", "ruleset")
		f.awaitRedirected(ctx, 0)
		Expect(f.answers(ctx, "tcp", s.addr(), 5)).To(HaveEach(watched.Name))
		Expect(addon.status(ctx).Exit).To(BeZero())
	})

	It("serves beside reject rules through rollouts, and is reported only for what those still reject", func(ctx context.Context) {
		s.update(ctx, alsoOver(v1.ProtocolUDP))
		s.setEndpoints(ctx, pod.endpoint())
		late := f.addServiceFor(ctx, pod, inStack(cluster.IPv4Only))
		f.run(ctx, "nft", "add table ip late; add chain ip late out { type filter hook output priority raw; }; add rule ip late out ip daddr "+late.Spec.ClusterIP+" drop")
		f.besideRejectRules(ctx)
		addon := f.start(ctx, addonUDP, noDrain)
		f.awaitRedirected(ctx, 2)
		finishStreams := f.addonLoad(ctx, s.addr(), 2)
		finish := repeat(ctx, 5*time.Millisecond, func() error { _, err := ask(ctx, f.local.Host, "tcp", s.addr()); return err })
		for range 2 {
			next := f.start(ctx, addonUDP, noDrain)
			Expect(next.tcpPort(ctx, s.addr())()).To(And(inState("bind_failed"), HaveField("Redirected", false)))
			_, peer := f.askWith(unix.AF_INET, s.addr(), asItIs)
			Expect(peer).To(Equal(s.addr().String()))
			addon = addon.handOverTo(ctx, next)
		}
		Expect(finish()).To(Succeed())
		Expect(finishStreams()).To(Succeed())
		Eventually(addon.port(ctx, "UDP", s.addr())).WithPolling(time.Second).Should(inState("intercepted"))
		Expect(addon.port(ctx, "TCP", s.addr())()).To(inState("serving"))

		By("saying why a port is not redirected, and when that has ended its fault")
		Eventually(addon.port(ctx, "TCP", late.addr())).Should(And(inState("intercepted"), HaveField("Cause", ContainSubstring("does not answer"))))
		f.run(ctx, "nft", "delete table ip late")
		Eventually(logLines).WithArguments(addon.Process, "arrive again").Should(ConsistOf(ContainSubstring(late.Name)))
	})

	It("finds cgroup v2 where a node that also has v1 mounts it", func(ctx context.Context) {
		f.addonBesideStock(ctx)
		hybrid := addonPublicDir()
		Expect(os.Symlink(f.cgroup, filepath.Join(hybrid, "unified"))).To(Succeed())
		redirectFixture{f.fixture, hybrid}.start(ctx)
		f.awaitRedirected(ctx, 2)
	})

	for name, signal := range map[string]syscall.Signal{"kill -9": syscall.SIGKILL, "SIGTERM": syscall.SIGTERM} {
		It("leaves its streams running after "+name+", and no program or map behind", func(ctx context.Context) {
			f.addonBesideStock(ctx)
			addon := f.start(ctx, noDrain)
			f.awaitRedirected(ctx, 2)
			finishStreams, left := f.addonLoad(ctx, s.addr(), 2), bpfObjectsOf(addon.Process)
			Expect(left()).To(Equal(7))
			Expect(addon.Signal(signal)).To(Succeed())
			Eventually(left).Should(BeZero())
			f.expectRefused(ctx, "tcp", s.addrs()...)
			Expect(finishStreams()).To(Succeed())
		})
	}

	It("says why, and relays, without the capabilities or without cgroup v2", func(ctx context.Context) {
		f.addonBesideStock(ctx)
		for cause, cgroup := range map[string]string{"CAP_BPF": f.cgroup, "not a cgroup v2 mount": addonPublicDir(), "no such file": "/no/such"} {
			addon := f.addonStart(ctx, "--kernel-redirect", "--cgroup-root="+cgroup)
			f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
			Expect(logLines(addon.Process, "will relay instead")).To(ConsistOf(ContainSubstring(cause)))
			Expect(addon.status(ctx).Redirect.Cause).To(ContainSubstring(cause))
			Expect(f.series(ctx, "redirected_ports")()).To(BeZero())
			addon.Kill()
		}
	})
}, own, needsBPF)

// bpfObjectsOf returns a function that counts how many of a process's programs and maps the kernel still has.
func bpfObjectsOf(process *cluster.Process) (count func() int) {
	GinkgoHelper()
	ids := map[[2]string]bool{}
	for _, file := range must(filepath.Glob(fmt.Sprintf("/proc/%d/fdinfo/*", process.PID()))) {
		// It may have been closed since.
		info, _ := os.ReadFile(file)
		if match := regexp.MustCompile(`(prog|map)_id:\s+(\d+)`).FindSubmatch(info); match != nil {
			ids[[2]string{string(match[1]), string(match[2])}] = true
		}
	}
	return func() (left int) {
		for object := range ids {
			id := uint32(must(strconv.Atoi(object[1])))
			if next, _ := ebpf.MapGetNextID(ebpf.MapID(id - 1)); object[0] == "map" && uint32(next) == id {
				left++
			} else if next, _ := ebpf.ProgramGetNextID(ebpf.ProgramID(id - 1)); object[0] == "prog" && uint32(next) == id {
				left++
			}
		}
		return left
	}
}

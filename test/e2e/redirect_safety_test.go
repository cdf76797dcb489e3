//go:build linux

package e2e

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("add-on's kernel redirect, where it could fail clients,", []string{nftables}, func(mode string) {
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

	It("relays, and says why, if an earlier hook is what translates cluster IPs", func(ctx context.Context) {
		clusterIP := netip.AddrPortFrom(netip.MustParseAddr(s.Spec.ClusterIP), 80)
		f.attachTranslator(clusterIP, pod)
		Expect(ask(ctx, f.local.Host, "tcp", clusterIP)).To(Equal(pod.Name))

		addon := f.start(ctx)
		Eventually(addon.tcpPort(ctx, s.addr())).Should(relayedBecause("another program's connect hook"))
		Expect(f.answers(ctx, "tcp", s.addr(), 10)).To(HaveEach(pod.Name))
		table, exit := addon.runStatus(ctx)
		Expect(table).To(ContainSubstring("another program's connect hook"))
		Expect(exit).To(BeZero())
		Expect(logLines(addon.Process, "another program's connect hook")).To(HaveLen(1))
		Expect(addon.tcpPort(ctx, s.at(loopback6))()).NotTo(relayedBecause("another program"), "nothing translates that family's")
	})

	It("reports a cgroup that holds the add-on, but not the node's other processes", func(ctx context.Context) {
		f.besideRejectRules(ctx)
		inner, leave, err := cluster.EnterChildCgroup()
		Expect(err).NotTo(HaveOccurred())
		DeferCleanup(leave)
		addon := redirectFixture{f.fixture, inner}.start(ctx)
		Expect(os.WriteFile(filepath.Join(f.cgroup, "cgroup.procs"), []byte("0"), 0)).To(Succeed())
		f.awaitRedirected(ctx, 2)
		Expect(f.failing(ctx, "tcp", s.addr())()).To(beRefused())

		const cause = "is outside --cgroup-root"
		Eventually(addon.redirectStatus).WithArguments(ctx).Should(HaveField("Redirect.Gap", ContainSubstring(":10256 "+cause)))
		Eventually(addon.port(ctx, "TCP", s.addr())).WithTimeout(2 * *patience).WithPolling(time.Second).Should(
			And(inState("intercepted"), HaveField("Cause", ContainSubstring(cause))))
		Expect(addon.status(ctx).Exit).To(Equal(1))
		Expect(logLines(addon.Process, "misses some of the node's processes")).To(ConsistOf(ContainSubstring(cause)))
	})

	It("redirects nothing if its own checks do not pass through the hook", func(ctx context.Context) {
		f.addonBesideStock(ctx)
		empty := filepath.Join(f.cgroup, "empty")
		Expect(os.Mkdir(empty, 0o755)).To(Succeed())
		DeferCleanup(os.Remove, empty)
		addon := redirectFixture{f.fixture, empty}.start(ctx)
		Eventually(addon.tcpPort(ctx, s.addr())).Should(relayedBecause("the hook does not run for the add-on's own checks"))
	})

	It("reports pods that have died while no client was relayed, and redirects again once they are back", func(ctx context.Context) {
		mortal := f.addPod(ctx, f.remote)
		listener := mortal.listen()
		s.setEndpoints(ctx, mortal.endpoint())
		f.addonBesideStock(ctx)
		addon := f.start(ctx)
		f.awaitRedirected(ctx, 2)
		Expect(listener.Close()).To(Succeed())
		Eventually(addon.tcpPort(ctx, s.addr())).WithPolling(time.Second / 2).Should(And(inState("endpoints_failing"), HaveField("Redirected", false)))
		mortal.listen()
		Eventually(addon.tcpPort(ctx, s.addr())).Should(And(inState("serving"), HaveField("Redirected", true)))
	})

	Context("with clients that close first, and so leave their source ports in TIME_WAIT", func() {
		const portRange = 2000
		BeforeEach(func() {
			Expect(f.local.SetSysctl("net.ipv4.ip_local_port_range", fmt.Sprint(40000, 40000+portRange-1))).To(Succeed())
		})
		// Loopback's own ports are free again after a second.
		askInTurn := func(ctx context.Context, times int) {
			GinkgoHelper()
			for i := range times {
				for _, addr := range s.addrs() {
					Expect(ask(ctx, f.local.Host, "tcp", addr)).To(Equal(pod.Name), "after %d clients", i)
				}
				time.Sleep(time.Millisecond)
			}
		}

		It("leaves those to the relay for which the ports would not last", func(ctx context.Context) {
			f.addonBesideStock(ctx)
			f.start(ctx)
			f.awaitRedirected(ctx, 2)
			askInTurn(ctx, portRange/50)
			Expect(f.series(ctx, "connections_total")()).To(BeZero())
			askInTurn(ctx, portRange*5/4)
		})

		It("leaves none to a relay that cannot be reached", func(ctx context.Context) {
			f.besideRejectRules(ctx)
			f.start(ctx)
			f.awaitRedirected(ctx, 2)
			askInTurn(ctx, portRange/2)
		})
	})

	It("checks a new port while connections to elsewhere hold every source port", func(ctx context.Context) {
		const portRange = 50
		f.addonBesideStock(ctx)
		f.start(ctx)
		f.awaitRedirected(ctx, 2)
		elsewhere := closeLater(must(f.local.Listen("tcp", "127.0.0.1:0")))
		Expect(f.local.SetSysctl("net.ipv4.ip_local_port_range", fmt.Sprint(20000, 20000+portRange-1))).To(Succeed())
		for range portRange {
			Eventually(func() error {
				conn, err := f.local.Dial(ctx, "tcp", elsewhere.Addr().String())
				if err == nil {
					closeLater(conn)
				}
				return err
			}).Should(Succeed())
		}
		f.addServiceFor(ctx, pod)
		f.awaitRedirected(ctx, 4)
	})

	It("names another program's exclusive hook as the cause", func(ctx context.Context) {
		cgroup, other := f.openCgroup(), translatingHook(netip.MustParseAddrPort("192.0.2.1:1"), netip.MustParseAddrPort("192.0.2.1:1"))
		Expect(link.RawAttachProgram(link.RawAttachProgramOptions{Target: cgroup, Program: other, Attach: ebpf.AttachCGroupInet4Connect})).To(Succeed())
		DeferCleanup(link.RawDetachProgram, link.RawDetachProgramOptions{Target: cgroup, Program: other, Attach: ebpf.AttachCGroupInet4Connect})
		addon := f.start(ctx)
		Expect(addon.redirectStatus(ctx).Redirect.Cause).To(HavePrefix("another program has attached a hook of the same kind exclusively"))
		f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
	})

	DescribeTable("names what denies it BPF", func(ctx context.Context, errno unix.Errno, lastCommand uint32, cause string) {
		addon := f.newPod(ctx)
		denyingBPF(errno, lastCommand, func() { addon.start() })
		addon.awaitReady(ctx)
		Expect(addon.redirectStatus(ctx).Redirect.Cause).To(HavePrefix(cause))
		f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
	},
		Entry("for a seccomp profile that says EPERM", unix.EPERM, ^uint32(0), "the pod's seccomp profile"),
		Entry("for one that says ENOSYS", unix.ENOSYS, ^uint32(0), "the pod's seccomp profile"),
		// SELinux answers so, and lets other commands pass. No test host has a policy.
		Entry("for a denial of maps and programs alone", unix.EACCES, uint32(unix.BPF_PROG_LOAD), "SELinux"),
	)
}, own, needsBPF)

var _ = describeModes("add-on's kernel redirect", []string{iptables}, func(mode string) {
	It("makes no client hang that has the source port of a check that came before the rules", func(ctx context.Context) {
		f := newRedirectFixture(ctx, mode)
		pod := f.addBackend(ctx, f.remote)
		stock := f.addonBesideStock(ctx)
		f.start(ctx)
		Expect(stock.Suspend()).To(Succeed())
		sources := map[*service]int{}
		for range 10 {
			s := f.addService(ctx, inStack(cluster.IPv4Only))
			s.writeSlice(ctx, "main", pod.endpoint())
			sources[s] = 0
		}
		for s := range sources {
			untranslated := regexp.MustCompile(`dst=` + regexp.QuoteMeta(s.Spec.ClusterIP) + ` sport=(\d+) dport=80 \[UNREPLIED\]`)
			var match []string
			Eventually(func() []string {
				match = untranslated.FindStringSubmatch(f.run(ctx, "conntrack", "-L"))
				return match
			}).ShouldNot(BeEmpty())
			sources[s] = must(strconv.Atoi(match[1]))
		}

		Expect(stock.Signal(syscall.SIGCONT)).To(Succeed())
		f.awaitRedirected(ctx, len(sources))
		for s, port := range sources {
			name, _ := f.askWith(unix.AF_INET, s.addr(), func(fd int) error { return unix.Bind(fd, &unix.SockaddrInet4{Port: port}) })
			Expect(name).To(Equal(pod.Name))
		}
		Expect(f.series(ctx, "connections_total")()).To(BeZero())
	})
}, own, needsBPF)

var _ = describeModes("add-on's self-check", []string{nftables}, func(mode string) {
	It("names another program's connect hook that takes loopback's clients", func(ctx context.Context) {
		f := newRedirectFixture(ctx, mode)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.attachTranslator(s.addr(), pod)
		addon := f.addonStart(ctx)
		Eventually(addon.port(ctx, "TCP", s.addr()), selfCheckBound, time.Second).Should(
			And(inState("intercepted"), HaveField("Cause", And(ContainSubstring("connect hook"), Not(ContainSubstring("firewall"))))))
	})
}, own, needsBPF)

// attachTranslator has a hook send the clients of an address to a pod.
func (f redirectFixture) attachTranslator(from netip.AddrPort, pod *backend) {
	GinkgoHelper()
	translator := translatingHook(from, netip.AddrPortFrom(pod.IPv4(), backendPort))
	closeLater(must(link.AttachRawLink(link.RawLinkOptions{Target: f.openCgroup(), Program: translator, Attach: ebpf.AttachCGroupInet4Connect})))
}

func (f redirectFixture) openCgroup() int {
	GinkgoHelper()
	return int(closeLater(must(os.Open(f.cgroup))).Fd())
}

// translatingHook is a connect4 program that stands for Cilium's or Calico's, with one Service.
func translatingHook(from, to netip.AddrPort) *ebpf.Program {
	GinkgoHelper()
	const userIP4, userPort = 4, 24
	ip := func(addr netip.AddrPort) int32 { return int32(binary.NativeEndian.Uint32(addr.Addr().AsSlice())) }
	port := func(addr netip.AddrPort) int32 {
		return int32(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, addr.Port())))
	}
	return closeLater(must(ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.CGroupSockAddr, AttachType: ebpf.AttachCGroupInet4Connect,
		Instructions: asm.Instructions{
			asm.LoadMem(asm.R0, asm.R1, userIP4, asm.Word),
			asm.JNE.Imm32(asm.R0, ip(from), "allow"),
			asm.LoadMem(asm.R0, asm.R1, userPort, asm.Word),
			asm.JNE.Imm32(asm.R0, port(from), "allow"),
			asm.Mov.Imm32(asm.R0, ip(to)),
			asm.StoreMem(asm.R1, userIP4, asm.R0, asm.Word),
			asm.Mov.Imm32(asm.R0, port(to)),
			asm.StoreMem(asm.R1, userPort, asm.R0, asm.Word),
			asm.Mov.Imm(asm.R0, 1).WithSymbol("allow"),
			asm.Return(),
		},
	})))
}

// denyingBPF calls start on a thread whose children get an error from each command of bpf up to the last.
func denyingBPF(errno unix.Errno, lastCommand uint32, start func()) {
	GinkgoHelper()
	// These are offsets in struct seccomp_data, on a little-endian machine.
	const number, firstArgument = 0, 16
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: number},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_BPF, Jf: 3},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: firstArgument},
		{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: lastCommand, Jt: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	started := make(chan struct{})
	go func() {
		defer close(started)
		defer GinkgoRecover()
		// The thread ends with this goroutine, and its filter with it.
		runtime.LockOSThread()
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		_, _, failure := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program)))
		Expect(failure).To(BeZero())
		start()
	}()
	<-started
}

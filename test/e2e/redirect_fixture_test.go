//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"

	"github.com/onsi/gomega/types"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// needsBPF marks the specs that hack/lib-e2e.sh leaves to the guest where the machine cannot run them.
var needsBPF = Label("BPF")

// redirectFixture has the suite in a cgroup of its own, which is all that the hook is attached to.
type redirectFixture struct {
	*fixture
	cgroup string
}

func newRedirectFixture(ctx context.Context, mode string) redirectFixture {
	GinkgoHelper()
	cgroup, leave, err := cluster.EnterChildCgroup()
	if err != nil {
		skipLoudly(fmt.Sprintf("%v; MODE=ipvs runs this in the guest", err))
	}
	DeferCleanup(leave)
	return redirectFixture{newFixture(ctx, mode, cluster.DualStack), cgroup}
}

func (f redirectFixture) start(ctx context.Context, more ...string) *addonPod {
	GinkgoHelper()
	return f.newPod(ctx, more...).start().awaitReady(ctx)
}

func (f redirectFixture) newPod(ctx context.Context, more ...string) *addonPod {
	GinkgoHelper()
	addon := f.addonNew(ctx, append(more, "--kernel-redirect", "--cgroup-root="+f.cgroup)...)
	addon.command.Capabilities = cluster.BPFCapabilities
	return addon
}

func needRelease() (program string) {
	GinkgoHelper()
	if _, err := exec.LookPath(addonReleased); err != nil {
		skipLoudly(addonReleased + " is missing; run the suite through make, in a full clone")
	}
	return addonReleased
}

func (f redirectFixture) awaitRedirected(ctx context.Context, ports int) {
	GinkgoHelper()
	Eventually(f.series(ctx, "redirected_ports")).Should(BeEquivalentTo(ports))
}

// askWith asks from a socket of one family that prepare has set up. It also returns the peer that the client sees.
func (f redirectFixture) askWith(domain int, addr netip.AddrPort, prepare func(fd int) error) (name, peer string) {
	GinkgoHelper()
	var fd int
	Expect(f.local.Do(func() (err error) {
		fd, err = unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		return err
	})).To(Succeed())
	file := closeLater(os.NewFile(uintptr(fd), "client"))
	to := unix.Sockaddr(&unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())})
	if domain == unix.AF_INET {
		to = &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	Expect(prepare(fd)).To(Succeed())
	// This bounds connect too.
	timeout := unix.NsecToTimeval(patience.Nanoseconds())
	Expect(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout)).To(Succeed())
	err := unix.Connect(fd, to)
	for errors.Is(err, unix.EINTR) {
		err = unix.Connect(fd, to)
	}
	Expect(err).To(Succeed())
	conn := closeLater(must(net.FileConn(file)))
	return must(askOver(conn)), conn.RemoteAddr().String()
}

func asItIs(int) error { return nil }

func (f redirectFixture) besideRejectRules(ctx context.Context) *cluster.Process {
	GinkgoHelper()
	return f.startKubeProxy(ctx, f.stock("--feature-gates="+alphaGate+"=true", "--iptables-min-sync-period=0"))
}

// series is metric for a value that may be 0. It fails if there is no such series.
func (f redirectFixture) series(ctx context.Context, name string) func() (float64, error) {
	return func() (float64, error) {
		metrics, err := f.local.Metrics(ctx, addonMetricsAddress)
		if err == nil && len(metrics[metricPrefix+name]) == 0 {
			err = fmt.Errorf("there is no series %s", name)
		}
		return metrics.Sum(metricPrefix + name), err
	}
}

// redirectStatus spells out the redirect's part of the status.
type redirectStatus struct {
	Redirect struct {
		Attached   bool
		Cause, Gap string
	}
	Ports []redirectPort
}

type redirectPort struct {
	Address                                 netip.AddrPort
	Protocol, Service, State, NotRedirected string
	Redirected                              bool
}

func (p *addonPod) redirectStatus(ctx context.Context) (status redirectStatus) {
	GinkgoHelper()
	text, _ := p.runStatus(ctx, "-o", "json")
	Expect(json.Unmarshal([]byte(text), &status)).To(Succeed())
	return status
}

// tcpPort returns a function, for Eventually, that gives one entry of the status, and fails if there is none.
func (p *addonPod) tcpPort(ctx context.Context, addr netip.AddrPort) func() (redirectPort, error) {
	return func() (redirectPort, error) {
		for _, port := range p.redirectStatus(ctx).Ports {
			if port.Address == addr && port.Protocol == "TCP" {
				return port, nil
			}
		}
		return redirectPort{}, fmt.Errorf("the status has no port %s", addr)
	}
}

func relayedBecause(cause string) types.GomegaMatcher {
	return And(inState("serving"), HaveField("Redirected", false), HaveField("NotRedirected", ContainSubstring(cause)))
}

// addSilentPod adds one that drops every SYN.
func (f redirectFixture) addSilentPod(ctx context.Context) *backend {
	GinkgoHelper()
	pod := f.addPod(ctx, f.remote)
	must(pod.Run(ctx, "nft", "add table inet deaf; add chain inet deaf in { type filter hook input priority 0; }; add rule inet deaf in meta l4proto tcp drop"))
	return pod
}

//go:build linux

package e2e

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("another user's program at a NodePort", []string{iptables}, func(mode string) {
	It("gets no client, whether kube-proxy is down or up", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addBackend(ctx, f.remote)
		below, s, between := uniqueNodePort(), f.addServiceFor(ctx, pod), uniqueNodePort()
		f.addServiceFor(ctx, pod)
		f.startProxy(ctx)
		f.expectAnswer(ctx, "tcp", pod, f.comparableAddrs(s)...)
		f.proxy.Kill()

		addrs := append(f.comparableAddrs(s), s.at(netip.MustParseAddr("127.0.1.1")))
		var squatters []*countingListener
		for _, addr := range addrs {
			squatter := &countingListener{Listener: f.listenAsAnotherUser(addr)}
			go greetConnections(squatter, "another program\n")
			squatters = append(squatters, squatter)
		}
		expectNoClient := func() {
			GinkgoHelper()
			for i, addr := range addrs {
				brief, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
				answer, _ := ask(brief, f.local.Host, "tcp", addr)
				cancel()
				Expect(answer).To(BeElementOf("", pod.Name), "at %s", addr)
				Expect(squatters[i].count.Load()).To(BeZero(), "at %s", addr)
			}
		}
		expectNoClient()
		f.startProxy(ctx)
		expectNoClient()

		By("leaving other ports alone")
		for _, number := range []int32{below, between} {
			addr := netip.AddrPortFrom(loopback4, uint16(number))
			go greetConnections(f.listenAsAnotherUser(addr), "another program\n")
			Expect(ask(ctx, f.local.Host, "tcp", addr)).To(Equal("another program"))
		}

		for _, squatter := range squatters {
			Expect(squatter.Close()).To(Succeed())
		}
		f.expectAnswer(ctx, "tcp", pod, f.comparableAddrs(s)...)

		By("giving the port up with its Service")
		s.delete(ctx)
		f.expectReleased(ctx, s.addr())
		go greetConnections(f.listenAsAnotherUser(s.addr()), "another program\n")
		Eventually(f.retrying(ctx, "tcp", s.addr())).Should(Equal("another program"))
	})
})

var _ = describeModes("another user's program at a NodePort", []string{iptables}, func(mode string) {
	// TCP would connect it to a client that still waits for an answer to its own SYN.
	It("cannot send a SYN from it on loopback", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.startProxy(ctx)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Eventually(f.local.Rules).WithContext(ctx).Should(MatchRegexp(`--sport %d\b.*DROP`, s.nodePort()))
		f.proxy.Kill()

		peer := closeLater(must(f.local.Listen("tcp", "127.0.0.1:0")))
		connectFrom := func(port int32, timeout time.Duration) error {
			dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 1, 1), Port: int(port)}, Timeout: timeout}
			return f.local.Do(func() error {
				conn, err := dialer.DialContext(ctx, "tcp", peer.Addr().String())
				if err != nil {
					return err
				}
				return conn.Close()
			})
		}
		Expect(connectFrom(uniqueNodePort(), *patience)).To(Succeed())
		Expect(connectFrom(s.nodePort(), time.Second)).To(MatchError(os.IsTimeout, "a timeout"))
	})
}, own)

// listenAsAnotherUser listens on the local node, until after the spec.
func (f *fixture) listenAsAnotherUser(addr netip.AddrPort) (listener net.Listener) {
	GinkgoHelper()
	const nobody = 65534
	Expect(f.local.Do(func() (err error) {
		// A socket belongs to the user that its thread has for files.
		previous, setErr := unix.SetfsuidRetUid(nobody)
		listener, err = net.Listen("tcp", addr.String())
		return errors.Join(setErr, err, unix.Setfsuid(previous))
	})).To(Succeed())
	return closeLater(listener)
}

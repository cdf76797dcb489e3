//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sync/errgroup"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

var _ = describePrograms("a crowd of clients", func(f *fixture, start program) {
	It("costs little, and holds up no other Service and no sync, where 1,000 endpoints have no route", func(ctx context.Context) {
		const endpoints, clients = 1000, 300
		pod, dead := f.addBackend(ctx, f.remote), f.addService(ctx)
		healthy, doomed := f.addServiceFor(ctx, pod), f.addServiceFor(ctx, pod)
		f.run(ctx, "ip", "route", "add", "unreachable", unusedRange.String())
		dead.setEndpoints(ctx, endpoint{ips: unusedAddresses(endpoints)})
		start(ctx, f, 0)
		f.expectAnswer(ctx, "tcp", pod, healthy.addr(), doomed.addr())
		Eventually(f.failing(ctx, "tcp", dead.addr())).Should(beRefused())
		learnt := must(f.metric(ctx, "dial_failures_total")())

		var crowd errgroup.Group
		crowd.Go(func() error {
			for range clients {
				crowd.Go(func() error {
					if err := f.failing(ctx, "tcp", dead.addr())(); !errors.Is(err, syscall.ECONNREFUSED) {
						return fmt.Errorf("a client of the dead Service got %v", err)
					}
					return nil
				})
				time.Sleep(10 * time.Millisecond)
			}
			return nil
		})
		Expect(f.answers(ctx, "tcp", healthy.addr(), 100)).To(HaveEach(pod.Name))
		doomed.delete(ctx)
		Eventually(f.failing(ctx, "tcp", doomed.addr())).Should(beRefused())
		Expect(crowd.Wait()).To(Succeed())
		Expect(f.metric(ctx, "dial_failures_total")()).To(Equal(learnt))
	})

	It("waits in the accept queue while three pods miss their first SYNs, 8,000 at once", func(ctx context.Context) {
		const clients, maxFiles = 8000, 20000
		var limit syscall.Rlimit
		Expect(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit)).To(Succeed())
		if limit.Cur < maxFiles {
			skipLoudly(fmt.Sprint("this takes a limit on open files (ulimit -n) of ", maxFiles))
		}
		s := f.addService(ctx)
		var pods []endpoint
		var listeners []*net.TCPListener
		for range 3 {
			pod := f.addPod(ctx, f.remote)
			listener := pod.listen()
			go greetAndHold(listener)
			pods, listeners = append(pods, pod.endpoint()), append(listeners, listener)
		}
		s.setEndpoints(ctx, pods...)
		start(ctx, f, maxFiles)
		f.settle(ctx)

		var unmutes []func()
		for _, listener := range listeners {
			unmutes = append(unmutes, mute(listener))
		}
		missed := time.After(700 * time.Millisecond)
		var greeted errgroup.Group
		for _, client := range f.connectAtOnce(s.addr(), clients) {
			greeted.Go(func() error {
				deadlineErr := client.SetDeadline(time.Now().Add(2 * *patience))
				// If the accept queue overflows, only a client that sends is sure to be heard.
				_, writeErr := client.WriteString("?")
				_, readErr := client.Read(make([]byte, 1))
				return errors.Join(deadlineErr, writeErr, readErr)
			})
		}
		<-missed
		for _, unmute := range unmutes {
			unmute()
		}
		Expect(greeted.Wait()).To(Succeed())
		Expect(f.metric(ctx, "connections_total", "result=over_limit")()).To(BeZero())
	})
})

// connectAtOnce returns sockets whose connects have begun, and closes them after the spec.
func (f *fixture) connectAtOnce(addr netip.AddrPort, count int) (clients []*os.File) {
	GinkgoHelper()
	DeferCleanup(func() {
		for _, client := range clients {
			_ = client.Close()
		}
	})
	Expect(f.local.Do(func() error {
		for range count {
			fd, err := syscall.Socket(sockaddr.Domain(addr), syscall.SOCK_STREAM|syscall.SOCK_NONBLOCK|syscall.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			err = syscall.Connect(fd, sockaddr.From(addr))
			clients = append(clients, os.NewFile(uintptr(fd), "client"))
			if !errors.Is(err, syscall.EINPROGRESS) {
				return fmt.Errorf("starting to connect: %v", err)
			}
		}
		return nil
	})).To(Succeed())
	return clients
}

// greetAndHold sends each client a byte, and keeps its connection until the listener is closed.
func greetAndHold(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		defer func() { _ = conn.Close() }()
		_, _ = conn.Write([]byte("!"))
	}
}

package localhostproxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func verbose(level int) option {
	return func(s *settings) { s.verbosity = level }
}

func (f *fixture) awaitDraining() {
	f.t.Helper()
	eventually(f.t, "the shutdown has begun", func() bool { return len(f.logged("Waiting for open connections")) > 0 })
}

func TestShutdownServesBothFamiliesUntilOpenConnectionsHaveEnded(t *testing.T) {
	v4, v6 := start(t, verbose(2)), startAnother(t, verbose(2), inFamily(v1.IPv6Protocol))
	addr := v4.set(v4.service(), v4.pod("a"))
	client, server := v6.pair()
	done := v4.background(func() { Shutdown(t.Context(), v4.proxy, nil, v6.proxy) })
	v4.awaitDraining()
	v6.awaitDraining()

	// IPv4 has nothing to wait for, and must serve and sync all the same.
	late := v4.dial(addr)
	_, err := readGreeting(late)
	check(t, err)
	wantEqual(t, "answer of a new Service", "b", v4.who(v4.set(v4.service(), v4.pod("b"))))

	v6.transfer(server, client, randomBytes(1<<20))
	halfClose(t, server, client)
	wantEqual(t, "answer after a half-close", "a", v4.who(addr))
	halfClose(t, client, server)

	// The ports close, and the client that came meanwhile may finish.
	eventuallyEqual(t, "sockets", 0, func() int { return len(boundPorts(t)) })
	v4.wantRefused(addr)
	send(t, late, []byte("echo"))
	wantBytes(t, late, []byte("echo"))
	halfClose(t, late, late)
	nettest.Await(t, "the shutdown", done)
}

func TestShutdownAmidClientsServesOrRefusesEachAndResetsNone(t *testing.T) {
	start(t)
	for range 20 {
		f := startAnother(t, withoutParallelDials)
		p := f.pod("a")
		addr, ends := f.set(f.service(), p), make(chan error)
		for range 16 {
			f.background(func() {
				var err error
				for err == nil {
					_, err = f.ask(addr)
				}
				ends <- err
			})
		}
		eventually(t, "clients are being served", func() bool { return p.clients.Load() > 32 })
		Shutdown(t.Context(), f.proxy)
		for range 16 {
			if err := <-ends; !errors.Is(err, unix.ECONNREFUSED) {
				t.Errorf("a client got %v", err)
			}
		}
	}
}

func TestShutdownResetsWhatOutlastsItsContext(t *testing.T) {
	f := start(t, withUDP, withoutParallelDials, verbose(2))
	client, server := f.pair()
	dialling := f.dial(f.set(f.service(), f.silentPod()))
	service := f.service(overBoth)
	wantEqual(t, "UDP answer", "a", f.whoUDP(f.dialUDP(f.set(service, f.pod("a")))))

	ctx, cancel := context.WithCancel(t.Context())
	done := f.background(func() { Shutdown(ctx, f.proxy) })
	f.awaitDraining()
	wantRelayed(t, client, server)
	cancel()
	nettest.Await(t, "the shutdown", done)
	wantEnd(t, client, unix.ECONNRESET)
	wantEnd(t, server, unix.ECONNRESET)
	wantEnd(t, dialling, unix.ECONNRESET)
	wantMentions(t, f.logged("Resetting")[0], "connections=2",
		fmt.Sprintf("shop/web-%d", client.RemoteAddr().(*net.TCPAddr).Port), fmt.Sprintf("shop/web-%d", dialling.RemoteAddr().(*net.TCPAddr).Port))

	// A proxier may still be syncing, and another caller may shut down too.
	f.set(f.service(), f.pod("b"))
	f.proxy.release()
	nettest.Await(t, "a second shutdown", f.background(func() { Shutdown(t.Context(), f.proxy) }))
	wantEqual(t, "Sockets", nil, f.proxy.Sockets())
	wantEqual(t, "sockets", nil, boundPorts(t))
}

func TestShutdownWaitsForClientsThatAreNotAcceptedYet(t *testing.T) {
	f := start(t, withoutParallelDials, verbose(2))
	addr := f.set(f.service(), f.pod("a"))
	resume := f.pause()
	done := f.background(func() { Shutdown(t.Context(), f.proxy) })
	var clients [60]*net.TCPConn
	for i := range clients {
		clients[i] = f.dial(addr)
	}
	resume()
	f.awaitDraining()
	for _, client := range clients {
		_, err := readGreeting(client)
		check(t, err)
		halfClose(t, client, client)
	}
	nettest.Await(t, "the shutdown", done)
}

func TestReleaseHandsPortsOverAndKeepsConnections(t *testing.T) {
	old, successor := start(t, withUDP), startAnother(t, withUDP)
	service, empty, p, a := old.service(overBoth), old.service(), old.passivePod(), old.pod("a")
	old.put(empty)
	addr := old.set(service, p)
	client, server := old.connect(addr, p)
	successor.put(empty, a)
	successor.set(service, a)
	wantEqual(t, "the successor's Sockets", nil, successor.proxy.Sockets())

	old.proxy.release()
	old.set(old.service(), a)
	wantEqual(t, "Sockets after the release", nil, old.proxy.Sockets())
	successor.wantAnswerWithinASecond(addr)
	eventuallyEqual(t, "the successor's Sockets", 3, func() int { return len(successor.proxy.Sockets()) })
	wantRelayed(t, client, server)

	done := old.background(func() { Shutdown(t.Context(), old.proxy) })
	halfClose(t, server, client)
	halfClose(t, client, server)
	nettest.Await(t, "the shutdown", done)
}

func TestRestartBindsAtOnceOverTimeWait(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family)
		service, p := f.service(), f.passivePod()
		// The connection must come from a listener that has been refusing.
		f.set(service)
		addr := f.set(service, p)
		client, server := f.connect(addr, p)
		check(t, server.Close())
		wantEnd(t, client, io.EOF)
		check(t, client.Close())
		f.wantMetric("active_connections", 0)
		stopNow(f.proxy)
		wantError(t, "a plain bind, which TIME_WAIT must block", tryToTake(tcpAt(addr)), unix.EADDRINUSE)

		next := startAnother(t, family)
		wantEqual(t, "answer", "a", next.who(next.set(service, next.pod("a"))))
	})
}

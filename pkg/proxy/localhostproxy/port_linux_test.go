package localhostproxy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

func TestOnlySelectedLoopbackAddressesAreServed(t *testing.T) {
	assigned, unassigned, nodeIP := netip.MustParseAddr("127.0.1.1"), netip.MustParseAddr("127.9.9.9"), netip.MustParseAddr("192.0.2.7")
	assign(t, assigned)
	assign(t, nodeIP)
	config, err := ConfigFor(klog.Background(), &kubeproxyconfig.KubeProxyConfiguration{NodePortAddresses: []string{"all", "127.9.9.9/32"}}, v1.IPv4Protocol)
	check(t, err)
	f := start(t, func(s *settings) { s.Config = config })
	service := f.service()
	addr := f.set(service, f.pod("a"))

	want := map[Socket]bool{}
	for _, served := range []netip.Addr{addr.Addr(), assigned, unassigned} {
		want[tcpAt(nodePortOn(served, service))] = true
		wantEqual(t, "answer", "a", f.who(nodePortOn(served, service)))
	}
	wantEqual(t, "sockets", want, boundPorts(t))
	f.wantRefused(nodePortOn(nodeIP, service))
}

func TestEachLoopbackServesItsOwnFamily(t *testing.T) {
	v4, v6 := start(t), startAnother(t, inFamily(v1.IPv6Protocol))
	dual, only4, only6 := v4.service(), v4.service(ipv4Only), v4.service(ipv6Only)
	pods := []pod{v4.pod("four"), v6.pod("six")}
	for _, service := range []*v1.Service{dual, only4, only6} {
		v4.set(service, pods...)
		v6.set(service, pods...)
	}
	wantEqual(t, "sockets", map[Socket]bool{
		tcpAt(v4.addr(dual)): true, tcpAt(v4.addr(only4)): true,
		tcpAt(v6.addr(dual)): true, tcpAt(v6.addr(only6)): true,
	}, boundPorts(t))
	wantEqual(t, "IPv4", tally{"four": 2}, v4.survey(v4.addr(dual), 2))
	wantEqual(t, "IPv6", tally{"six": 2}, v6.survey(v6.addr(dual), 2))
}

func TestOnlyNodePortsGetSockets(t *testing.T) {
	f := start(t)
	balanced := f.service(loadBalancer, externalLocal)
	balanced.Spec.HealthCheckNodePort = int32(nextNodePort())
	balanced.Status.LoadBalancer.Ingress = []v1.LoadBalancerIngress{{IP: "192.0.2.1", IPMode: ptr.To(v1.LoadBalancerIPModeVIP)}}
	f.put(balanced, f.pod("a"))
	f.put(f.service(clusterIPOnly), f.pod("b"))
	f.flush()
	wantEqual(t, "sockets before the first sync", nil, boundPorts(t))
	f.sync()
	wantEqual(t, "sockets", map[Socket]bool{tcpAt(f.addr(balanced)): true}, boundPorts(t))
	wantEqual(t, "Sockets", []Socket{tcpAt(f.addr(balanced))}, f.proxy.Sockets())
}

func TestClientThatAsksForMPTCPIsServedOverPlainTCP(t *testing.T) {
	f := start(t)
	f.dialer.SetMultipathTCP(true)
	client, _ := f.pair()
	multipath, err := client.MultipathTCP()
	check(t, err)
	wantEqual(t, "MPTCP", false, multipath)
}

// tryToTake does what another program would to get a port, and undoes it.
func tryToTake(s Socket, options ...int) error {
	fd, err := openSocket(s)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	for _, option := range options {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, option, 1))
	}
	if err = errors.Join(err, syscall.Bind(fd, sockaddr.From(s.Address))); err != nil || s.Protocol == v1.ProtocolUDP {
		return err
	}
	return unix.Listen(fd, 1)
}

func TestNoOtherProgramCanTakeOurPort(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family, withUDP)
		service, a := f.service(overBoth), f.pod("a")
		addr := f.addr(service)
		others := []netip.Addr{addr.Addr(), netip.IPv6Unspecified()}
		if addr.Addr().Is4() {
			others = append(others, netip.IPv4Unspecified())
		}
		wantAttempts := func(when string, want error) {
			t.Helper()
			for _, other := range others {
				for _, s := range []Socket{tcpAt(nodePortOn(other, service)), udpAt(nodePortOn(other, service))} {
					for _, options := range [][]int{nil, {unix.SO_REUSEADDR}, {unix.SO_REUSEPORT}, {unix.SO_REUSEADDR, unix.SO_REUSEPORT}} {
						wantError(t, fmt.Sprintf("%s, taking %s with options %v", when, s, options), tryToTake(s, options...), want)
					}
				}
			}
		}

		wantAttempts("before it is ours", nil)
		for _, when := range []string{"before the first endpoint", "after the last endpoint"} {
			f.set(service)
			wantAttempts(when, unix.EADDRINUSE)
			f.wantRefused(addr)
			f.wantRefusedUDP(f.dialUDP(addr))

			f.set(service, a)
			wantAttempts("with an endpoint", unix.EADDRINUSE)
			wantEqual(t, "TCP answer", "a", f.who(addr))
			wantEqual(t, "UDP answer", "a", f.whoUDP(f.dialUDP(addr)))
		}
		f.delete(service)
		f.sync()
		f.wantMetric("active_connections protocol=TCP", 0)
		wantEqual(t, "sockets", nil, boundPorts(t))
	})
}

func TestClientsOfAFlappingServiceAreServedOrFailFast(t *testing.T) {
	f := start(t)
	service, a := f.service(), f.pod("a")
	addr := f.set(service)
	var served, refused atomic.Int64
	var stop atomic.Bool
	defer stop.Store(true)
	done := f.background(func() {
		for ; !stop.Load(); time.Sleep(5 * time.Millisecond) {
			began := time.Now()
			switch name, err := f.ask(addr); {
			case time.Since(began) >= time.Second:
				t.Errorf("a client waited %v for %q, %v", time.Since(began), name, err)
			case name == "a":
				served.Add(1)
			case errors.Is(err, unix.ECONNREFUSED):
				refused.Add(1)
			case !errors.Is(err, unix.ECONNRESET):
				t.Errorf("a client got %q, %v", name, err)
			}
		}
	})
	awaitOneMore := func(what string, count *atomic.Int64) {
		before := count.Load()
		eventually(t, what, func() bool { return count.Load() > before })
	}
	for range 20 {
		f.set(service, a)
		awaitOneMore("a client is served", &served)
		f.set(service)
		awaitOneMore("a client is refused", &refused)
	}
	stop.Store(true)
	<-done
	eventually(t, "no socket is in CLOSE_WAIT", func() bool {
		return !slices.ContainsFunc(kernelSockets(t), func(s kernelSocket) bool { return s.state == unix.BPF_TCP_CLOSE_WAIT })
	})
	f.wantMetric("active_connections", 0)
}

func TestClientsThatHaveConnectedAreServedWhateverTheNextSyncSays(t *testing.T) {
	for name, change := range map[string]func(*fixture, *v1.Service){
		"no endpoint": func(f *fixture, service *v1.Service) { f.put(service) },
		"no Service":  func(f *fixture, service *v1.Service) { f.delete(service) },
		"another Service": func(f *fixture, service *v1.Service) {
			f.delete(service)
			f.put(newService("heir", f.addr(service).Port()), f.pod("heir"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, withoutParallelDials)
			service := f.service()
			addr := f.set(service, f.pod("a"))
			change(f, service)
			f.flush()
			resume := f.pause()
			// The sync gets in line for the data path ahead of the clients.
			synced := f.background(f.sync)
			var clients []net.Conn
			for range 40 {
				clients = append(clients, f.dial(addr))
			}
			resume()
			<-synced
			for _, c := range clients {
				name, err := readGreeting(c)
				check(t, err)
				wantEqual(t, "answer", "a", name)
			}
		})
	}
}

func TestNodePortMovesToAnotherService(t *testing.T) {
	f := start(t, withUDP)
	first := f.service(overBoth)
	addr := f.set(first, f.pod("first"))
	open, flow := f.dial(addr), f.dialUDP(addr)
	_, err := readGreeting(open)
	check(t, err)
	wantEqual(t, "UDP answer", "first", f.whoUDP(flow))

	// For a moment both claim the port, and the name decides.
	second := newService("z-second", addr.Port(), overBoth)
	for range 8 {
		f.put(f.service(clusterIPOnly))
		f.put(second, f.pod("second"))
		f.set(f.service())
		wantEqual(t, "answer while both claim the port", "first", f.who(addr))
	}

	moved := newService(first.Name, nextNodePort(), overBoth)
	f.set(moved, f.pod("moved"))
	wantEqual(t, "answers", tally{"second": 3}, f.survey(addr, 3))
	wantEqual(t, "UDP answer", "second", f.whoUDP(flow))
	wantEqual(t, "answer at the new port", "moved", f.who(f.addr(moved)))
	wantRelayed(t, open, open)
}

func TestListenerDestroyedFromOutsideComesBack(t *testing.T) {
	f := start(t, func(s *settings) { s.Recorder = nil })
	addr := f.set(f.service(), f.pod("a"))
	for _, s := range kernelSockets(t) {
		if s.Address == addr {
			// This leaves the socket as "ss --kill" does.
			check(t, unix.Shutdown(s.fd, unix.SHUT_RD))
		}
	}
	f.wantAnswerWithinASecond(addr)
	f.wantMetric("listener_creation_failures_total", 1)
}

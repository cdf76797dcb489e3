package localhostproxy

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func withMaxFlows(n int) option {
	return func(s *settings) { s.Options.UDP.MaxFlows = n }
}

// queued returns the datagrams that wait in a socket.
func queued(t *testing.T, c *net.UDPConn) (datagrams []string) {
	nettest.Control(t, c, func(fd int) error {
		for buffer := make([]byte, 64); ; {
			n, err := unix.Read(fd, buffer)
			if errors.Is(err, unix.EAGAIN) {
				return nil
			} else if err != nil {
				return err
			}
			datagrams = append(datagrams, string(buffer[:n]))
		}
	})
	return datagrams
}

func TestLateReplyNeverReachesAnotherClient(t *testing.T) {
	const clients, open = 1000, 250
	for _, cause := range []string{"the cap", "a Service without endpoints", "another Service"} {
		t.Run("flows closed by "+cause, func(t *testing.T) {
			sysctl(t, "net.ipv4.ip_local_port_range", "40000 42999")
			f := start(t, withUDP, withMaxFlows(open))
			service, p := f.service(overUDP), f.passivePod()
			addr := f.set(service, p)
			var sockets [clients]*net.UDPConn
			for i := range sockets {
				sockets[i] = f.dialUDP(addr)
			}
			var sources [clients]*net.UDPAddr
			for i, socket := range sockets {
				if i%open == 0 && cause != "the cap" {
					if f.set(service); cause == "another Service" {
						f.delete(service)
						service = newService(fmt.Sprint("heir-", i), addr.Port(), overUDP)
					}
					f.set(service, p)
				}
				sources[i] = f.sourceOf(socket, p)
			}

			for i, source := range sources {
				_, err := p.udp.WriteToUDP([]byte(fmt.Sprint(i)), source)
				check(t, err)
			}
			for i, socket := range sockets {
				if i >= clients-open {
					reply, _ := f.receive(socket)
					wantEqual(t, "the reply to a flow that is open", fmt.Sprint(i), reply)
				}
				wantEqual(t, "replies that are not the client's own", nil, queued(t, socket))
			}
		})
	}
}

func TestEvictedClientReturnsToItsEndpointAndGetsItsLateReply(t *testing.T) {
	f := start(t, withUDP, withMaxFlows(1))
	a, b := f.passivePod(), f.passivePod()
	service := f.service(overUDP)
	client := f.dialUDP(f.set(service, a))
	source := f.sourceOf(client, a)
	f.sourceOf(f.dialUDP(f.addr(service)), a)
	f.wantMetric("evicted_flows_total", 1)

	f.set(service, a, b)
	wantEqual(t, "the source", source, f.sourceOf(client, a))
	_, err := a.udp.WriteToUDP([]byte("late"), source)
	check(t, err)
	wantBytes(t, client, []byte("late"))
}

func TestClientThatGoesBetweenRefusingEndpointsUsesUpNoSources(t *testing.T) {
	f := start(t, withUDP, func(s *settings) { s.Options.UDP.MaxSources = 10 })
	client := f.dialUDP(f.set(f.service(overUDP), f.refusingPod(), f.refusingPod()))
	for lost := range 50 {
		send(t, client, []byte("lost"))
		f.wantMetric("dropped_datagrams_total", lost+1)
	}
	f.wantMetric("dropped_datagrams_total reason=endpoint_failed", 50)
}

func TestFloodOfClientsTakesNeitherAnotherServicesFlowsNorAllSources(t *testing.T) {
	const maxSources, flood = 90, 100
	f := start(t, withUDP, withMaxFlows(10), func(s *settings) { s.Options.UDP.MaxSources = maxSources })
	busy, p, quiet := f.service(overUDP), f.pod("busy"), f.passivePod()
	busyAddr, quietAddr := f.set(busy, p), f.set(f.service(overUDP), quiet)
	waiting := f.dialUDP(quietAddr)
	source := f.sourceOf(waiting, quiet)

	for range flood {
		send(t, f.dialUDP(busyAddr), []byte("flood"))
	}
	f.wantMetric("connections_total", 1+flood)
	turnedAway := f.metric("connections_total result=local_error")
	if turnedAway <= flood-maxSources || turnedAway > flood/4 {
		t.Errorf("%d of %d clients were turned away, with room for %d", turnedAway, flood, maxSources)
	}
	f.wantMetric("dropped_datagrams_total reason=no_flow", turnedAway)
	f.wantLogged(1, "shop/"+busy.Name)

	// The busy port gives way to the quiet one's new client, too.
	f.sourceOf(f.dialUDP(quietAddr), quiet)
	_, err := quiet.udp.WriteToUDP([]byte("late"), source)
	check(t, err)
	wantBytes(t, waiting, []byte("late"))

	f.advance(2 * time.Minute)
	wantEqual(t, "answer once the flows have expired", "busy", f.whoUDP(f.dialUDP(busyAddr)))
}

func TestEndpointWhoseSourcesAreAllKeptLosesOnlyItsOwnNewClients(t *testing.T) {
	f := start(t, withUDP, withMaxFlows(2))
	p := f.passivePod()
	addr, other := f.set(f.service(overUDP), p), f.set(f.service(overUDP), f.pod("other"))
	var clients [6]*net.UDPConn
	for i := range clients {
		clients[i] = f.dialUDP(addr)
	}
	bystander := f.dialUDP(other)
	sysctl(t, "net.ipv4.ip_local_port_range", "29500 29503")
	sources := map[netip.AddrPort]bool{}
	for _, client := range clients[:4] {
		sources[f.sourceOf(client, p).AddrPort()] = true
	}
	wantEqual(t, "sources", 4, len(sources))
	send(t, clients[4], []byte("lost"))
	send(t, clients[5], []byte("lost"))
	f.wantMetric("dropped_datagrams_total reason=no_flow", 2)
	f.wantMetric("dial_failures_total", 0)
	f.wantLogged(1, "late replies")
	wantEqual(t, "answer", "other", f.whoUDP(bystander))
}

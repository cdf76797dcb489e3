package localhostproxy

import (
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func TestBulkStreamsArriveIntact(t *testing.T) {
	data := randomBytes(3 << 20)
	for name, sysctls := range map[string]map[string]string{
		"default buffers": nil,
		// With these a socket takes less than splice has read for it.
		"small send buffers": {"net.ipv4.tcp_wmem": "4096 150000 150000"},
		"tcp_notsent_lowat":  {"net.ipv4.tcp_notsent_lowat": "4096"},
	} {
		t.Run(name, func(t *testing.T) {
			for name, value := range sysctls {
				sysctl(t, name, value)
			}
			f := start(t)
			// The streams share one pipe, and no two carry the same bytes.
			var ends []*net.TCPConn
			for range 2 {
				client, server := f.pair()
				ends = append(ends, client, server)
			}
			for i, end := range ends {
				f.background(func() {
					_, _ = end.Write(data[i:])
					_ = end.CloseWrite()
				})
			}
			for i, end := range ends {
				wantBytes(t, end, data[i^1:])
				wantEnd(t, end, io.EOF)
			}
			f.wantMetric("bytes_total", 4*len(data)-(1+2+3)+2*len("pingpong"))
		})
	}
}

func TestBytesThatDoNotFitSurviveOtherConnectionsTraffic(t *testing.T) {
	f := start(t)
	otherClient, otherServer := f.pair()
	sysctl(t, "net.ipv4.tcp_wmem", "4096 4096 4096")
	f.setClientBuffer(4096)
	client, server := f.pair()
	check(t, server.SetWriteBuffer(128<<10))

	data := randomBytes(48 << 10)
	resume := f.pause()
	send(t, server, data)
	awaitAcknowledged(t, server)
	resume()
	f.transfer(otherServer, otherClient, randomBytes(256<<10))
	wantBytes(t, client, data)
}

func TestStalledReadersHoldLittleAndBlockNobody(t *testing.T) {
	sysctl(t, "net.ipv4.tcp_wmem", "4096 16384 262144")
	sysctl(t, "net.ipv4.tcp_rmem", "4096 131072 262144")
	f := start(t)
	data := randomBytes(4 << 20)
	var clients, servers [20]*net.TCPConn
	for i := range clients {
		clients[i], servers[i] = f.pair()
	}
	nettest.Settle()
	heap, open := liveHeap(), len(descriptors(t))

	var sent [len(servers)]int
	var writers []<-chan struct{}
	for i, server := range servers {
		writers = append(writers, f.background(func() { sent[i], _ = server.Write(data) }))
	}
	f.wantAtLeast("bytes_total direction=to_client", len(clients)*100<<10)
	wantIdle(t)
	if each := (liveHeap() - heap) / len(clients); each > 128<<10 {
		t.Errorf("a stalled connection holds %d bytes of the heap", each)
	}
	wantEqual(t, "descriptors", open, len(descriptors(t)))

	client, server := f.pair()
	f.transfer(server, client, data)
	wantBytes(t, clients[0], data)

	check(t, servers[1].SetWriteDeadline(time.Now()))
	<-writers[1]
	if sent[1] > len(data)/2 {
		t.Errorf("the endpoint got rid of %d bytes for a client that reads none", sent[1])
	}
	// The relay is neither reading from this client nor able to write to it.
	abort(t, clients[1])
	_, err := servers[1].Read(make([]byte, 1))
	if !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("the stalled client's abort reached the endpoint as %v", err)
	}
}

func TestIdleConnectionHasNoTimeout(t *testing.T) {
	f := start(t)
	client, server := f.pair()
	// A round of upkeep has to see it idle before another could end it.
	f.passSeconds(2)
	f.advance(1000 * time.Hour)
	f.passSeconds(2)
	wantRelayed(t, client, server)
}

func TestIdleConnectionHoldsTwoDescriptorsAndNoBuffer(t *testing.T) {
	const connections = 2000
	f := start(t, withoutParallelDials)
	p := f.passivePod()
	addr := f.set(f.service(), p)
	f.awaitProbes()
	data := randomBytes(32 << 10)
	before, heap, goroutines := descriptors(t), liveHeap(), runtime.NumGoroutine()

	for i := range connections {
		client, server := f.connect(addr, p)
		if i%10 == 0 {
			for range 2 {
				send(t, server, data)
				wantBytes(t, client, data)
			}
		}
	}
	f.wantMetric("connections_total result=connected", connections)

	kinds := map[string]int{}
	for fd, file := range descriptors(t) {
		if kind, _, _ := strings.Cut(file, ":"); before[fd] != file {
			kinds[kind]++
		}
	}
	// Two more for each connection are the test's own.
	wantEqual(t, "new descriptors", map[string]int{"socket": 4 * connections}, kinds)
	if each := (liveHeap() - heap) / connections; each > 4<<10 {
		t.Errorf("an idle connection holds %d bytes of the heap, the test's own ends included", each)
	}
	eventuallyEqual(t, "goroutines for each connection", 2, func() int { return (runtime.NumGoroutine() - goroutines) / connections })
}

func TestStreamsOutliveTheirEndpointAndService(t *testing.T) {
	f := start(t)
	service, p := f.service(), f.passivePod()
	addr := f.set(service, p)
	client, server := f.connect(addr, p)
	part := randomBytes(256 << 10)
	f.transfer(server, client, part)

	for _, change := range []func(){
		func() { f.put(service, p.unready()) },
		func() { f.put(service) },
		func() { f.delete(service) },
	} {
		f.set(service, p)
		change()
		f.sync()
		f.wantRefused(addr)
		f.transfer(server, client, part)
	}
	check(t, server.Close())
	wantEnd(t, client, io.EOF)
}

func congestionControl(t *testing.T, fd int) string {
	name, err := unix.GetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION)
	check(t, err)
	return name
}

func nodesCongestionControl(t *testing.T, p pod) (name string) {
	nettest.Control(t, p.tcp, func(fd int) error {
		name = congestionControl(t, fd)
		return nil
	})
	return name
}

func TestOnlyLoopbackSocketsLeaveTheNodesCongestionControl(t *testing.T) {
	f := start(t)
	p := f.passivePod()
	client, server := f.connect(f.set(f.service(), p), p)
	wantEqual(t, "towards a loopback client", "reno", congestionControl(t, otherEnd(t, client)))
	wantEqual(t, "towards the endpoint", nodesCongestionControl(t, p), congestionControl(t, otherEnd(t, server)))
}

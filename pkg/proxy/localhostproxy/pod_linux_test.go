package localhostproxy

import (
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	discovery "k8s.io/api/discovery/v1"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

const (
	// greetingSize is the length to which a pod pads its name.
	greetingSize = 16
	// whoAreYou is the one datagram that a pod answers with its name.
	whoAreYou = "who are you?"
)

// pod is an endpoint and the server behind it. Unless changed, it is ready and
// on another node.
type pod struct {
	addr     netip.AddrPort
	endpoint discovery.Endpoint
	tcp      *net.TCPListener
	udp      *net.UDPConn
	// clients counts the TCP connections that it has accepted.
	clients *atomic.Int64
}

func (p pod) local() pod {
	p.endpoint.NodeName = ptr.To(thisNode)
	return p
}

func (p pod) unready() pod {
	p.endpoint.Conditions = discovery.EndpointConditions{Ready: ptr.To(false), Serving: ptr.To(false)}
	return p
}

func (p pod) terminating() pod {
	p.endpoint.Conditions = discovery.EndpointConditions{Ready: ptr.To(false), Serving: ptr.To(true), Terminating: ptr.To(true)}
	return p
}

func (p pod) hinted(zone, node string) pod {
	p.endpoint.Hints = &discovery.EndpointHints{ForZones: []discovery.ForZone{{Name: zone}}}
	if node != "" {
		p.endpoint.Hints.ForNodes = []discovery.ForNode{{Name: node}}
	}
	return p
}

// crash makes the pod refuse new clients.
func (p pod) crash() {
	_, _ = p.tcp.Close(), p.udp.Close()
}

// refusingPod returns an endpoint where nothing listens. Pods are in a pool in
// the order in which they were made.
func (f *fixture) refusingPod() pod {
	lastPodPort++
	_, localhost := loopbackOf(f.config.Family)
	return pod{addr: netip.AddrPortFrom(localhost, lastPodPort), clients: &atomic.Int64{}}
}

// passivePod returns a pod whose sockets are left to the test.
func (f *fixture) passivePod() pod {
	return f.open(f.refusingPod())
}

// silentPod returns a pod that drops SYNs.
func (f *fixture) silentPod() pod {
	return f.mute(f.passivePod())
}

// mute has a pod drop SYNs, and returns it.
func (f *fixture) mute(p pod) pod {
	nettest.Mute(f.t, p.tcp)
	return p
}

// pod returns a pod that greets each TCP client with its name, and echoes.
func (f *fixture) pod(name string) pod {
	return f.run(name, f.refusingPod())
}

// strandedPod returns a pod to which there is no route once strand is called.
func (f *fixture) strandedPod(name string) (p pod, strand func()) {
	p = f.refusingPod()
	p.addr = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), p.addr.Port())
	strand = assign(f.t, p.addr.Addr())
	return f.run(name, p), strand
}

func (f *fixture) open(p pod) pod {
	f.t.Helper()
	p.tcp, p.udp = f.listenTCP(p.addr), f.listenUDP(p.addr)
	check(f.t, p.udp.SetReadBuffer(4<<20))
	return p
}

func (f *fixture) run(name string, p pod) pod {
	f.t.Helper()
	p = f.open(p)
	f.tasks.Go(func() {
		for c, err := p.tcp.Accept(); err == nil; c, err = p.tcp.Accept() {
			p.clients.Add(1)
			f.tasks.Go(func() { greetAndEcho(c, name) })
		}
	})
	f.tasks.Go(func() { answerDatagrams(p.udp, name) })
	return p
}

func greetAndEcho(c net.Conn, name string) {
	defer func() { _ = c.Close() }()
	_ = c.SetDeadline(time.Now().Add(2 * patience))
	_, _ = io.WriteString(c, name+strings.Repeat(" ", greetingSize-len(name)))
	// Given the bare connection, io.Copy would splice and keep pipes open.
	_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 4096))
}

func answerDatagrams(c *net.UDPConn, name string) {
	buffer := make([]byte, 1<<16)
	for {
		n, from, err := c.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		reply := buffer[:n]
		if string(reply) == whoAreYou {
			reply = []byte(name)
		}
		_, _ = c.WriteToUDPAddrPort(reply, from)
	}
}

func (f *fixture) listenTCP(addr netip.AddrPort) *net.TCPListener {
	f.t.Helper()
	config := net.ListenConfig{KeepAlive: -1}
	// An MPTCP socket takes no filter.
	config.SetMultipathTCP(false)
	l, err := config.Listen(context.Background(), "tcp", addr.String())
	check(f.t, err)
	f.closers = append(f.closers, l)
	return l.(*net.TCPListener)
}

func (f *fixture) listenUDP(addr netip.AddrPort) *net.UDPConn {
	f.t.Helper()
	c, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(addr))
	check(f.t, err)
	f.closers = append(f.closers, c)
	return c
}

package localhostproxy

import (
	"net"
	"os"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

func TestLateReplyArrivesAndOneShotClientsStayUnderTheCap(t *testing.T) {
	alone(t, func() {
		f := start(t, withUDP)
		p := f.passivePod()
		addr := f.set(f.service(overBoth), p)
		f.awaitProbes()
		client := f.dialUDP(addr)
		before := len(descriptors(t))
		send(t, client, []byte("question"))
		_, flow := f.receive(p.udp)
		f.advance(5 * time.Second)
		_, err := p.udp.WriteToUDPAddrPort([]byte("late"), flow)
		check(t, err)
		wantBytes(t, client, []byte("late"))

		f.sendOneShots(addr, p, 20000)
		flows := len(descriptors(t)) - before
		if flows > ports.DefaultOptions(streamMemory).UDP.MaxFlows {
			t.Errorf("flows hold %d descriptors, more than the cap", flows)
		}
		f.wantMetric("active_connections protocol=UDP", flows)
		f.wantMetric("evicted_flows_total", 20001-flows)
		tcpClient, server := f.connect(addr, p)
		wantRelayed(t, tcpClient, server)
	})
}

func TestFlowHoldsOneDescriptorAndNoBuffer(t *testing.T) {
	f := start(t, withUDP)
	p := f.passivePod()
	addr := f.set(f.service(overUDP), p)
	before, heap := len(descriptors(t)), liveHeap()
	f.sendOneShots(addr, p, 200)
	wantEqual(t, "new descriptors", 200, len(descriptors(t))-before)
	if each := (liveHeap() - heap) / 200; each > 3<<10 {
		t.Errorf("a flow holds %d bytes of the heap", each)
	}
}

func TestFlowStaysWithItsEndpointUntilThatStopsServing(t *testing.T) {
	f := start(t, withUDP)
	f.topologyLabels[v1.LabelTopologyZone] = "east"
	service, a, b := f.service(overUDP), f.pod("a"), f.pod("b")
	client := f.dialUDP(f.set(service, a, b))
	for _, step := range []struct {
		pods []pod
		want string
	}{
		{[]pod{a, b}, "a"},
		{[]pod{a, b, f.pod("c")}, "a"},
		{[]pod{a.terminating(), b}, "a"},
		{[]pod{a.hinted("west", ""), b.hinted("east", "")}, "a"},
		{[]pod{a.unready(), b}, "b"},
		{[]pod{a, b}, "b"},
		{nil, ""},
		{[]pod{f.pod("replacement")}, "replacement"},
	} {
		if f.set(service, step.pods...); step.pods == nil {
			f.wantRefusedUDP(client)
			f.wantMetric("active_connections", 0)
			continue
		}
		for range 3 {
			wantEqual(t, "answer", step.want, f.whoUDP(client))
		}
		f.wantMetric("active_connections", 1)
	}
}

func TestFlowLeavesAnEndpointThatRefuses(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family, withUDP)
		a, b := f.pod("a"), f.pod("b")
		service := f.service(overUDP, sticky)
		addr := f.set(service, a)
		client := f.dialUDP(addr)
		wantEqual(t, "answer", "a", f.whoUDP(client))
		f.set(service, a, b)
		a.crash()
		send(t, client, []byte("lost"))
		f.wantMetric("dropped_datagrams_total reason=endpoint_failed", 1)
		f.wantMetric("dial_failures_total protocol=UDP reason=refused", 1)
		wantEqual(t, "answer", "b", f.whoUDP(client))
		wantEqual(t, "answer to the client's other socket", "b", f.whoUDP(f.dialUDP(addr)))
		f.wantLogged(0, "ERROR")
	})
}

func TestBurstLosesOnlyTheDatagramThatWasRefused(t *testing.T) {
	f := start(t, withUDP)
	client := f.dialUDP(f.set(f.service(overUDP), f.refusingPod(), f.pod("b")))
	resume := f.pause()
	for _, datagram := range []string{"1", "2", "3"} {
		send(t, client, []byte(datagram))
	}
	resume()
	wantBytes(t, client, []byte("2"))
	wantBytes(t, client, []byte("3"))
	f.wantMetric("dropped_datagrams_total", 1)
}

func TestFlowPassesOverAnEndpointWithoutARoute(t *testing.T) {
	f := start(t, withUDP)
	stranded, strand := f.strandedPod("stranded")
	strand()
	client := f.dialUDP(f.set(f.service(overUDP, externalLocal), stranded.local(), f.pod("b")))
	wantEqual(t, "answer", "b", f.whoUDP(client))
	f.wantMetric("dial_failures_total protocol=UDP reason=unreachable", 1)
	f.wantLogged(0, "ERROR")
}

func TestFlowWaitsForItsOnlyEndpointToComeBack(t *testing.T) {
	f := start(t, withUDP)
	service, a := f.service(overUDP), f.refusingPod()
	client := f.dialUDP(f.set(service, a))
	for lost := range 3 {
		send(t, client, []byte("lost"))
		f.wantMetric("dropped_datagrams_total reason=endpoint_failed", lost+1)
	}
	f.wantLogged(1, "shop/"+service.Name)
	f.run("a", a)
	wantEqual(t, "answer", "a", f.whoUDP(client))
	f.wantMetric("connections_total", 1)
}

// sourceOf returns where a passive pod sees the client's datagrams come from.
func (f *fixture) sourceOf(client *net.UDPConn, p pod) *net.UDPAddr {
	send(f.t, client, []byte("hello"))
	_, from := f.receive(p.udp)
	return net.UDPAddrFromAddrPort(from)
}

func TestLongestIdleFlowMakesRoomAtTheCap(t *testing.T) {
	f := start(t, withUDP, withMaxFlows(3))
	p := f.passivePod()
	addr := f.set(f.service(overUDP), p)
	regular := f.dialUDP(addr)
	flow := f.sourceOf(regular, p)
	for range 10 {
		f.sourceOf(f.dialUDP(addr), p)
		wantEqual(t, "the regular client's flow", flow, f.sourceOf(regular, p))
	}
	f.wantMetric("active_connections", 3)
	f.wantMetric("evicted_flows_total", 8)
}

func TestFlowsTimeOutAsConntrackIsSetTo(t *testing.T) {
	const setting = "net.netfilter.nf_conntrack_udp_timeout"
	if _, err := os.Stat("/proc/sys/net/netfilter/nf_conntrack_udp_timeout"); err != nil {
		nettest.CannotRun(t, "the kernel has not loaded nf_conntrack; run modprobe nf_conntrack")
	}
	sysctl(t, setting, "1000")
	sysctl(t, setting+"_stream", "5000")
	f := start(t, withUDP)
	answering, mute := f.set(f.service(overUDP), f.pod("a")), f.passivePod()
	query, stream, oneWay := f.dialUDP(answering), f.dialUDP(answering), f.dialUDP(f.set(f.service(overUDP), mute))
	f.whoUDP(query)
	for range 2 {
		f.whoUDP(stream)
		f.sourceOf(oneWay, mute)
		f.advance(3 * time.Second)
	}
	wantFlowsAfter := func(seconds time.Duration, want int) {
		t.Helper()
		f.advance(seconds * time.Second)
		wantEqual(t, "flows", want, f.metric("active_connections"))
	}
	wantFlowsAfter(900, 3)
	wantFlowsAfter(100, 1)
	wantFlowsAfter(3900, 1)
	sysctl(t, setting+"_stream", "6000")
	wantFlowsAfter(1000, 1)
	wantFlowsAfter(100, 0)

	sysctl(t, setting, "10")
	f.advance(time.Second)
	f.whoUDP(query)
	wantFlowsAfter(9, 1)
	wantFlowsAfter(1, 0)
}

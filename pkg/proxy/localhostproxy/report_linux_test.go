package localhostproxy

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func shortGrace(s *settings) { s.Options.BindGrace = 10 * time.Millisecond }

func TestBusyPortIsReportedOnceAndTakenOnRelease(t *testing.T) {
	f := start(t, shortGrace)
	busy, free, a := f.service(), f.service(), f.pod("a")
	squatter := f.listenTCP(f.addr(busy))
	addr := f.set(busy, a)
	wantEqual(t, "answer on another port", "a", f.who(f.set(free, a)))
	wantEqual(t, "Sockets", []Socket{tcpAt(f.addr(free))}, f.proxy.Sockets())
	f.wantMetric("unserved_ports reason=bind_failed", 1)

	wantMentions(t, nettest.Await(t, "a warning", f.recorder.Events),
		"Warning LocalhostNodePortUnavailable", "shop/"+busy.Name, thisNode, addr.String(), "address already in use", "Stop the program")
	f.set(busy)
	f.set(busy, a)
	f.wantAtLeast("listener_creation_failures_total", f.metric("listener_creation_failures_total")+3)
	f.wantLogged(1, "ERROR")

	check(t, squatter.Close())
	f.wantAnswerWithinASecond(addr)
	wantMentions(t, nettest.Await(t, "the all-clear", f.recorder.Events), "Normal LocalhostNodePortRecovered", "shop/"+busy.Name, thisNode)
	wantEqual(t, "further Events", 0, len(f.recorder.Events))
	f.wantMetric("unserved_ports", 0)
}

func (f *fixture) wantAnswerWithinASecond(addr netip.AddrPort) {
	f.t.Helper()
	for began := time.Now(); ; time.Sleep(5 * time.Millisecond) {
		late := time.Since(began) > time.Second
		if _, err := f.ask(addr); err == nil {
			return
		} else if late {
			f.t.Fatalf("%s after a second: %v", addr, err)
		}
	}
}

func TestPortThatIsBusyOnlyBrieflyIsNotReported(t *testing.T) {
	f := start(t, withUDP, func(s *settings) { s.Options.BindGrace = never })
	service := f.service(overUDP)
	squatter := f.listenUDP(f.addr(service))
	addr := f.set(service, f.pod("a"))
	f.wantAtLeast("listener_creation_failures_total protocol=UDP", 3)
	check(t, squatter.Close())
	f.wantMetric("listeners protocol=UDP", 1)
	wantEqual(t, "answer", "a", f.whoUDP(f.dialUDP(addr)))
	wantEqual(t, "Events", 0, len(f.recorder.Events))
	wantEqual(t, "log", nil, f.logged(""))
}

func TestBusyPortIsReportedToEachServiceThatGetsIt(t *testing.T) {
	f := start(t, shortGrace)
	first := f.service()
	f.listenTCP(f.addr(first))
	f.set(first)
	wantMentions(t, nettest.Await(t, "a warning", f.recorder.Events), first.Name)
	f.delete(first)
	f.set(newService("heir", f.addr(first).Port()))
	wantMentions(t, nettest.Await(t, "a second warning", f.recorder.Events), "shop/heir")
}

func TestManyBusyPortsShareAReportAndAllRecover(t *testing.T) {
	const ports = 100
	f := start(t, func(s *settings) { s.Options.BindGrace = time.Hour })
	a := f.pod("a")
	var squatters []*net.TCPListener
	var last *v1.Service
	for range ports {
		last = f.service()
		squatters = append(squatters, f.listenTCP(f.addr(last)))
		f.put(last, a)
	}
	f.sync()
	f.advance(time.Hour)
	f.wantAtLeast("listener_creation_failures_total", f.metric("listener_creation_failures_total")+3*ports)
	f.wantLogged(maxPortEvents+1, "ERROR")
	wantEqual(t, "Events", 11, len(f.recorder.Events))
	var events strings.Builder
	for range maxPortEvents + 1 {
		events.WriteString(<-f.recorder.Events)
	}
	wantMentions(t, events.String(), fmt.Sprint(ports-maxPortEvents, " more"))

	for _, squatter := range squatters {
		check(t, squatter.Close())
	}
	f.wantAnswerWithinASecond(f.addr(last))
	f.wantMetric("listeners", ports)
}

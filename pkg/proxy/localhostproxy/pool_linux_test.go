package localhostproxy

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	discovery "k8s.io/api/discovery/v1"
)

func TestPoliciesAndHintsChooseThePool(t *testing.T) {
	f := start(t, withUDP, withoutParallelDials)
	f.topologyLabels[v1.LabelTopologyZone] = "east"
	here, there, yonder := f.pod("here").local(), f.pod("there"), f.pod("yonder")
	nodeLocal := []edit{externalLocal, internalLocal}

	for _, tc := range []struct {
		name  string
		edits []edit
		pods  []pod
		// want has the shares of six clients. Nil means that they are refused.
		want tally
	}{
		{"cluster", nil, []pod{here, there, yonder}, tally{"here": 2, "there": 2, "yonder": 2}},
		{"cluster, whatever the internal policy", []edit{internalLocal}, []pod{here, there}, tally{"here": 3, "there": 3}},
		{"load balancer", []edit{loadBalancer}, []pod{there}, tally{"there": 6}},
		{"unready left out", nil, []pod{here.unready(), there}, tally{"there": 6}},
		{"only unready", nil, []pod{here.unready()}, nil},
		{"ready before terminating", nil, []pod{here.terminating(), there}, tally{"there": 6}},
		{"only terminating", nil, []pod{here.terminating(), there.terminating(), yonder.unready()}, tally{"here": 3, "there": 3}},

		{"external Local", []edit{externalLocal}, []pod{here, there, yonder.local()}, tally{"here": 3, "yonder": 3}},
		{"external Local, none here", []edit{externalLocal}, []pod{there, yonder}, tally{"there": 3, "yonder": 3}},
		{"external Local, unready here", []edit{externalLocal}, []pod{here.unready(), there}, tally{"there": 6}},
		{"external Local, terminating here", []edit{externalLocal}, []pod{here.terminating(), there}, tally{"there": 6}},
		{"external Local, only terminating", []edit{externalLocal}, []pod{here.terminating()}, tally{"here": 6}},

		{"both Local", nodeLocal, []pod{here, there}, tally{"here": 6}},
		{"both Local, none here", nodeLocal, []pod{there}, nil},
		{"both Local, terminating here", nodeLocal, []pod{here.terminating(), there}, tally{"here": 6}},

		{"zone hints", nil, []pod{here.hinted("west", ""), there.hinted("east", "")}, tally{"there": 6}},
		{"zone hints for others", nil, []pod{here.hinted("west", ""), there.hinted("west", "")}, tally{"here": 3, "there": 3}},
		{"zone hints incomplete", nil, []pod{here, there.hinted("east", "")}, tally{"here": 3, "there": 3}},
		{"node hints", nil, []pod{here.hinted("east", thisNode), there.hinted("east", "node-b")}, tally{"here": 6}},
		{"node hints for others", nil, []pod{there.hinted("east", "node-b"), yonder.hinted("west", "node-c")}, tally{"there": 6}},
	} {
		t.Run(tc.name, func(sub *testing.T) {
			f.t = sub
			defer func() { f.t = t }()
			addr := f.set(f.service(append(tc.edits, overBoth)...), tc.pods...)
			if tc.want == nil {
				f.wantRefused(addr)
				f.wantRefusedUDP(f.dialUDP(addr))
				return
			}
			wantEqual(sub, "TCP", tc.want, f.survey(addr, 6))
			flows := tally{}
			for range 6 {
				flows[f.whoUDP(f.dialUDP(addr))]++
			}
			wantEqual(sub, "UDP", tc.want, flows)
		})
	}
}

func TestFailingLocalEndpointsFallBackOnlyIfThePoliciesAllow(t *testing.T) {
	f := start(t)
	there := f.pod("there")
	wantEqual(t, "past a refusing one", "there", f.who(f.set(f.service(externalLocal), f.refusingPod().local(), there)))
	wantEqual(t, "past a silent one", "there", f.who(f.set(f.service(externalLocal), f.silentPod().local(), there)))

	here := f.pod("here").local()
	addr := f.set(f.service(externalLocal, internalLocal), here, there)
	wantEqual(t, "answer", "here", f.who(addr))
	here.crash()
	f.wantReset(addr)
}

func TestPoolFollowsTheNodesZoneAndTheServicesPolicy(t *testing.T) {
	f := start(t, withoutParallelDials)
	service, pods := f.service(), []pod{f.pod("east").hinted("east", ""), f.pod("west").hinted("west", "").local()}
	addr := f.set(service, pods...)
	for _, zone := range []string{"west", "east"} {
		f.topologyLabels[v1.LabelTopologyZone] = zone
		f.sync()
		wantEqual(t, "answers", tally{zone: 4}, f.survey(addr, 4))
	}
	externalLocal(&service.Spec)
	wantEqual(t, "answers", tally{"west": 4}, f.survey(f.set(service, pods...), 4))
}

func TestRoundRobinKeepsItsPlaceAcrossSyncs(t *testing.T) {
	f := start(t, withoutParallelDials)
	service, a, b, c := f.service(), f.pod("a"), f.pod("b"), f.pod("c")
	order := ""
	for range 6 {
		order += f.who(f.set(service, a, b, c, f.refusingPod().unready()))
	}
	wantEqual(t, "order", "abcabc", order)
}

func TestNodesNeitherStartAtOnePodNorFailOverToOne(t *testing.T) {
	f := start(t)
	a, b, c, refusing := f.pod("a"), f.pod("b"), f.pod("c"), f.refusingPod()
	var first, firstUDP, afterFailure []string
	// The chance that a pod is never chosen is below one in a billion.
	for range 60 {
		node := startAnother(t, withUDP, withoutParallelDials, shuffled)
		service := node.service(overBoth)
		addr := node.set(service, a, b, c)
		first, firstUDP = append(first, node.who(addr)), append(firstUDP, node.whoUDP(node.dialUDP(addr)))
		afterFailure = append(afterFailure, node.who(node.set(node.service(externalLocal), refusing.local(), a, b, c)))
		stopNow(node.proxy)
	}
	for _, answers := range [][]string{first, firstUDP, afterFailure} {
		wantEqual(t, "pods chosen", []string{"a", "b", "c"}, slices.Compact(slices.Sorted(slices.Values(answers))))
	}
}

func TestShuffledEndpointsStillTakeTurnsAcrossSyncs(t *testing.T) {
	f := start(t, withoutParallelDials, shuffled)
	service, a, b, c := f.service(), f.pod("a"), f.pod("b"), f.pod("c")
	answers := tally{}
	for range 30 {
		answers[f.who(f.set(service, a, b, c, f.refusingPod().unready()))]++
	}
	wantEqual(t, "answers", tally{"a": 10, "b": 10, "c": 10}, answers)
}

func TestAffinityIsPerClientAndOutlastsARestart(t *testing.T) {
	f := start(t, withoutParallelDials, shuffled)
	service, pods := f.service(sticky), []pod{f.pod("a"), f.pod("b"), f.pod("c")}
	ask := func(f *fixture, client int) string {
		f.dialer.LocalAddr = &net.TCPAddr{IP: net.IPv4(127, 0, 0, byte(1+client))}
		return f.onlyAnswer(f.addr(service))
	}
	f.set(service, pods...)
	var answers []string
	for client := range 24 {
		answers = append(answers, ask(f, client))
	}
	if len(slices.Compact(slices.Clone(answers))) == 1 {
		t.Errorf("every client reached %s", answers[0])
	}
	stopNow(f.proxy)

	next := startAnother(t, withoutParallelDials, shuffled)
	next.set(service, pods...)
	for client, want := range slices.Backward(answers) {
		wantEqual(t, "the answer after a restart", want, ask(next, client))
	}
}

func TestAffinityEndsOnlyWhenTheEndpointLeaves(t *testing.T) {
	f := start(t, withoutParallelDials)
	service, a, b := f.service(sticky), f.pod("a"), f.pod("b")
	addr := f.set(service, a)
	wantEqual(t, "at first", "a", f.onlyAnswer(addr))
	f.set(service, a, b, f.pod("c"), f.pod("d"))
	wantEqual(t, "after others have come", "a", f.onlyAnswer(addr))
	f.set(service, a.unready(), b)
	wantEqual(t, "after its own has left", "b", f.onlyAnswer(addr))
	f.set(service, a, b)
	wantEqual(t, "after its own is back", "b", f.onlyAnswer(addr))
}

func TestAffinityLastsAsLongAsTheServiceSays(t *testing.T) {
	f := start(t, withUDP, withoutParallelDials)
	a, b := f.pod("a"), f.pod("b")
	brief, lasting := f.service(overBoth, sticky), f.service(overBoth, sticky)
	*brief.Spec.SessionAffinityConfig.ClientIP.TimeoutSeconds = 60
	briefAddr, lastingAddr := f.set(brief, b), f.set(lasting, b)
	answers := func(addr netip.AddrPort) []string { return []string{f.who(addr), f.whoUDP(f.dialUDP(addr))} }
	wantEqual(t, "first answers", []string{"b", "b", "b", "b"}, append(answers(briefAddr), answers(lastingAddr)...))
	f.set(brief, a, b)
	f.set(lasting, a, b)
	f.advance(time.Minute)
	wantEqual(t, "answers after the timeout", []string{"a", "a"}, answers(briefAddr))
	wantEqual(t, "answers within the timeout", []string{"b", "b"}, answers(lastingAddr))
}

func TestParallelFirstConnectionsShareAnEndpoint(t *testing.T) {
	f := start(t, withoutParallelDials)
	addr := f.set(f.service(sticky), f.pod("a"), f.pod("b"), f.pod("c"))
	resume := f.pause()
	var clients []net.Conn
	for range 12 {
		clients = append(clients, f.dial(addr))
	}
	resume()

	answers := tally{}
	for _, c := range clients {
		name, err := readGreeting(c)
		check(t, err)
		answers[name]++
	}
	wantEqual(t, "answers", tally{f.who(addr): 12}, answers)
}

func TestOddEndpointSlicesBreakNothingElse(t *testing.T) {
	f := start(t)
	service, good := f.service(), f.pod("good")
	odd := slicesFor(service, []pod{f.refusingPod(), f.refusingPod(), f.refusingPod(), f.refusingPod(), f.refusingPod()})
	odd[0].Ports = nil
	odd[1].Ports[0].Port = nil
	odd[2].AddressType, odd[2].Endpoints[0].Addresses = discovery.AddressTypeFQDN, []string{"db.example"}
	odd[3].Labels[discovery.LabelServiceName] = "no-such-service"
	odd[4].Endpoints = []discovery.Endpoint{{Addresses: []string{"0.0.0.0"}}, {Addresses: []string{"::1"}}, {Addresses: []string{"nonsense"}}}

	f.put(service)
	f.putSlices(service.Name, odd)
	f.sync()
	f.wantRefused(f.addr(service))

	f.putSlices(service.Name, append(odd, slicesFor(service, []pod{good})...))
	f.sync()
	wantEqual(t, "answers", tally{"good": 4}, f.survey(f.addr(service), 4))
}

func TestParallelClientsShareOneRoundRobinWhileSyncsGoOn(t *testing.T) {
	const clients, each = 8, 100
	f := start(t, withoutParallelDials)
	service, other, a, b := f.service(), f.service(), f.pod("a"), f.pod("b")
	addr, failing := f.set(service, a, b), f.set(f.service(), f.refusingPod(), f.refusingPod())

	var mu sync.Mutex
	seen := tally{}
	var asking sync.WaitGroup
	for range clients {
		asking.Go(func() {
			for range each {
				name, _ := f.ask(addr)
				_, _ = f.ask(failing)
				mu.Lock()
				seen[name]++
				mu.Unlock()
			}
		})
	}
	for range 50 {
		f.set(other, a)
		f.delete(other)
		f.set(service, a, b)
	}
	asking.Wait()
	wantEqual(t, "answers", tally{"a": clients * each / 2, "b": clients * each / 2}, seen)
	f.wantMetric(failingPorts, 1)
	f.wantLogged(1, "ERROR")
}

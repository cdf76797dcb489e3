package pool

import (
	"net/netip"
	"testing"
	"time"
)

// clockedPool is a pool whose time the test moves. Its endpoints are named by
// one letter each.
type clockedPool struct {
	Pool
	t      *testing.T
	now    time.Time
	client netip.Addr
}

func newClockedPool(t *testing.T, names string, affinity time.Duration) *clockedPool {
	p := &clockedPool{t: t, now: time.Now(), client: netip.MustParseAddr("127.0.0.1")}
	p.set(names, affinity)
	return p
}

func (p *clockedPool) set(names string, affinity time.Duration) {
	r := Route{Affinity: affinity}
	for _, name := range names {
		r.Preferred = append(r.Preferred, netip.AddrPortFrom(netip.IPv6Loopback(), uint16(name)))
	}
	p.Update(r)
}

func (p *clockedPool) wait(d time.Duration) {
	p.now = p.now.Add(d)
}

func anyEndpoint(netip.AddrPort) bool { return true }

func nameOf(e netip.AddrPort) string { return string(rune(e.Port())) }

// wantPicks picks once for each name, and returns the last endpoint.
func (p *clockedPool) wantPicks(names string) (last netip.AddrPort) {
	p.t.Helper()
	got := ""
	for range names {
		last = p.Pick(p.client, p.now, anyEndpoint).Address
		got += nameOf(last)
	}
	if got != names {
		p.t.Fatalf("picked %q, want %q", got, names)
	}
	return last
}

func TestBackoffDoublesUpToItsCap(t *testing.T) {
	p := newClockedPool(t, "ab", 0)
	a := p.wantPicks("a")
	for _, seconds := range []time.Duration{1, 2, 4, 8, 16, 30, 30} {
		p.Fail(a, p.now)
		p.wait(seconds*time.Second - time.Millisecond)
		// Dials that were under way together count as one failure.
		p.Fail(a, p.now)
		p.wantPicks("bbb")
		p.wait(time.Millisecond)
		p.wantPicks("a")
	}

	p.Recover(a)
	p.wantPicks("baba")
	p.Fail(a, p.now)
	p.wait(time.Second)
	p.wantPicks("ab")
}

func TestOneClientAtATimeTriesAFailedEndpoint(t *testing.T) {
	p := newClockedPool(t, "ab", 0)
	p.Fail(p.wantPicks("a"), p.now)
	p.wait(firstBackoff)
	p.wantPicks("abbbbb")
	p.wait(trialGap)
	p.wantPicks("abbbb")
}

func TestFailureLapsesWithoutAProofOfHealth(t *testing.T) {
	p := newClockedPool(t, "ab", 0)
	p.Fail(p.wantPicks("a"), p.now)
	p.wait(2 * maxBackoff)
	p.wantPicks("ababab")
}

func TestFailedEndpointsAreTriedWhenThereIsNoOther(t *testing.T) {
	p := newClockedPool(t, "ab", 0)
	p.Fail(p.wantPicks("a"), p.now)
	p.Fail(p.wantPicks("b"), p.now)
	p.wantPicks("abab")
}

func TestBackoffOutlivesASync(t *testing.T) {
	p := newClockedPool(t, "ab", 0)
	p.Fail(p.wantPicks("a"), p.now)
	p.set("abc", 0)
	p.wantPicks("bcbc")
}

func TestEndpointThatLeavesThePoolIsStillServingOrListedUntilItIsGone(t *testing.T) {
	p := newClockedPool(t, "a", 0)
	a := p.wantPicks("a")
	for _, step := range []struct {
		others        map[netip.AddrPort]bool
		serving, gone bool
	}{
		{map[netip.AddrPort]bool{a: true}, true, false},
		{map[netip.AddrPort]bool{a: false}, false, false},
		{map[netip.AddrPort]bool{a: true}, true, false},
		{nil, false, true},
	} {
		p.Update(Route{Others: step.others})
		picked := p.Pick(p.client, p.now, anyEndpoint).Found()
		if picked || p.Keeps(a) != step.serving || p.Lists(a) == step.gone {
			t.Errorf("after %+v it is picked: %t, kept: %t, listed: %t", step, picked, p.Keeps(a), p.Lists(a))
		}
	}
	p.set("a", 0)
	if !p.Lists(a) || !p.Keeps(a) {
		t.Error("an endpoint that has come back still counts as gone")
	}
}

func TestTrialsTakeTwoClientsASecondHoweverManyEndpointsFailUntilOneSucceeds(t *testing.T) {
	p := newClockedPool(t, "abcdz", 0)
	for _, name := range "abcd" {
		p.Fail(p.wantPicks(string(name)), p.now)
	}
	p.wait(firstBackoff)
	p.wantPicks("azzz")
	p.wait(499 * time.Millisecond)
	p.wantPicks("z")
	p.wait(time.Millisecond)
	for _, name := range "bcda" {
		p.Recover(p.wantPicks(string(name)))
	}
	if working := p.Working(); working != 5 {
		t.Errorf("%d endpoints work, want all", working)
	}
}

func TestChoosingLooksAtFewOfTheEndpointsKnownToFail(t *testing.T) {
	for _, affinity := range []time.Duration{0, time.Hour} {
		p := newClockedPool(t, "", 0)
		r := Route{Affinity: affinity}
		for port := range uint16(1000) {
			r.Preferred = append(r.Preferred, netip.AddrPortFrom(netip.IPv6Loopback(), 1+port))
		}
		p.Update(r)
		for _, addr := range r.Preferred {
			p.Fail(addr, p.now)
		}
		looks := 0
		counting := func(netip.AddrPort) bool {
			looks++
			return true
		}
		for range 10 {
			p.wait(time.Second)
			p.Pick(p.client, p.now, counting)
			p.Next(p.client, counting)
		}
		if looks > 20 {
			t.Errorf("20 choices looked at %d endpoints", looks)
		}
	}
}

package pool

import (
	"fmt"
	"net/netip"
	"testing"
	"time"
)

// wantConnection is a pick whose dial succeeds.
func (p *clockedPool) wantConnection(name string) {
	p.t.Helper()
	p.Stick(p.client, p.wantPicks(name), p.now)
}

// newStickyPool has a client that is tied to the first of its endpoints, and the second's turn is next.
func newStickyPool(t *testing.T, names string, affinity time.Duration) *clockedPool {
	p := newClockedPool(t, names, 0)
	first := p.wantPicks(names[:1])
	p.set(names, affinity)
	p.Stick(p.client, first, p.now)
	return p
}

// choices returns the first choice of each of some clients, and then the same for their second.
func choices(t *testing.T, node, endpoints string) (first, second string) {
	p := newClockedPool(t, endpoints, time.Hour)
	p.Node = node
	for range 24 {
		e := p.Pick(p.client, p.now, anyEndpoint).Address
		first += nameOf(e)
		second += nameOf(p.Next(p.client, func(other netip.AddrPort) bool { return other != e }).Address)
		p.client = p.client.Next()
	}
	return first, second
}

func TestFirstChoiceDependsOnlyOnTheNodeTheClientAndTheEndpoints(t *testing.T) {
	// A release that chose otherwise would move clients at an upgrade.
	const released = "bacaacbabbaccacccacaabac abbbbaaccababcaaacabbacb"
	for _, order := range []string{"abc", "cba"} {
		if got := fmt.Sprintln(choices(t, "node", order)); got != released+"\n" {
			t.Errorf("with endpoints %s the choices are %s", order, got)
		}
	}
	if got := fmt.Sprintln(choices(t, "other node", "abc")); got == released+"\n" {
		t.Error("another node makes the same choices")
	}
	without, _ := choices(t, "node", "ab")
	for i, was := range released[:len(without)] {
		if was != 'c' && rune(without[i]) != was {
			t.Errorf("client %d moved from %c when another endpoint left", i, was)
		}
	}
}

func TestAffinitySlidesWithUse(t *testing.T) {
	p := newStickyPool(t, "ab", time.Minute)
	for range 5 {
		p.wantConnection("a")
		p.wait(time.Minute - time.Second)
	}
	p.wait(time.Second)
	p.wantConnection("b")
}

func TestOnlySuccessStartsOrRenewsAffinity(t *testing.T) {
	p := newStickyPool(t, "ab", time.Minute)
	p.wait(time.Minute - time.Second)
	p.wantPicks("a")
	p.wait(time.Second)
	p.wantPicks("bbb")
	p.wait(holdTime)
	p.wantPicks("a")
}

func TestAffinityOutlastsOtherClientsFailures(t *testing.T) {
	p := newStickyPool(t, "ab", time.Minute)
	p.Fail(p.wantPicks("a"), p.now)
	if picked := p.Pick(p.client, p.now, anyEndpoint); nameOf(picked.Address) != "a" || !picked.Own {
		t.Errorf("picked %+v", picked)
	}
}

func TestAffinityEndsWhenTheServiceDropsIt(t *testing.T) {
	p := newStickyPool(t, "ab", time.Minute)
	p.set("ab", 0)
	p.wantPicks("baba")
}

func TestAffinityForgetsTheLongestIdleClientAtItsCap(t *testing.T) {
	p := newClockedPool(t, "a", time.Hour)
	const limit = 1024
	first := p.client
	for range limit + 1 {
		p.wantConnection("a")
		p.wait(time.Second)
		p.client = p.client.Next()
	}
	if len(p.clients) != limit {
		t.Errorf("%d clients are remembered, want %d", len(p.clients), limit)
	}
	for client, want := range map[netip.Addr]bool{first: false, first.Next(): true} {
		if _, known := p.clients[client]; known != want {
			t.Errorf("%s is remembered: %t", client, known)
		}
	}
}

func TestLateSuccessOfADepartedEndpointLeavesAffinityAlone(t *testing.T) {
	p := newStickyPool(t, "ab", time.Minute)
	slow := p.wantPicks("a")
	p.set("b", time.Minute)
	p.wantConnection("b")
	p.Stick(p.client, slow, p.now)
	p.wantConnection("b")
}

func TestShorterAffinityAppliesToKnownClients(t *testing.T) {
	p := newStickyPool(t, "ab", 3*time.Hour)
	p.set("ab", time.Minute)
	p.wait(time.Minute)
	p.wantConnection("b")
}

func TestStickyClientThatHasFallenBackStaysWhenAPreferredEndpointReturns(t *testing.T) {
	p := newClockedPool(t, "", time.Hour)
	near, far := netip.AddrPortFrom(netip.IPv6Loopback(), 'n'), netip.AddrPortFrom(netip.IPv6Loopback(), 'f')
	route := Route{Fallback: []netip.AddrPort{far}, Affinity: time.Hour}
	p.Update(route)
	p.wantConnection("f")

	route.Preferred = []netip.AddrPort{near}
	p.Update(route)
	p.wait(time.Minute)
	p.wantConnection("f")
	p.client = p.client.Next()
	p.wantConnection("n")
}

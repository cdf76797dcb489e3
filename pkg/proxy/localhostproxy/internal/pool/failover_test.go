package pool

import (
	"net/netip"
	"strings"
	"testing"
)

func TestFailoverTriesTheHealthyOnesFirstAndTheFallbackAfterThePreferred(t *testing.T) {
	p := newClockedPool(t, "", 0)
	at := func(name rune) netip.AddrPort { return netip.AddrPortFrom(netip.IPv6Loopback(), uint16(name)) }
	p.Update(Route{Preferred: []netip.AddrPort{at('a'), at('b'), at('c')}, Fallback: []netip.AddrPort{at('x'), at('y')}})
	p.Fail(p.wantPicks("a"), p.now)
	got := ""
	untried := func(e netip.AddrPort) bool { return !strings.Contains("y"+got, nameOf(e)) }
	for next := p.Next(p.client, untried); next.Found(); next = p.Next(p.client, untried) {
		got += nameOf(next.Address)
	}
	if got != "bcxa" {
		t.Errorf("the order is %q, want bcxa", got)
	}
}

func TestAmongEndpointsThatAllFailTheLastToAnswerIsTriedFirst(t *testing.T) {
	p := newClockedPool(t, "abc", 0)
	for _, name := range "abc" {
		e := p.wantPicks(string(name))
		if name == 'b' {
			p.Recover(e)
		}
		p.Fail(e, p.now)
	}
	if next := p.Next(p.client, anyEndpoint); nameOf(next.Address) != "b" || !next.Failing {
		t.Errorf("the next is %+v", next)
	}
}

package pool

import (
	"net/netip"
	"syscall"
	"testing"
)

var (
	working  = Condition{Verdict: Hopeful}
	doubtful = Condition{Verdict: Hopeful, InDoubt: true}
	refused  = Condition{Verdict: Refused, InDoubt: true}
	silent   = Condition{Verdict: Silent, InDoubt: true}
)

func TestConditionFollowsWhatIsFoundSinceTheLastAnswer(t *testing.T) {
	p := newClockedPool(t, "ab", 0)
	a, b := netip.AddrPortFrom(netip.IPv6Loopback(), 'a'), netip.AddrPortFrom(netip.IPv6Loopback(), 'b')
	down := func(addr netip.AddrPort, cause error) func() { return func() { p.Down(addr, cause, p.Epoch()) } }
	before := p.Epoch()
	told := false
	p.OnChange(func() { told = true })
	last := doubtful
	update := func(r Route) func() {
		return func() {
			p.Update(r)
			// Whoever updates a pool looks at it afterwards.
			told = p.Condition() != last
		}
	}
	for _, step := range []struct {
		what string
		do   func()
		want Condition
	}{
		{"a refuses", down(a, syscall.ECONNREFUSED), doubtful},
		{"b has no route", down(b, syscall.EHOSTUNREACH), refused},
		{"b is silent", down(b, syscall.ETIMEDOUT), silent},
		{"b is still silent", down(b, syscall.ETIMEDOUT), silent},
		{"b refuses", down(b, syscall.ECONNREFUSED), refused},
		{"b cannot be asked", func() { p.Forget(b) }, doubtful},
		{"b answers", func() { p.Recover(b) }, working},
		{"a client from before that gives up", func() { p.Doubt(before) }, working},
		{"an attempt at a from before that fails", func() { p.Down(a, syscall.ETIMEDOUT, before) }, working},
		{"b refuses, and a has not been tried since", down(b, syscall.ECONNREFUSED), working},
		{"a client gives up", func() { p.Doubt(p.Epoch()) }, doubtful},
		{"a is silent", down(a, syscall.ETIMEDOUT), silent},
		{"a leaves", update(Route{Preferred: []netip.AddrPort{b}}), refused},
		{"a late dial reaches a", func() { p.Recover(a) }, refused},
		{"a comes back", update(Route{Preferred: []netip.AddrPort{b}, Fallback: []netip.AddrPort{a}}), doubtful},
		{"a answers", func() { p.Recover(a) }, working},
		{"the one that answered leaves", update(Route{Preferred: []netip.AddrPort{b}}), doubtful},
	} {
		told = false
		step.do()
		if got := p.Condition(); got != step.want || told != (got != last) {
			t.Fatalf("after %q: got %+v, want %+v; the change from %+v was told: %t", step.what, got, step.want, last, told)
		}
		last = step.want
	}
}

package share

import (
	"testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

const (
	mebibyte     = 1 << 20
	least, large = 64 << 10, 3 * mebibyte
)

// claimAll has a Service start streams that stall, until it may have no more.
func claimAll(b *Budget, name string) (claims []*Claim) {
	for service := (link.Service{Name: name}); b.Spare(service) > 0; {
		c := &Claim{Service: service}
		b.Hold(c, b.Allow(c, least, large))
		claims = append(claims, c)
	}
	return claims
}

func TestGreedyServiceGetsLargeBuffersThenSmallOnesAndLeavesLargeOnesToTheNext(t *testing.T) {
	b := NewBudget(256 * mebibyte)
	first := claimAll(b, "first")
	if len(first) < 2000 || first[0].allowed != large || first[100].allowed != least {
		t.Errorf("it got %d streams, the first with %d bytes and a later one with %d", len(first), first[0].allowed, first[100].allowed)
	}
	inLargeBuffers := 0
	for _, c := range first {
		if c.allowed > least {
			inLargeBuffers += c.allowed
		}
	}
	if fifth := 256 * mebibyte / 5; inLargeBuffers > fifth || inLargeBuffers < fifth-large {
		t.Errorf("it got %d MiB in large buffers, want a fifth of the budget", inLargeBuffers/mebibyte)
	}
	second := claimAll(b, "second")
	if second[0].allowed != large {
		t.Errorf("the next Service's first stream got %d bytes", second[0].allowed)
	}
	if used, limit := b.Use(); used > limit {
		t.Errorf("%d bytes of %d are used", used, limit)
	}
	for _, c := range append(first, second...) {
		b.Release(c)
	}
	if used, _ := b.Use(); used != 0 || len(b.spenders) > 0 {
		t.Errorf("%d bytes are still used, by %v", used, b.spenders)
	}
}

func TestStreamsThatFlowComeToShareEvenly(t *testing.T) {
	b := NewBudget(256 * mebibyte)
	claims := make([]Claim, 10)
	for range 3 {
		for i := range claims {
			b.Allow(&claims[i], least, 32*mebibyte)
		}
	}
	for i, c := range claims {
		if c.allowed != 4*mebibyte {
			t.Errorf("stream %d has %d KiB", i, c.allowed>>10)
		}
	}
}

func TestBytesThatAreHeldCountUntilTheyHaveLeft(t *testing.T) {
	b, c := NewBudget(256*mebibyte), &Claim{}
	b.Hold(c, b.Allow(c, least, large))
	b.Allow(c, least, least)
	if used, _ := b.Use(); used != large {
		t.Errorf("%d bytes are used", used)
	}
	b.Hold(c, 0)
	if used, _ := b.Use(); used != least {
		t.Errorf("%d bytes are used once they have left", used)
	}
}

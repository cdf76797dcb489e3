package ports

import (
	"testing"
	"time"
)

// The tests of these limits set their own, or have a clock that also runs by itself. So they would pass with longer ones.
func TestDefaultLimitsAreThoseThatUsersAreTold(t *testing.T) {
	o := DefaultOptions(nil)
	wantLimit(t, "the delay before a parallel dial", o.Dial.ParallelDelay, 250*time.Millisecond)
	wantLimit(t, "the same for a sticky client", o.Dial.StickyDelay, 3*time.Second)
	wantLimit(t, "the wait for a reader before a reset", o.Relay.ResetGrace, 2*time.Second)
	wantLimit(t, "the wait for a reader after a close", o.Relay.StallTimeout, 5*time.Minute)
	wantLimit(t, "the silence of an endpoint that has gone", o.Relay.GoneTimeout, 10*time.Second)
	wantLimit(t, "the silence before a port holds SYNs back", o.ProbePatience, time.Second)
	wantLimit(t, "the cap on UDP flows", o.UDP.MaxFlows, 8192)
	wantLimit(t, "the cap on UDP source ports", o.UDP.MaxSources, 65536)
}

func wantLimit[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

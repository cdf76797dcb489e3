package relay

import (
	"testing"
	"time"
)

func TestWindowWantsWhatItsDistanceNeeds(t *testing.T) {
	for roundTrip, want := range map[time.Duration]int{0: 3840 << 10, time.Millisecond: 3840 << 10, 2 * time.Millisecond: 7680 << 10, time.Second: 36 << 20} {
		var w window
		w.setPath(roundTrip, 1448)
		if w.wanted != want {
			t.Errorf("at %s it wants %d KiB, not %d", roundTrip, w.wanted>>10, want>>10)
		}
	}
}

package nettest

import (
	"maps"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/utils/clock"
)

// Clock runs as the real one does, and also jumps. Real sockets need real time to pass,
// which rules out both a fake clock and package synctest.
type Clock struct {
	clock.RealClock

	mu      sync.Mutex
	ahead   time.Duration
	pending map[*timer]struct{}
}

func (c *Clock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Now().Add(c.ahead)
}

func (c *Clock) Since(t time.Time) time.Duration {
	return c.Now().Sub(t)
}

func (c *Clock) NewTimer(d time.Duration) clock.Timer {
	fired := make(chan time.Time, 1)
	t := &timer{clock: c, fired: fired, fire: func() { fired <- c.Now() }}
	t.Reset(d)
	return t
}

func (c *Clock) AfterFunc(d time.Duration, f func()) clock.Timer {
	t := &timer{clock: c, fire: f}
	t.Reset(d)
	return t
}

// Advance moves the clock, and returns once the timers that are then due have had their effect.
func (c *Clock) Advance(d time.Duration) {
	// What is under way belongs to the time before.
	Settle()
	c.mu.Lock()
	c.ahead += d
	timers := slices.Collect(maps.Keys(c.pending))
	for _, t := range timers {
		t.real.Reset(time.Until(t.due) - c.ahead)
	}
	c.mu.Unlock()
	now := c.Now()
	for _, t := range timers {
		if !t.due.After(now) {
			t.expire()
		}
	}
	Settle()
}

type timer struct {
	clock *Clock
	fire  func()
	fired chan time.Time
	due   time.Time
	real  *time.Timer
}

func (t *timer) C() <-chan time.Time {
	return t.fired
}

func (t *timer) Reset(d time.Duration) bool {
	wasPending := t.Stop()
	c := t.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pending == nil {
		c.pending = map[*timer]struct{}{}
	}
	c.pending[t] = struct{}{}
	t.due = time.Now().Add(c.ahead + d)
	t.real = time.AfterFunc(d, t.expire)
	return wasPending
}

func (t *timer) Stop() bool {
	c := t.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	_, wasPending := c.pending[t]
	if wasPending {
		delete(c.pending, t)
		t.real.Stop()
	}
	return wasPending
}

func (t *timer) expire() {
	if t.Stop() {
		t.fire()
	}
}

var (
	busyState  = regexp.MustCompile(`^goroutine \d+ \[(running|runnable|syscall|sync\.\w*Mutex)`)
	layerFrame = regexp.MustCompile(`localhostproxy/internal/(ports|tcp|dial|probe|relay|udp|sock)\.`)
)

// Settle returns once the data path has nothing to do but wait. It looks more than once,
// because the runtime may have yet to hear of a socket that is ready.
func Settle() {
	deadline := time.Now().Add(Patience)
	for calm := 0; calm < 3 && time.Now().Before(deadline); {
		time.Sleep(200 * time.Microsecond)
		calm++
		// The first is the caller.
		for _, stack := range strings.Split(allStacks(), "\n\n")[1:] {
			if busyState.MatchString(stack) && layerFrame.MatchString(stack) {
				calm = 0
			}
		}
	}
}

func allStacks() string {
	for size := 64 << 10; ; size *= 4 {
		stacks := make([]byte, size)
		n := runtime.Stack(stacks, true)
		if n < size {
			return string(stacks[:n])
		}
	}
}

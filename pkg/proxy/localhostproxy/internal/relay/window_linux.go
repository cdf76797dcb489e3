package relay

import (
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// A connection wants nearMemory between peers under a millisecond apart. Further
	// apart it wants that for each millisecond, up to farMemory.
	nearMemory = 3840 << 10
	farMemory  = 36 << 20
	// smallUnsent is what a socket may have yet to send, unless its stream has been allowed more.
	smallUnsent = 16 << 10
	// smallBuffer is the least receive buffer. It must also hold a few segments, or the sender stalls.
	smallBuffer      = 32 << 10
	segmentsInBuffer = 3
	// A stream is quiet again after so many rounds of upkeep without a large batch.
	calmRounds = 5
)

// window bounds the memory of one direction: what its source has received, and what its
// destination has yet to send. A quiet direction holds next to nothing, and has no part in the
// budget. It turns busy with a large batch, or when its destination is full.
type window struct {
	claim share.Claim
	// allowed is 0 while it is quiet.
	allowed int
	// least and wanted are what its source's path needs at a crawl, and at full speed.
	least, wanted int
	// calm counts the rounds of upkeep since it was last seen to be busy.
	calm int
}

func (w *window) isBusy() bool {
	return w.allowed != 0
}

func (w *window) unsentLimit() int {
	if w.allowed <= w.least {
		return smallUnsent
	}
	return min(max((w.allowed-w.least)/3, smallUnsent), pipeSize)
}

func (w *window) receiveLimit() int {
	return w.allowed - w.unsentLimit()
}

// startSmall is for a Service that has spent its large buffers. On a slow node
// the sender would fill a quiet buffer before the first batch shows that it is busy.
func (s *side) startSmall() {
	s.window.setPath(sock.Path(s.FD))
	sock.CapReceiveBuffer(s.FD, s.window.least-smallUnsent)
}

// noteBusy follows each batch that is large, or has filled the destination.
func (c *Conn) noteBusy(from, to *side) {
	if !from.window.isBusy() {
		from.window.setPath(sock.Path(from.FD))
	}
	from.window.calm = 0
	c.fitWindow(from, to)
}

func (w *window) setPath(roundTrip time.Duration, segment int) {
	w.least = max(smallBuffer, segmentsInBuffer*segment) + smallUnsent
	milliseconds := max(float64(roundTrip)/float64(time.Millisecond), 1)
	w.wanted = int(min(nearMemory*milliseconds, farMemory))
}

// fitWindow asks the budget what a busy direction may hold now, and holds its sockets to that.
func (c *Conn) fitWindow(from, to *side) {
	w := &from.window
	// The direction that is busy first gets most of what the connection wants.
	wanted := min(max(w.wanted-to.window.allowed, w.wanted/8), w.wanted-w.wanted/8)
	allowed := c.relay.options.Memory.Allow(&w.claim, w.least, wanted)
	if allowed == w.allowed {
		sock.CapReceiveBuffer(from.FD, w.receiveLimit())
		return
	}
	w.allowed = allowed
	sock.ResizeReceiveBuffer(from.FD, w.receiveLimit())
	sock.LimitUnsent(to.FD, w.unsentLimit())
}

// reviewWindow tells the budget what a direction really holds, and gives back what it no longer needs.
func (c *Conn) reviewWindow(from, to *side) {
	w := &from.window
	if to.full {
		c.noteBusy(from, to)
	}
	if !w.isBusy() {
		return
	}
	held := sock.Held(from.FD, to.FD) + len(to.backlog)
	w.calm++
	if w.calm > calmRounds && held <= smallUnsent {
		c.relay.options.Memory.Release(&w.claim)
		w.allowed = 0
		c.capQuiet(from, to)
		return
	}
	c.relay.options.Memory.Hold(&w.claim, held)
	w.setPath(sock.Path(from.FD))
	c.fitWindow(from, to)
	if to.full && w.allowed == w.least {
		c.relay.observer.HeldBack(w.claim.Service)
	}
}

// capQuiet bounds a direction that is quiet.
func (c *Conn) capQuiet(from, to *side) {
	if !from.window.isBusy() {
		sock.CapReceiveBuffer(from.FD, sock.QuietBuffer)
		sock.LimitUnsent(to.FD, smallUnsent)
	}
}

func (c *Conn) releaseWindows() {
	for _, s := range [...]*side{&c.client, &c.endpoint} {
		if s.window.isBusy() {
			c.relay.options.Memory.Release(&s.window.claim)
		}
	}
}

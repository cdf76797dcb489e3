package relay

import (
	"bytes"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const bufferSize = 64 << 10

// buffers carry bytes within one batch, so a connection that waits holds none.
var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// forward passes on one batch of bytes, and reports whether there may be more.
func (c *Conn) forward(from, to *side) (more bool) {
	var p *pipe
	if from.splices.Load() > 0 {
		p = <-c.relay.pipes
		defer func() { c.relay.pipes <- p }()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.running {
		return false
	}
	events := from.poll()
	if events&unix.POLLIN != 0 && !from.drained && !to.full && !to.dead {
		before := to.sent
		more = c.move(from, to, events, p)
		if to.full || to.sent-before >= largeBatch {
			c.noteBusy(from, to)
		}
		c.resumeWhenRoom(from, to)
	}
	if to.sent >= tuneAfter {
		c.tune()
	}
	c.settle()
	return more && !to.full
}

// poll returns the socket's events, and notes a FIN or an error among them. The runtime
// does not say which event woke a goroutine, and a read tells neither of urgent data
// nor of what lies behind unread bytes.
func (s *side) poll() int16 {
	events := sock.Poll(s.FD, unix.POLLIN|unix.POLLPRI|unix.POLLRDHUP)
	if events&unix.POLLERR != 0 {
		if err := sock.TakeError(s.FD); err != nil {
			s.die(err)
		}
	} else if events&unix.POLLRDHUP != 0 && !s.dead {
		s.finished = true
	}
	return events
}

// move takes p to be nil unless the batch is likely to be large.
func (c *Conn) move(from, to *side, events int16, p *pipe) (more bool) {
	// Reads stop before an urgent byte, but not if it is their first.
	if events&unix.POLLPRI != 0 && sock.AtUrgentByte(from.FD) {
		return c.moveUrgentByte(from, to)
	}
	if p != nil && from.window.isBusy() && c.splice(from, to, p) {
		return true
	}
	// A quiet direction reads just enough to turn busy. After one large read the kernel may
	// grow the buffer tenfold, and the sender may fill it before the budget has been asked.
	size := largeBatch
	if from.window.isBusy() {
		size = min(bufferSize, from.window.unsentLimit())
	}
	n := c.copy(from, to, size)
	if n == size {
		from.splices.Store(smallSplices)
		return true
	}
	// A short read has emptied the socket, unless it stopped at an urgent byte or at the end.
	return n > 0 && events != unix.POLLIN
}

// copy returns how many bytes it has read, of size at most.
func (c *Conn) copy(from, to *side, size int) int {
	buffer := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	n, err := unix.Read(from.FD, buffer[:size])
	if sock.WouldBlock(err) {
		return 0
	}
	if n <= 0 {
		from.reachEnd(err)
		return 0
	}
	rest := c.write(to, buffer[:n])
	to.backlog = bytes.Clone(rest)
	return n
}

// reachEnd notes a read that has returned no byte, with its error or nil.
func (s *side) reachEnd(err error) {
	if err != nil {
		s.die(err)
	}
	s.drained = true
	s.finished = s.finished || !s.dead
}

// moveUrgentByte reports whether it has sent the next byte on, as urgent data.
func (c *Conn) moveUrgentByte(from, to *side) bool {
	// The byte stays unread until it has been sent, since a backlog would lose the mark.
	urgent := make([]byte, 1)
	n, _, err := unix.Recvfrom(from.FD, urgent, unix.MSG_PEEK)
	if sock.WouldBlock(err) {
		return false
	}
	if n <= 0 {
		from.reachEnd(err)
		return false
	}
	err = unix.Send(to.FD, urgent, unix.MSG_OOB)
	switch {
	case err == nil:
		_, _ = unix.Read(from.FD, urgent)
		c.count(to, 1)
	case sock.WouldBlock(err):
		to.full = true
	default:
		to.die(err)
	}
	return err == nil
}

// write sends what the socket will take, and returns the rest or nil.
func (c *Conn) write(to *side, data []byte) []byte {
	n, err := unix.Write(to.FD, data)
	if err != nil && !sock.WouldBlock(err) {
		to.die(err)
		return nil
	}
	n = max(n, 0)
	c.count(to, n)
	if n == len(data) {
		return nil
	}
	to.full = true
	return data[n:]
}

// writeBacklog is for a side that was full, and has room again.
func (c *Conn) writeBacklog(from, to *side) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.running {
		return
	}
	to.full = false
	if len(to.backlog) > 0 {
		to.backlog = c.write(to, to.backlog)
	}
	c.resumeWhenRoom(from, to)
}

func (c *Conn) count(to *side, bytes int) {
	to.sent += int64(bytes)
	c.relay.observer.Sent(to.direction, bytes)
}

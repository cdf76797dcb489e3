package relay

import (
	"os"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// pipeSize is the most that an unprivileged process may ask for by default.
	pipeSize = 1 << 20
	// maxPipes keeps a large node from spending its user's allowance of pipe buffers.
	maxPipes = 8
	// A stream is copied again after smallSplices batches in a row under largeBatch.
	largeBatch   = 16 << 10
	smallSplices = 4
)

// pipe carries one batch of a bulk stream, and is empty in between.
type pipe struct {
	out, in int
}

// sharedPipes returns those of the process, which last as long as it does. They also limit
// how many bulk streams are copied at once. That leaves a processor to notice small requests.
var sharedPipes = sync.OnceValues(func() (chan *pipe, error) {
	count := min(max(runtime.GOMAXPROCS(0)-1, 1), maxPipes)
	pipes := make(chan *pipe, count)
	for range count {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
			return nil, os.NewSyscallError("pipe2", err)
		}
		// A pipe that stays at its default size is only slower.
		_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, pipeSize)
		pipes <- &pipe{out: ends[0], in: ends[1]}
	}
	return pipes, nil
})

// splice moves one batch without copying it, and no more than there is room for.
// It returns false to leave the batch to copy, which can tell what "nothing" means.
func (c *Conn) splice(from, to *side, p *pipe) bool {
	room, err := sock.SendRoom(to.FD, from.window.unsentLimit())
	if err != nil {
		return false
	}
	if room == 0 {
		to.full = true
		return true
	}
	size, err := splice(from.FD, p.in, room)
	if err != nil && !sock.WouldBlock(err) {
		from.die(err)
	}
	if size <= 0 {
		return false
	}
	if size >= largeBatch {
		from.splices.Store(smallSplices)
	} else {
		from.splices.Add(-1)
	}
	c.emptyPipe(p, size, from, to)
	return true
}

// emptyPipe sends what the socket will take, and makes a backlog of the rest.
func (c *Conn) emptyPipe(p *pipe, size int, from, to *side) {
	// A splice that fails halfway swallows the error, and returns a short count.
	// So go on until there is an answer.
	for size > 0 {
		n, err := splice(p.out, to.FD, size)
		if err == nil {
			c.count(to, n)
			size -= n
			continue
		}
		to.full = true
		to.backlog = make([]byte, size)
		// Nothing else reads the pipe, so this returns all that is in it.
		_, _ = unix.Read(p.out, to.backlog)
		if !sock.WouldBlock(err) {
			// The EPIPE that follows a swallowed error says nothing of a FIN.
			to.die(unix.ECONNRESET)
			to.finished = sock.HasReceivedFIN(to.FD, from.sent+int64(len(from.backlog)))
		}
		return
	}
}

func splice(from, to, limit int) (int, error) {
	n, err := unix.Splice(from, nil, to, nil, limit, unix.SPLICE_F_NONBLOCK)
	return int(n), err
}

package relay

import (
	"errors"
	"io"
	"runtime"
	"testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

// takeAllPipes does what a crowd of bulk streams would, until giveBack is called.
func (f *fixture) takeAllPipes() (giveBack func()) {
	var taken []*pipe
	for range cap(f.pipes) {
		taken = append(taken, <-f.pipes)
	}
	return func() {
		for _, p := range taken {
			f.pipes <- p
		}
	}
}

func TestOnlyBulkStreamsWaitForAPipe(t *testing.T) {
	f := start(t)
	small, large := f.relayed(t), f.relayed(t)
	// The bytes gather, so that the first read fills its buffer.
	f.pause()
	nettest.Check(t, large[1].SetWriteBuffer(4*bufferSize))
	_, err := large[1].Write(make([]byte, 2*bufferSize))
	nettest.Check(t, err)
	for unacknowledged(t, large[1]) > bufferSize/2 {
		nettest.Settle()
	}
	giveBack := f.takeAllPipes()
	f.run(t, f.conn)
	for range 100 {
		pass(t, small, 64)
	}
	nettest.Settle()
	f.conn.mu.Lock()
	if sent := f.conn.client.sent; sent > bufferSize {
		t.Errorf("a bulk stream has passed %d bytes without a pipe", sent)
	}
	f.conn.mu.Unlock()
	giveBack()
	_, err = io.CopyN(io.Discard, large[0], 2*bufferSize)
	nettest.Check(t, err)

	// A connection that has calmed down needs none.
	for range 2 * smallSplices {
		pass(t, large, 64)
	}
	defer f.takeAllPipes()()
	pass(t, large, 64)
}

func TestSpliceThatMeetsAResetTellsWhetherAFINCameFirst(t *testing.T) {
	for _, finishFirst := range []bool{false, true} {
		f := start(t)
		ends := f.relayed(t)
		pass(t, ends, 100)
		f.pause()
		_, writeErr := ends[1].Write(make([]byte, largeBatch))
		_, wordsErr := ends[0].Write([]byte("last words"))
		nettest.Check(t, errors.Join(writeErr, wordsErr))
		if finishFirst {
			nettest.Check(t, ends[0].CloseWrite())
		}
		nettest.Check(t, errors.Join(ends[0].SetLinger(0), ends[0].Close()))

		c, p := f.conn, <-f.pipes
		for !c.client.dead {
			c.splice(&c.endpoint, &c.client, p)
			_, _ = ends[1].Write([]byte("more"))
		}
		f.pipes <- p
		if c.client.finished != finishFirst {
			t.Errorf("the client has sent a FIN: %t, and counts as finished: %t", finishFirst, c.client.finished)
		}
		c.Reset()
	}
}

func TestBulkStreamsLeaveAProcessorWithoutAPipe(t *testing.T) {
	pipes, err := sharedPipes()
	nettest.Check(t, err)
	if processors := runtime.GOMAXPROCS(0); cap(pipes) >= max(processors, 2) {
		t.Errorf("%d processors have %d pipes", processors, cap(pipes))
	}
}

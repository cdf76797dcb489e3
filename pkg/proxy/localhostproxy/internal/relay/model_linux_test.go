package relay

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

type action int

const (
	// write sends bytes, which the far side need not read yet.
	write action = iota
	// read takes some of what has been written to this side.
	read
	finish
	abort
)

type step struct {
	side   int
	action action
	bytes  int
}

func (s step) String() string {
	return fmt.Sprint([...]string{"client", "endpoint"}[s.side], [...]string{" writes ", " reads ", " finishes ", " aborts "}[s.action], s.bytes)
}

// unreadLimit is what a side may leave unread. That is more than the relay's
// socket to it takes, and no more than a direct connection holds.
const unreadLimit = 400 << 10

// script returns steps that end with an abort, or with a FIN from both sides.
func script(random *rand.Rand) []step {
	var steps []step
	var unread [2]int
	for finished := [2]bool{}; !finished[0] || !finished[1]; {
		s, size := step{side: random.IntN(2)}, 1+random.IntN([]int{100, 40 << 10, unreadLimit}[random.IntN(3)])
		switch dice := random.IntN(12); {
		case dice < 6 && !finished[s.side]:
			s.action, s.bytes = write, min(size, unreadLimit-unread[1-s.side])
			unread[1-s.side] += s.bytes
		case dice < 9:
			s.action, s.bytes = read, min(size, unread[s.side])
			unread[s.side] -= s.bytes
		case dice < 11 && !finished[s.side]:
			s.action, finished[s.side] = finish, true
		case dice == 11:
			s.action, finished = abort, [2]bool{true, true}
		default:
			continue
		}
		steps = append(steps, s)
	}
	return steps
}

// outcome is what one side makes of a connection.
type outcome struct {
	bytes int
	end   string
}

// play takes the steps, and then has each side that is left read to the end. It calls
// between after each step.
func play(t *testing.T, steps []step, ends [2]*net.TCPConn, between func()) (outcomes [2]outcome) {
	bytesOf := func(side int) io.Reader { return rand.NewChaCha8([32]byte{byte(side)}) }
	sources, wanted := [2]io.Reader{bytesOf(0), bytesOf(1)}, [2]io.Reader{bytesOf(1), bytesOf(0)}
	var written [2]int
	take := func(side, limit int) error {
		got := make([]byte, limit)
		n, err := io.ReadFull(ends[side], got)
		if want, _ := io.ReadAll(io.LimitReader(wanted[side], int64(n))); !bytes.Equal(got[:n], want) {
			t.Fatalf("side %d got wrong bytes after %d", side, outcomes[side].bytes)
		}
		outcomes[side].bytes += n
		return err
	}
	for _, end := range ends {
		nettest.Check(t, end.SetWriteBuffer(unreadLimit))
	}

	for _, s := range steps {
		switch end := ends[s.side]; s.action {
		case write:
			data, _ := io.ReadAll(io.LimitReader(sources[s.side], int64(s.bytes)))
			_, err := end.Write(data)
			nettest.Check(t, err)
			written[s.side] += s.bytes
		case read:
			nettest.Check(t, take(s.side, s.bytes))
		case finish:
			nettest.Check(t, end.CloseWrite())
		case abort:
			// An abort discards what has not left, and how much that is depends on the
			// buffers. So the far side reads, as little as it must, until all has.
			for far := 1 - s.side; unacknowledged(t, end) > 0; time.Sleep(100 * time.Microsecond) {
				nettest.Check(t, take(far, min(4<<10, written[s.side]-outcomes[far].bytes)))
			}
			nettest.Check(t, errors.Join(end.SetLinger(0), end.Close()))
			outcomes[s.side] = outcome{end: "aborted"}
		}
		between()
	}
	for side := range ends {
		if outcomes[side].end == "" {
			err := take(side, unreadLimit+1)
			if errors.Is(err, io.ErrUnexpectedEOF) {
				err = io.EOF
			} else if errors.Is(err, unix.ECONNRESET) {
				err = unix.ECONNRESET
			}
			outcomes[side].end = fmt.Sprint(err)
		}
	}
	return outcomes
}

func unacknowledged(t *testing.T, c *net.TCPConn) (queued int) {
	nettest.Control(t, c, func(fd int) (err error) {
		queued, err = sock.Unacknowledged(fd)
		return err
	})
	return queued
}

func TestConnectionEndsAsADirectOneDoes(t *testing.T) {
	compareWithDirect(t, func(_ *testing.T, f *fixture) *Conn { return f.conn })
}

// compareWithDirect pauses the connection at random moments, and carries on with the one that resume returns.
func compareWithDirect(t *testing.T, resume func(*testing.T, *fixture) *Conn) {
	f := start(t)
	for seed := range uint64(150) {
		steps := script(rand.New(rand.NewPCG(seed, 0)))
		passed := t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Log(steps)
			relayed := f.relayed(t)
			if seed%2 == 1 {
				f.makeBulk()
			}
			dice := rand.New(rand.NewPCG(seed, 1))
			perhapsPause := func() {
				if dice.Uint64N(3) >= seed%4 {
					return
				}
				// This lets the relay get anywhere in what the step has set off.
				time.Sleep(time.Duration(dice.IntN(300)) * time.Microsecond)
				if open := f.pause(); open {
					f.run(t, resume(t, f))
				}
			}
			want := play(t, steps, direct(t), func() {})
			if got := play(t, steps, relayed, perhapsPause); got != want {
				t.Errorf("the client and the endpoint got %v, and directly %v", got, want)
			}
			ending := nettest.Await(t, "the end", f.endings)
			if aborted := steps[len(steps)-1].action == abort; !aborted && !ending.Clean {
				t.Errorf("the ending is %+v", ending)
			}
		})
		if !passed {
			return
		}
	}
}

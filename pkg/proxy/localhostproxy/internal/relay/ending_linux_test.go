package relay

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func (f *fixture) wantStillOpenAfter(t *testing.T, d time.Duration) {
	t.Helper()
	f.clock.Advance(d)
	if len(f.endings) > 0 {
		t.Fatalf("the connection ended early: %+v", <-f.endings)
	}
}

func TestHalfClosedConnectionHasNoTimeout(t *testing.T) {
	f := start(t)
	for asker := range 2 {
		ends := f.relayed(t)
		nettest.Check(t, ends[asker].CloseWrite())
		_, err := io.ReadAll(ends[1-asker])
		nettest.Check(t, err)
		f.wantStillOpenAfter(t, nettest.Never)

		_, err = io.WriteString(ends[1-asker], "late")
		nettest.Check(t, errors.Join(err, ends[1-asker].Close()))
		if reply, err := io.ReadAll(ends[asker]); string(reply) != "late" || err != nil {
			t.Errorf("the reply is %q, %v", reply, err)
		}
		if e := nettest.Await(t, "the end", f.endings); !e.Clean || e.ToClient+e.ToEndpoint != 4 {
			t.Errorf("the ending is %+v", e)
		}
	}
}

// abandon has the endpoint send bytes that the client does not acknowledge, and abort.
func (f *fixture) abandon(t *testing.T, finishFirst bool) (client *net.TCPConn) {
	ends := f.relayed(t)
	nettest.Mute(t, ends[0])
	_, err := ends[1].Write(make([]byte, 1000))
	if finishFirst {
		err = errors.Join(err, ends[1].CloseWrite())
	}
	for nettest.Check(t, err); unacknowledged(t, ends[1]) > 0; {
		time.Sleep(time.Millisecond)
	}
	nettest.Check(t, errors.Join(ends[1].SetLinger(0), ends[1].Close()))
	for flushing := false; !flushing; time.Sleep(time.Millisecond) {
		f.conn.mu.Lock()
		flushing = f.conn.flush != nil
		f.conn.mu.Unlock()
	}
	return ends[0]
}

func TestResetWaitsForAReaderOnlyForTheGrace(t *testing.T) {
	f := start(t)
	f.abandon(t, false)
	f.wantStillOpenAfter(t, resetGrace/2)
	f.clock.Advance(resetGrace / 2)
	if e := nettest.Await(t, "the end", f.endings); e.Clean {
		t.Errorf("the ending is %+v", e)
	}
}

func TestBytesBeforeAFINWaitLongerAndThenAreLeftToTheKernel(t *testing.T) {
	f := start(t)
	client := f.abandon(t, true)
	f.wantStillOpenAfter(t, stallTimeout/2)
	f.clock.Advance(stallTimeout / 2)
	nettest.Await(t, "the end", f.endings)
	nettest.Unmute(t, client)
	if got, err := io.ReadAll(client); len(got) != 1000 || err != nil {
		t.Errorf("the client got %d bytes and %v", len(got), err)
	}
}

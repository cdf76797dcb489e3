package relay

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

func TestMain(m *testing.M) { nettest.Main(m) }

// fixture is a Relay whose timeouts pass only if the test moves the clock.
type fixture struct {
	*Relay
	clock   nettest.Clock
	endings chan *Ending

	// conn is the last that was made. pause ends its Run, and reports whether it is still open.
	conn  *Conn
	pause func() (open bool)
}

const resetGrace, stallTimeout = time.Hour, 10 * time.Hour

func (f *fixture) HeldBack(link.Service)    {}
func (f *fixture) Sent(link.Direction, int) {}

func start(t *testing.T) *fixture {
	nettest.RequireNamespace(t)
	f := &fixture{endings: make(chan *Ending, 2)}
	options := Options{ResetGrace: resetGrace, StallTimeout: stallTimeout, Memory: share.NewBudget(1 << 30)}
	options.KeepAlive = sock.KeepAlive{Idle: time.Hour, Interval: time.Hour, Probes: 1}
	var err error
	f.Relay, err = New(options, &f.clock, f)
	nettest.Check(t, err)
	return f
}

// direct returns the two ends of a connection. Neither takes more than a few
// hundred kilobytes unread, so that a reader who waits holds the writer back.
func direct(t *testing.T) [2]*net.TCPConn {
	addr, listener, _ := nettest.Listen(t)
	nettest.Control(t, listener, func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 128<<10) })
	near := nettest.Dial(t, "tcp", addr).(*net.TCPConn)
	far, err := listener.AcceptTCP()
	nettest.Check(t, err)
	t.Cleanup(func() { _ = far.Close() })
	nettest.Check(t, errors.Join(near.SetReadBuffer(128<<10), far.SetDeadline(time.Now().Add(nettest.Patience))))
	return [2]*net.TCPConn{near, far}
}

// relayed returns a client and an endpoint with a Conn between them.
func (f *fixture) relayed(t *testing.T) [2]*net.TCPConn {
	var ends [2]*net.TCPConn
	var inner [2]*sock.Conn
	for i := range ends {
		pair := direct(t)
		nettest.Check(t, errors.Join(pair[1].SetLinger(0), pair[1].SetWriteBuffer(64<<10)))
		ends[i], inner[i] = pair[0], sock.NewConn(pair[1])
	}
	f.run(t, f.Join(link.Service{}, inner[0], inner[1], nil))
	return ends
}

func (f *fixture) run(t *testing.T, c *Conn) {
	ctx, cancel := context.WithCancel(t.Context())
	open := make(chan bool, 1)
	go func() {
		ending := c.Run(ctx)
		if ending != nil {
			f.endings <- ending
		}
		open <- ending == nil
	}()
	f.conn = c
	f.pause = sync.OnceValue(func() bool {
		cancel()
		return <-open
	})
}

// pass sends some bytes to the client, in one write.
func pass(t *testing.T, ends [2]*net.TCPConn, bytes int) {
	t.Helper()
	data := make([]byte, bytes)
	_, writeErr := ends[1].Write(data)
	_, readErr := io.ReadFull(ends[0], data)
	nettest.Check(t, errors.Join(writeErr, readErr))
}

// makeBulk has the next few batches of the last connection spliced, in both directions.
func (f *fixture) makeBulk() {
	f.conn.client.splices.Store(smallSplices)
	f.conn.endpoint.splices.Store(smallSplices)
}

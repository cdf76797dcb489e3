package relay

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// Options are the limits of a connection.
type Options struct {
	// ResetGrace is how long the bytes received before a reset may take to
	// reach the other side.
	ResetGrace time.Duration
	// StallTimeout is how long a reader may take no byte at all once the
	// writer has closed cleanly and is gone.
	StallTimeout time.Duration
	// GoneTimeout is how long an endpoint that has left its Service may be silent.
	GoneTimeout time.Duration
	KeepAlive   sock.KeepAlive
	// Memory is shared with all other streams of the process.
	Memory *share.Budget
}

// Observer is called from many goroutines.
type Observer interface {
	Sent(to link.Direction, bytes int)
	// HeldBack is told each second of a stream that is stalled, and has small buffers for lack of memory.
	HeldBack(link.Service)
}

// Relay is what connections have in common.
type Relay struct {
	options  Options
	clock    clock.WithDelayedExecution
	observer Observer
	pipes    chan *pipe
}

// New fails only if the process has no descriptors for its pipes.
func New(options Options, clock clock.WithDelayedExecution, observer Observer) (*Relay, error) {
	pipes, err := sharedPipes()
	return &Relay{options: options, clock: clock, observer: observer, pipes: pipes}, err
}

// Conn is a connection between a client and an endpoint.
type Conn struct {
	relay *Relay
	// tasks has the goroutines that Run waits for.
	tasks sync.WaitGroup

	// mu guards the fields below, and is held for every call on the sockets but the
	// waits. The kernel reports a socket's error once, to whichever call comes first,
	// and later reads return a plain end of file. So no read may come between a call
	// that fails and the note of that.
	mu               sync.Mutex
	client, endpoint side
	// running is set from the start of Run until it is to return.
	running bool
	// ending is set once the connection's time has come.
	ending *Ending
	// tuned is set once the sockets have their keep-alive and their bounds.
	tuned bool
	// flush is set once one side is dead, and silence while the endpoint is not in its Service.
	flush   *flush
	silence *silence
}

// side is one of a connection's two sockets.
type side struct {
	*sock.Conn
	// direction is that of the bytes that go to it.
	direction link.Direction

	// finished is set once its FIN has come, though bytes may be unread before it.
	finished bool
	// drained is set once every byte that it will ever deliver has been read.
	drained bool
	// dead is set once it has been reset or has timed out. What it had received
	// until then can still be read.
	dead bool
	// splices is how many more of its batches are spliced, unless a large one comes first.
	// It may be read without the lock.
	splices atomic.Int32
	// window bounds the bytes that have come from it.
	window window

	// full is set while it takes no more. The other side is not read meanwhile.
	full bool
	// shut is set once it has been sent a FIN, and shutFirst if that was before its own.
	shut, shutFirst bool
	// backlog has the bytes that were read for it, but did not fit.
	backlog []byte
	sent    int64
}

// die notes a socket's error. Every call that fails must end up here.
func (s *side) die(err error) {
	// A reset that follows a FIN is reported as EPIPE.
	if !s.dead && errors.Is(err, unix.EPIPE) {
		s.finished = true
	}
	s.dead = true
	s.full = false
	s.backlog = nil
}

// Join takes over two sockets. Each must reset its peer if the process dies, as those
// from package sock do. endpointErr is an error that has been taken from endpoint, or nil.
func (r *Relay) Join(service link.Service, client, endpoint *sock.Conn, endpointErr error) *Conn {
	c := &Conn{
		relay:    r,
		client:   side{Conn: client, direction: link.ToClient},
		endpoint: side{Conn: endpoint, direction: link.ToEndpoint},
	}
	c.client.window.claim.Service = service
	c.endpoint.window.claim.Service = service
	if !r.options.Memory.HasLargeBuffers(service) {
		c.client.startSmall()
		c.endpoint.startSmall()
	}
	if endpointErr != nil {
		c.endpoint.die(endpointErr)
	}
	return c
}

// Run relays until the connection ends, closes its sockets, and says how it ended.
// If ctx is done first, it returns nil and leaves the sockets open, for another Run
// or for Reset.
func (c *Conn) Run(ctx context.Context) *Ending {
	c.start()
	forget := context.AfterFunc(ctx, c.pause)
	c.watch(&c.client, &c.endpoint)
	c.tasks.Wait()
	forget()
	if c.ending != nil {
		c.close()
	}
	return c.ending
}

func (c *Conn) start() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running = true
	c.client.Resume()
	c.endpoint.Resume()
	c.tasks.Go(func() { c.watch(&c.endpoint, &c.client) })
	// An earlier Run may have left either side full.
	c.resumeWhenRoom(&c.client, &c.endpoint)
	c.resumeWhenRoom(&c.endpoint, &c.client)
}

func (c *Conn) pause() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stop()
}

// stop has Run's goroutines return. None of them touches a socket after this.
func (c *Conn) stop() {
	c.running = false
	c.client.Interrupt()
	c.endpoint.Interrupt()
	if c.flush != nil {
		c.flush.cancelLook()
	}
}

// watch passes on what comes from one side, until the Conn stops.
func (c *Conn) watch(from, to *side) {
	_ = from.AwaitReadable(func(uintptr) bool {
		for c.forward(from, to) {
		}
		return false
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	// Unless the wait was interrupted, the runtime cannot poll the socket.
	if c.running {
		c.end(false)
	}
}

// resumeWhenRoom has the bytes for a side that is full passed on once it has room.
func (c *Conn) resumeWhenRoom(from, to *side) {
	if to.full {
		c.tasks.Go(func() { c.awaitRoom(from, to) })
	}
}

func (c *Conn) awaitRoom(from, to *side) {
	if err := to.AwaitWritable(); err != nil {
		return
	}
	c.writeBacklog(from, to)
	for c.forward(from, to) {
	}
}

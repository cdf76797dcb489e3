package udp

import (
	"context"
	"sync"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

const (
	// batchSize is how many datagrams a reader takes before it sees whether it should stop.
	batchSize = 64
	// pollPause is how long a reader rests when the runtime will not wait for its socket.
	pollPause = 10 * time.Millisecond
)

// datagrams are held only while a queue is being read, so an idle socket holds none.
var datagrams = sync.Pool{New: func() any { return new(sock.Datagram) }}

// reader takes the datagrams of a port or of a flow, on a goroutine between start and stop.
type reader struct {
	conn   *sock.Conn
	config *Config
	// handle gets each datagram, or nil and the error that came in its place.
	handle func(*sock.Datagram, error)
	stop   func()
	// receiving is held from a read until its error has been handled. The kernel reports that only once.
	receiving sync.Mutex

	// drops is the kernel's count of the datagrams that did not fit the queue, as of dropsRead.
	drops     uint32
	dropsRead time.Time
}

func (r *reader) init(config *Config, conn *sock.Conn, handle func(*sock.Datagram, error)) {
	r.config, r.conn, r.handle = config, conn, handle
	r.stop = func() {}
	// What the socket dropped earlier has been counted, or was never ours to pass on.
	r.drops, _ = conn.Drops()
	r.dropsRead = config.Clock.Now()
}

func (r *reader) start() {
	r.stop = r.conn.Go(r.readAll)
}

func (r *reader) readAll(ctx context.Context) {
	for ctx.Err() == nil {
		err := r.conn.AwaitReadable(func(uintptr) bool { return r.readQueued(batchSize) == batchSize })
		if err != nil && ctx.Err() == nil {
			// The runtime refuses a socket that has an error and no room, until its next event.
			time.Sleep(pollPause)
		}
	}
}

// readQueued handles the queue until it is empty, or limit times, and returns how often.
func (r *reader) readQueued(limit int) (count int) {
	datagram := datagrams.Get().(*sock.Datagram)
	defer datagrams.Put(datagram)
	for ; count < limit; count++ {
		err := r.receive(datagram)
		if sock.WouldBlock(err) {
			break
		}
		if err == nil {
			r.handle(datagram, nil)
		}
	}
	r.countDrops(count)
	return count
}

func (r *reader) receive(datagram *sock.Datagram) error {
	r.receiving.Lock()
	defer r.receiving.Unlock()
	err := r.conn.Receive(datagram)
	if err != nil && !sock.WouldBlock(err) {
		r.handle(nil, err)
	}
	return err
}

// countDrops reads the count after a burst, which is when it moves, and otherwise
// once a second at most.
func (r *reader) countDrops(burst int) {
	now := r.config.Clock.Now()
	if burst <= 1 && now.Sub(r.dropsRead) < time.Second {
		return
	}
	drops, err := r.conn.Drops()
	if err != nil {
		return
	}
	r.config.Observer.Dropped(QueueFull, int(drops-r.drops))
	r.drops, r.dropsRead = drops, now
}

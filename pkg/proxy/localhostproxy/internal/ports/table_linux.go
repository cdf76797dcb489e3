package ports

import (
	"errors"
	"sync"
	"time"

	"k8s.io/utils/clock"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/probe"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/share"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/tcp"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/udp"
)

// sealTime is how long a handshake that is under way on loopback may take to finish.
const sealTime = 2 * time.Millisecond

// descriptors belong to the process, so all its Tables count them together.
var descriptors share.Ledger

// Observers are told what happens.
type Observers struct {
	Ports Observer
	TCP   tcp.Observer
	// UDP may be nil if no Plan has a UDP socket.
	UDP udp.Observer
}

// server is the layer below, for one protocol.
type server interface {
	Serve(*sock.Port, *pool.Pool)
	Withdraw(*sock.Port)
}

// Table is the data path of one IP family.
type Table struct {
	options  Options
	observer Observer
	tcp      *tcp.Server
	udp      *udp.Server
	prober   *probe.Prober
	// background has the goroutines that probe and review.
	background sync.WaitGroup

	// changing is held for each change to a port or a server, and guards the fields down to mu.
	// No client's goroutine takes it.
	changing sync.Mutex
	// retry is nil unless another try to bind is due.
	retry   clock.Timer
	mirrors map[*pool.Pool]*mirror

	// mu lets clients read the fields below, and each port's State and Cause. Writers hold both locks.
	mu    sync.RWMutex
	ports map[link.Socket]*port
	// pools has one for each Service port of the last plan.
	pools map[link.Service]*pool.Pool
}

// New returns a Table that has no port and no goroutine yet.
func New(options Options, observers Observers) (*Table, error) {
	t := &Table{options: options, observer: observers.Ports, ports: map[link.Socket]*port{}}
	t.mirrors = map[*pool.Pool]*mirror{}
	t.prober = &probe.Prober{Patience: options.ProbePatience, Clock: options.Clock, IsOwn: t.Holds}
	t.udp = udp.New(udp.Config{
		Options:     options.UDP,
		Clock:       options.Clock,
		Filter:      options.Filter,
		Observer:    observers.UDP,
		Descriptors: &descriptors,
		IsOwn:       t.Holds,
	})
	var err error
	t.tcp, err = tcp.New(tcp.Config{
		Dial:        options.Dial,
		Relay:       options.Relay,
		Clock:       options.Clock,
		Filter:      options.Filter,
		Observer:    observers.TCP,
		Descriptors: &descriptors,
		Owner:       t,
	})
	if err != nil {
		return nil, err
	}
	return t, nil
}

func (t *Table) serverOf(p *port) server {
	if p.Socket.Protocol == link.UDP {
		return t.udp
	}
	return t.tcp
}

// Apply returns once the sockets match the plan.
func (t *Table) Apply(plan Plan) {
	pools := make(map[link.Service]*pool.Pool, len(plan))
	for _, to := range plan {
		pools[to.Pool.Service] = to.Pool
	}
	t.changing.Lock()
	defer t.changing.Unlock()
	t.mu.Lock()
	t.pools = pools
	t.mu.Unlock()

	// Close first, to free descriptors for the new ports.
	for socket, p := range t.ports {
		if _, wanted := plan[socket]; !wanted {
			t.remove(p)
		}
	}
	for socket, to := range plan {
		p := t.ports[socket]
		if p == nil {
			t.add(socket, to)
		} else if p.target != to {
			t.retarget(p, to)
		}
	}
	t.startProbes()
}

// Bound returns the sockets that are bound now.
func (t *Table) Bound() []link.Socket {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var bound []link.Socket
	for socket, p := range t.ports {
		if p.State.Bound() {
			bound = append(bound, socket)
		}
	}
	return bound
}

// Holds reports whether a socket is bound now.
func (t *Table) Holds(socket link.Socket) bool {
	t.mu.RLock()
	defer t.mu.RUnlock()
	p := t.ports[socket]
	return p != nil && p.State.Bound()
}

// Lists reports whether the endpoint of l is in its Service.
func (t *Table) Lists(l link.Link) bool {
	t.mu.RLock()
	endpoints := t.pools[l.Service]
	t.mu.RUnlock()
	return endpoints != nil && endpoints.Lists(l.Endpoint)
}

// Destroyed has a port bound anew. It returns at once, because a change may be waiting for the caller.
func (t *Table) Destroyed(bound *sock.Port) {
	go func() {
		t.changing.Lock()
		defer t.changing.Unlock()
		p := t.ports[bound.Socket]
		if p != nil && p.bound == bound {
			t.unbind(p)
			t.fail(p, errors.New("the socket was destroyed from outside"))
		}
	}()
}

// Drain returns how many TCP connections are open, and a channel that is closed
// once those have ended.
func (t *Table) Drain() (open int, ended <-chan struct{}) {
	return t.tcp.Drain()
}

// Release closes every port. A TCP client that comes meanwhile is served or refused.
func (t *Table) Release() {
	t.changing.Lock()
	defer t.changing.Unlock()
	for _, p := range t.ports {
		if p.State.listens() && p.Socket.Protocol == link.TCP {
			p.bound.Seal()
		}
	}
	time.Sleep(sealTime)
	for _, p := range t.ports {
		t.remove(p)
	}
	if t.retry != nil {
		t.retry.Stop()
		t.retry = nil
	}
}

// Pause ends every goroutine, and leaves each socket as it is. Changes wait until Resume.
func (t *Table) Pause() {
	t.changing.Lock()
	t.tcp.Pause()
	t.udp.Pause()
}

// Resume undoes Pause.
func (t *Table) Resume() {
	t.tcp.Resume()
	t.udp.Resume()
	t.changing.Unlock()
}

// Stop follows Release. It frees all that is left, and returns the connections that it had to reset.
func (t *Table) Stop() (reset []link.Link) {
	defer t.background.Wait()
	t.Pause()
	defer t.Resume()
	t.udp.Close()
	return t.tcp.Close()
}

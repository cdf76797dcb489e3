package ports

import (
	"errors"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
)

// State is what a port's clients meet.
type State uint8

const (
	// Closed comes before the first attempt to bind, and after removal.
	Closed State = iota
	// Unbound means that binding failed, and is being retried.
	Unbound
	// Empty means that the port is ours but has no endpoint, and so refuses.
	Empty
	// Refusing means that the port refuses because every endpoint does.
	Refusing
	// Holding means that the port drops SYNs because its endpoints are silent.
	Holding
	// Accepting means that the port takes clients.
	Accepting
)

// Bound reports whether a port in this state has a socket.
func (s State) Bound() bool {
	return s != Closed && s != Unbound
}

// listens is true of the states in which a socket is served. One that holds may still have clients in its queue.
func (s State) listens() bool {
	return s == Holding || s == Accepting
}

// String is for the log, where operators know a port that accepts as "serving".
func (s State) String() string {
	return [...]string{
		Closed:    "closed",
		Unbound:   "unbound",
		Empty:     "refusing",
		Refusing:  "refusing like its endpoints",
		Holding:   "holding SYNs back",
		Accepting: "serving",
	}[s]
}

// Port is a socket that should be open.
type Port struct {
	Socket  link.Socket
	Service link.Service
	UID     string
	State   State
	// Cause is why it is Unbound, Refusing or Holding.
	Cause error
}

// Observer is told what happens to ports, one thing at a time.
type Observer interface {
	StateChanged(p Port, from State)
	// Moved is told of a port that now leads to another Service.
	Moved(Port)
	// BindFailed is told of every try.
	BindFailed(Port)
	// Overdue is told of the ports that have stayed Unbound for the grace, once for
	// each Service.
	Overdue([]Port)
}

type port struct {
	Port
	target Target
	// bound is nil while the port has no socket.
	bound *sock.Port
	// listening is what the socket is set to do, and served is set while a server has it.
	listening, served bool
	// holding is set while the socket drops SYNs.
	holding bool
	// stopAwaiting is nil unless a goroutine waits for the moment when a UDP port can refuse.
	stopAwaiting func()
	// changes counts those of its State.
	changes uint64
	// due is when an unbound port is overdue. It is zero once that has been told.
	due time.Time
}

func (t *Table) add(socket link.Socket, to Target) {
	p := &port{Port: Port{Socket: socket, Service: to.Pool.Service, UID: to.UID}, target: to}
	t.mu.Lock()
	t.ports[socket] = p
	t.mu.Unlock()
	t.bind(p)
}

// retarget keeps the socket, so that no other program can slip in.
func (t *Table) retarget(p *port, to Target) {
	moved := p.target.Pool != to.Pool || p.UID != to.UID
	if p.bound != nil {
		t.withdraw(p)
		t.stopMirroring(p)
	}
	p.target = to
	p.Service = to.Pool.Service
	p.UID = to.UID
	if moved {
		t.observer.Moved(p.Port)
	}
	if p.State.Bound() {
		t.startMirroring(p)
		t.follow(p)
	} else if moved && p.due.IsZero() {
		// The new Service has not been told that its port is taken.
		p.due = t.options.Clock.Now()
	}
}

func (t *Table) remove(p *port) {
	if p.bound != nil {
		t.unbind(p)
	}
	t.setState(p, Closed, nil)
	t.mu.Lock()
	delete(t.ports, p.Socket)
	t.mu.Unlock()
}

func (t *Table) bind(p *port) {
	bound, err := sock.Bind(p.Socket, t.options.Filter)
	if err != nil {
		t.fail(p, err)
		return
	}
	t.adopt(p, bound, true)
}

// adopt gives a port its socket.
func (t *Table) adopt(p *port, bound *sock.Port, listening bool) {
	p.bound = bound
	p.listening = listening
	p.holding = false
	t.startMirroring(p)
	t.follow(p)
}

// follow makes a port that has a socket do what its target asks for.
func (t *Table) follow(p *port) {
	state, cause := p.wanted()
	if err := t.setSocket(p, state); err != nil {
		t.unbind(p)
		t.fail(p, err)
		return
	}
	// The state comes first, so that not even the first client is sent back to this port.
	t.setState(p, state, cause)
	if state.listens() && !p.served {
		p.served = true
		t.serverOf(p).Serve(p.bound, p.target.Pool)
	}
}

// wanted returns the state that a port's target asks for, and its cause.
func (p *port) wanted() (State, error) {
	if !p.target.HasEndpoints {
		return Empty, nil
	}
	switch p.target.Pool.Condition().Verdict {
	case pool.Refused:
		return Refusing, p.target.Pool.Cause()
	case pool.Silent:
		return Holding, p.target.Pool.Cause()
	}
	return Accepting, nil
}

func (t *Table) setSocket(p *port, state State) error {
	if !state.listens() {
		t.withdraw(p)
		p.listening = false
		return p.refuse()
	}
	if err := p.hold(state == Holding); err != nil {
		return err
	}
	if p.listening {
		return nil
	}
	p.listening = true
	return p.bound.Reopen()
}

func (p *port) refuse() error {
	err := p.bound.Refuse()
	if errors.Is(err, sock.ErrUnassigned) {
		p.awaitAddress()
		return nil
	}
	return err
}

// withdraw ends whatever uses the port's socket.
func (t *Table) withdraw(p *port) {
	t.serverOf(p).Withdraw(p.bound)
	p.served = false
	p.stopAwaitingAddress()
}

func (t *Table) unbind(p *port) {
	t.withdraw(p)
	t.stopMirroring(p)
	p.bound.Unbind()
	p.bound = nil
}

func (t *Table) setState(p *port, state State, cause error) {
	from := p.State
	t.mu.Lock()
	p.State, p.Cause = state, cause
	t.mu.Unlock()
	if from != state {
		p.changes++
		t.observer.StateChanged(p.Port, from)
	}
}

package ports

import "time"

// Tries to bind are further apart with more unbound ports, to keep them cheap, but
// well under a second.
const (
	minRetryDelay     = 50 * time.Millisecond
	retryDelayPerPort = 200 * time.Microsecond
	maxRetryDelay     = 600 * time.Millisecond
)

// fail notes that the port has no socket, and has it retried.
func (t *Table) fail(p *port, cause error) {
	if p.State != Unbound {
		p.due = t.options.Clock.Now().Add(t.options.BindGrace)
	}
	t.setState(p, Unbound, cause)
	t.observer.BindFailed(p.Port)
	if t.retry == nil {
		t.scheduleRetry(1)
	}
}

func (t *Table) scheduleRetry(unbound int) {
	delay := min(minRetryDelay+time.Duration(unbound)*retryDelayPerPort, maxRetryDelay)
	t.retry = t.options.Clock.AfterFunc(delay, t.retryBinds)
}

func (t *Table) retryBinds() {
	t.changing.Lock()
	defer t.changing.Unlock()
	now := t.options.Clock.Now()
	var overdue []Port
	unbound := 0
	for _, p := range t.ports {
		if p.State == Unbound {
			t.bind(p)
		}
		if p.State != Unbound {
			continue
		}
		unbound++
		if !p.due.IsZero() && !now.Before(p.due) {
			overdue = append(overdue, p.Port)
			p.due = time.Time{}
		}
	}
	t.startProbes()
	if len(overdue) > 0 {
		t.observer.Overdue(overdue)
	}
	t.retry = nil
	if unbound > 0 {
		t.scheduleRetry(unbound)
	}
}

package localhostproxy

import "sync"

// census counts open TCP connections, so that a shutdown can wait for those
// that were open when it began.
type census struct {
	// mu guards the fields below.
	mu          sync.Mutex
	early, late int
	// drained is nil until the shutdown, and closed once early is 0.
	drained chan struct{}
}

// enter counts a connection. The result must be passed to leave.
func (c *census) enter() (late bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if late = c.drained != nil; late {
		c.late++
	} else {
		c.early++
	}
	return late
}

func (c *census) leave(late bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if late {
		c.late--
	} else if c.early--; c.early == 0 && c.drained != nil {
		close(c.drained)
	}
}

func (c *census) open() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.early + c.late
}

// drain returns a channel that is closed once the connections that were open
// at its first call have ended.
func (c *census) drain() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.drained == nil {
		if c.drained = make(chan struct{}); c.early == 0 {
			close(c.drained)
		}
	}
	return c.drained
}

package redirect

import (
	"encoding/json"
)

// Routes describes those that the hook has, for a successor's Inherit. It is empty if there are none.
func (r *Redirector) Routes() []byte {
	// Run may have ended before it had seen the last sync.
	r.follow()
	r.mu.Lock()
	defer r.mu.Unlock()
	var routes []route
	for _, t := range r.targets {
		if t.isRouted() {
			routes = append(routes, t.installed)
		}
	}
	if len(routes) == 0 {
		return nil
	}
	// Addresses and numbers cannot fail to encode.
	data, _ := json.Marshal(routes)
	return data
}

// Inherit installs those of a predecessor's Routes that lead where this process would have
// them lead, though it does not hold their ports yet. Call settle when the hand-over has
// ended, in whatever way. That removes the routes of the ports that have not come.
func (r *Redirector) Inherit(data []byte) (settle func()) {
	var routes []route
	if err := json.Unmarshal(data, &routes); err != nil {
		r.logger.Error(err, "Cannot read the predecessor's routes, so each port is relayed until it has been checked")
		return func() {}
	}
	r.follow()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, inherited := range routes {
		t := r.targets[inherited.Socket]
		if t == nil || t.route.ClusterIP != inherited.ClusterIP {
			continue
		}
		if !t.answers && r.trustsPredecessor() {
			t.route = inherited
			t.answers, t.inherited, t.dissent = true, true, 0
		}
		t.promised = true
		r.apply(t)
	}
	return r.settle
}

func (r *Redirector) settle() {
	r.follow()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, t := range r.targets {
		t.promised = false
		r.apply(t)
	}
}

// trustsPredecessor is false if what worked through its hook may not through ours, which
// runs after every hook that was attached between the two.
func (r *Redirector) trustsPredecessor() bool {
	return r.proven || !r.blamed
}

// reviewInherited does not leave routes that are no longer trusted to wait for their checks.
func (r *Redirector) reviewInherited() {
	if r.trustsPredecessor() {
		return
	}
	for _, t := range r.targets {
		if t.inherited {
			t.answers, t.inherited, t.dissent = false, false, 0
			r.apply(t)
		}
	}
}

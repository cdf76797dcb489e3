package handover

import (
	"bytes"
	"errors"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// diary is one side's Redirect and Proxy. It notes the calls that matter.
type diary struct {
	stub
	noRedirect
	calls     chan<- string
	inherited []byte
	fault     error
}

func (d *diary) Inherit(routes []byte) func() {
	d.inherited = routes
	d.calls <- "inherit"
	return func() { d.calls <- "settle" }
}

func (d *diary) Prepare(localhostproxy.Snapshot) (func(bool), error) {
	return func(bool) { d.calls <- "take over" }, d.fault
}

func TestRoutesChangeHooksBeforeTheSocketsChangeHands(t *testing.T) {
	routes := bytes.Repeat([]byte("route"), chunkSize)
	for fault, want := range map[error][]string{
		nil:                    {"inherit", "withdraw", "take over", "settle"},
		errors.New("bad data"): {"inherit", "withdraw", "settle"},
	} {
		ends, calls, took := socketPair(t), make(chan string, 10), make(chan error)
		next := &diary{calls: calls, fault: fault}
		go func() {
			_, err := take(ends[1], []Proxy{next}, alwaysCurrent, next)
			took <- err
		}()
		old := &stub{localhostproxy.Snapshot{Data: []byte("{}")}}
		_, err := give(ends[0], []Proxy{old}, bequest{routes, func() { calls <- "withdraw" }})
		if err := errors.Join(err, <-took); (err == nil) != (fault == nil) {
			t.Errorf("with the fault %v, the error is %v", fault, err)
		}
		close(calls)
		var got []string
		for call := range calls {
			got = append(got, call)
		}
		if !cmp.Equal(got, want) || !bytes.Equal(next.inherited, routes) {
			t.Errorf("the calls were %q, and %d of %d bytes came", got, len(next.inherited), len(routes))
		}
	}
}

func TestSuccessorThatKnowsNoRoutesIsSentNone(t *testing.T) {
	_, _, successor := recorded(t)
	w := &tape{unplayed: successor[1:]}
	_, err := give(w, []Proxy{&stub{}}, bequest{[]byte("routes"), func() { t.Error("the routes were withdrawn") }})
	if err != nil || len(w.sent) != 1 {
		t.Errorf("it failed with %v, and sent %q", err, w.sent)
	}
}

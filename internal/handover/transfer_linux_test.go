package handover

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// steps counts a side's messages: the offer, its answer, data, descriptors and the last answer.
const steps = 5

// interrupted calls halt before one of its messages, and fails if that does.
type interrupted struct {
	wire
	before int
	halt   func() error
}

func (w *interrupted) step() error {
	if w.before--; w.before == -1 {
		return w.halt()
	}
	return nil
}

func (w *interrupted) send(message []byte, descriptors []int) error {
	if err := w.step(); err != nil {
		return err
	}
	return w.wire.send(message, descriptors)
}

func (w *interrupted) receive(maxBytes, maxDescriptors int) ([]byte, []int, error) {
	if err := w.step(); err != nil {
		return nil, nil, err
	}
	return w.wire.receive(maxBytes, maxDescriptors)
}

// side runs give or take, and closes its socket after that as a Peer does.
func side(transfer func(wire, []Proxy) (int, error), s socket, w wire, proxy *localhostproxy.Addon) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := transfer(w, []Proxy{proxy})
		_ = s.Close()
		result <- err
	}()
	return result
}

// hang has a side stop at a step, as under SIGSTOP. The other's deadline passes after the timeout.
func hang(s, other socket, step int, timeout time.Duration) (w wire, resume func()) {
	resumed := make(chan struct{})
	return &interrupted{s, step, func() error {
		_ = other.SetDeadline(time.Now().Add(timeout))
		<-resumed
		return nil
	}}, func() { close(resumed) }
}

func die(s socket, step int) wire {
	return &interrupted{s, step, func() error { return errors.Join(errors.New("killed"), s.Close()) }}
}

func atEachStep(t *testing.T, test func(t *testing.T, f *fixture, old, next socket, step int)) {
	for step := range steps {
		t.Run(fmt.Sprint("step ", step), func(t *testing.T) {
			ends := socketPair(t)
			test(t, start(t), ends[0], ends[1], step)
		})
	}
}

func TestSuccessorThatDiesLeavesEverythingWithThePredecessor(t *testing.T) {
	atEachStep(t, func(t *testing.T, f *fixture, old, next socket, step int) {
		gave, took := side(giveSockets, old, old, f.old), side(takeCurrent, next, die(next, step), f.next)
		if <-gave == nil || <-took == nil {
			t.Fatal("a side thinks that it has succeeded")
		}
		f.wantOwner(f.old)
		f.connect()
	})
}

func TestSuccessorThatHangsHoldsUpNoEndingAndTakesNothingWhenItWakes(t *testing.T) {
	atEachStep(t, func(t *testing.T, f *fixture, old, next socket, step int) {
		aborting, abortingServer := f.connect()
		closing, closingServer := f.connect()
		hanging, resume := hang(next, old, step, 200*time.Millisecond)
		gave, took := side(giveSockets, old, old, f.old), side(takeCurrent, next, hanging, f.next)
		if <-gave == nil {
			t.Fatal("the predecessor has let go")
		}

		check(t, errors.Join(abortingServer.(interface{ SetLinger(int) error }).SetLinger(0), abortingServer.Close(), closingServer.Close()))
		if _, err := aborting.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("a reset arrived as %v", err)
		}
		if _, err := closing.Read(make([]byte, 1)); err != io.EOF {
			t.Errorf("a close arrived as %v", err)
		}
		if resume(); <-took == nil {
			t.Fatal("the successor has taken over too")
		}
		f.wantOwner(f.old)
	})
}

func TestPredecessorThatHangsOrDiesLeavesOneOwner(t *testing.T) {
	t.Run("hangs", func(t *testing.T) {
		atEachStep(t, func(t *testing.T, f *fixture, old, next socket, step int) {
			timeout := 200 * time.Millisecond
			if step == steps-1 {
				// The successor has all that it needs, and must not be cut short.
				timeout = patience
			}
			hanging, resume := hang(old, next, step, timeout)
			gave, took := side(giveSockets, old, hanging, f.old), side(takeCurrent, next, next, f.next)
			takeErr := <-took
			// Its own deadline has passed meanwhile.
			_ = old.SetDeadline(time.Now())
			resume()
			if giveErr := <-gave; (giveErr == nil) != (takeErr == nil) || (takeErr == nil) != (step == steps-1) {
				t.Fatalf("the predecessor has %v, and the successor %v", giveErr, takeErr)
			}
			f.wantOwner(map[bool]*localhostproxy.Addon{true: f.next, false: f.old}[takeErr == nil])
		})
	})
	t.Run("dies", func(t *testing.T) {
		atEachStep(t, func(t *testing.T, f *fixture, old, next socket, step int) {
			dying := &killed{Proxy: f.old}
			died := make(chan struct{})
			go func() {
				_, _ = giveSockets(die(old, step), []Proxy{dying})
				close(died)
			}()
			takeErr := <-side(takeCurrent, next, next, f.next)
			<-died
			stop(f.old)
			if takeErr == nil {
				f.wantOwner(f.next)
			} else if _, err := f.client.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
				t.Errorf("the client got %v, and after a kill it should get a reset", err)
			}
			f.connect()
		})
	})
}

// killed only closes its descriptors, as the kernel does for a process that has died.
type killed struct {
	Proxy
}

func (k killed) Resume() { k.Relinquish() }

// edited changes what a side sends.
type edited struct {
	wire
	edit *strings.Replacer
}

func (w edited) send(message []byte, descriptors []int) error {
	return w.wire.send([]byte(w.edit.Replace(string(message))), descriptors)
}

func TestWhatASuccessorCannotTakeIsRefusedWithTheReason(t *testing.T) {
	for want, edit := range map[string][]string{
		"the offer has format version 2":    {`{"version":1,"parts"`, `{"version":2,"parts":"new","more"`},
		"the snapshot has format version 7": {`{"version":1,"ports"`, `{"version":7,"ports"`},
		"raise its RLIMIT_NOFILE":           {`"descriptors":3`, `"descriptors":2000000000`},
		"the limit is":                      {`"bytes":`, `"bytes":9999999`},
		"the routes have":                   {`"parts":[`, `"routes":999999999,"parts":[`},
		"2 parts":                           {`"parts":[`, `"parts":[{},`},
	} {
		t.Run(want, func(t *testing.T) {
			f, ends := start(t), socketPair(t)
			gave, took := side(giveSockets, ends[0], edited{ends[0], strings.NewReplacer(edit...)}, f.old), side(takeCurrent, ends[1], ends[1], f.next)
			for _, err := range []error{<-gave, <-took} {
				if !errors.As(err, new(refusal)) || !strings.Contains(err.Error(), want) {
					t.Errorf("the error is %v", err)
				}
			}
			f.wantOwner(f.old)
		})
	}
}

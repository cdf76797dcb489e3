package handover

import (
	"bytes"
	"encoding/hex"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// recorded returns what each side sent in a hand-over of version 1. That file must never change.
func recorded(t testing.TB) (name string, predecessor, successor [][]byte) {
	text, err := os.ReadFile("testdata/version1.txt")
	check(t, err)
	for line := range strings.Lines(string(text)) {
		label, message, _ := strings.Cut(strings.TrimSpace(line), " ")
		data := []byte(message)
		if digits, isHex := strings.CutPrefix(message, "hex:"); isHex {
			data, err = hex.DecodeString(digits)
			check(t, err)
		}
		switch label {
		case "name":
			name = message
		case "predecessor":
			predecessor = append(predecessor, data)
		case "successor":
			successor = append(successor, data)
		}
	}
	return name, predecessor, successor
}

// tape plays the other side. A message of one byte has as many descriptors as may be.
type tape struct {
	unplayed, sent [][]byte
}

func (w *tape) deafen() {}

func (w *tape) send(message []byte, _ []int) error {
	w.sent = append(w.sent, message)
	return nil
}

func (w *tape) receive(maxBytes, maxDescriptors int) (message []byte, descriptors []int, err error) {
	if len(w.unplayed) == 0 || len(w.unplayed[0]) > maxBytes {
		return nil, nil, io.EOF
	}
	message, w.unplayed = w.unplayed[0], w.unplayed[1:]
	return message, slices.Repeat([]int{-1}, maxDescriptors), nil
}

// stub holds a snapshot and no socket.
type stub struct {
	localhostproxy.Snapshot
}

func (s *stub) Pause() localhostproxy.Snapshot { return s.Snapshot }
func (s *stub) Settle(bool) int                { return 0 }
func (s *stub) StopRefusing()                  { s.Refusing = false }
func (s *stub) Resume()                        {}
func (s *stub) Relinquish()                    {}

func (s *stub) Prepare(given localhostproxy.Snapshot) (func(bool), error) {
	return func(bool) { s.Snapshot = given }, nil
}

func TestVersion1IsSpokenAsRecorded(t *testing.T) {
	name, predecessor, successor := recorded(t)
	s := signer{testKey, "node"}
	if got := s.tagged(name[:strings.LastIndex(name, "/")]); got != name || !namePattern.MatchString(name) {
		t.Errorf("the name is %s", got)
	}

	w, proxies := &tape{unplayed: predecessor}, []Proxy{&stub{}, &stub{}}
	check(t, s.meetPredecessor(w, name, successor[0][:nonceSize]))
	if sockets, err := takeCurrent(w, proxies); sockets != 1 || err != nil || !cmp.Equal(w.sent, successor) {
		t.Errorf("as the successor it took %d sockets with %v, and sent %q", sockets, err, w.sent)
	}

	w = &tape{unplayed: successor}
	check(t, s.meetSuccessor(w, name, predecessor[0]))
	if _, err := giveSockets(w, proxies); err != nil || !cmp.Equal(w.sent, predecessor) {
		t.Errorf("as the predecessor it failed with %v, and sent %q", err, w.sent)
	}
}

func TestPortsStopRefusingOnlyForASuccessorThatDoesNotTakeThemSo(t *testing.T) {
	old := &stub{localhostproxy.Snapshot{Data: []byte("{}"), Refusing: true}}
	ends := socketPair(t)
	var taking errgroup.Group
	taking.Go(func() error {
		_, err := takeCurrent(ends[1], []Proxy{&stub{}})
		return err
	})
	_, err := giveSockets(ends[0], []Proxy{old})
	check(t, errors.Join(err, taking.Wait()))
	if !old.Refusing {
		t.Fatal("the ports stopped refusing for a successor of this release")
	}

	_, _, successor := recorded(t)
	afterHandshake := &tape{unplayed: successor[1:]}
	_, err = giveSockets(afterHandshake, []Proxy{old})
	check(t, err)
	if old.Refusing {
		t.Error("the ports still refuse for the successor of the recording")
	}
}

func FuzzTake(f *testing.F) {
	_, predecessor, _ := recorded(f)
	transfer := bytes.Join(predecessor[2:], []byte("\n"))
	random := rand.New(rand.NewPCG(1, 0))
	for range 500 {
		at, to := random.IntN(len(transfer)), random.IntN(len(transfer))
		f.Add(slices.Concat(transfer[:at], transfer[to:]))
		f.Add(slices.Concat(transfer[:at], []byte{"-0123456789"[to%11]}, transfer[at:]))
	}
	f.Fuzz(func(t *testing.T, transfer []byte) {
		first, second := &stub{}, &stub{}
		w := &tape{unplayed: bytes.Split(transfer, []byte("\n"))}
		sockets, err := takeCurrent(w, []Proxy{first, second})
		if held := len(first.Descriptors) + len(second.Descriptors); held != sockets || err != nil && len(first.Data)+len(second.Data) > 0 {
			t.Errorf("it holds %d descriptors, says %d, and has the error %v", held, sockets, err)
		}
		if agreed := len(w.sent) == 2 && string(w.sent[1]) == "{}"; agreed != (err == nil) {
			t.Errorf("it answered %q, and has the error %v", w.sent, err)
		}
	})
}

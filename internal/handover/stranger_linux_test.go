package handover

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sys/unix"
)

func dial(t *testing.T, name string) socket {
	conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: name})
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	return socket{conn}
}

// squat listens at a name that was made with the key, as if its process had ended. It
// fails the test if any visitor sends a descriptor, or more than a handshake.
func squat(t *testing.T, node string, greet func(w socket, name string)) {
	name := signer{testKey, node}.newName()
	listener, err := net.ListenUnix(network, &net.UnixAddr{Name: name})
	check(t, err)
	heard := make(chan error)
	go func() {
		conn, err := listener.AcceptUnix()
		if err == nil {
			greet(socket{conn}, name)
			for err == nil {
				_, _, err = socket{conn}.receive(nonceSize, 0)
			}
			_ = conn.Close()
		}
		heard <- err
	}()
	t.Cleanup(func() {
		_ = listener.Close()
		if err := <-heard; !errors.Is(err, io.EOF) && !errors.Is(err, unix.ECONNRESET) && !errors.Is(err, net.ErrClosed) {
			t.Errorf("a squatter heard more than a handshake: %v", err)
		}
	})
}

// recording keeps what a side sends.
type recording struct {
	wire
	sent [][]byte
}

func (w *recording) send(message []byte, descriptors []int) error {
	w.sent = append(w.sent, bytes.Clone(message))
	return w.wire.send(message, descriptors)
}

func TestSquatterGetsNothingAndHoldsUpNoExit(t *testing.T) {
	var elsewhere string
	relay := func(w socket, _ string) {
		conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: elsewhere})
		if err != nil {
			return
		}
		defer func() { _ = conn.Close() }()
		hello, _, _ := w.receive(nonceSize, 0)
		_ = socket{conn}.send(hello, nil)
		reply, _, _ := socket{conn}.receive(maxJSON, 0)
		_ = w.send(reply, nil)
	}
	for name, greet := range map[string]func(w socket, name string){
		"is silent": func(socket, string) {},
		"guesses the key": func(w socket, name string) {
			_ = signer{[]byte("guess"), "node"}.meetPredecessor(w, name, randomBytes(nonceSize))
		},
		"replays a proof": func(w socket, name string) {
			earlier, nonce := randomBytes(nonceSize), randomBytes(nonceSize)
			_ = w.send(append(nonce, signer{testKey, "node"}.sign("successor", name, earlier, nonce)...), nil)
		},
		"relays another node's proof": relay,
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t)
			remote, _ := f.peer(f.next, "other node", testKey)
			elsewhere = remote.name
			squat(t, "node", greet)
			old, stopRunning := f.peer(f.old, "node", testKey)
			if stopRunning(); old.HandOver(t.Context()) {
				t.Fatal("the predecessor has handed over")
			}
			f.wantOwner(f.old)
		})
	}
}

func TestProofHoldsForOneNameOnOneNode(t *testing.T) {
	for what, successor := range map[string]struct{ node, name string }{"name": {"node", "other"}, "node": {"other", "name"}} {
		ends := socketPair(t)
		go func() {
			_ = signer{testKey, successor.node}.meetPredecessor(ends[1], successor.name, randomBytes(nonceSize))
		}()
		if err := (signer{testKey, "node"}).meetSuccessor(ends[0], "name", randomBytes(nonceSize)); !errors.Is(err, errNoProof) {
			t.Errorf("a proof for another %s gives %v", what, err)
		}
	}
}

func TestVisitorWithoutTheKeyPlantsNothing(t *testing.T) {
	f := start(t)
	next, _ := f.peer(f.next, "node", testKey)
	overheard := &recording{wire: dial(t, next.name)}
	check(t, signer{testKey, "node"}.meetSuccessor(overheard, next.name, randomBytes(nonceSize)))
	_ = overheard.wire.(socket).Close()

	for name, messages := range map[string][][]byte{
		"replays":          overheard.sent,
		"guesses":          {randomBytes(nonceSize), randomBytes(nonceSize)},
		"sends too much":   {make([]byte, chunkSize)},
		"skips the proofs": {},
	} {
		w := dial(t, next.name)
		for _, message := range messages {
			_ = w.send(message, nil)
		}
		// If the successor keeps the end that it is sent, the other sees no end of file.
		watched, planted, err := os.Pipe()
		check(t, errors.Join(err, watched.SetDeadline(time.Now().Add(patience))))
		data := []byte(`{"version":1,"ports":[{"address":"` + f.addr + `","protocol":"TCP"}]}`)
		_ = sendJSON(w, offer{Version: version, Parts: []part{{len(data), 1}}})
		_, _ = w.send(data, nil), w.send([]byte{0}, []int{int(planted.Fd())})
		check(t, planted.Close())
		if _, err := watched.Read(make([]byte, 1)); err != io.EOF || len(f.next.Sockets()) > 0 {
			t.Errorf("a visitor who %s has planted a descriptor: %v", name, err)
		}
		check(t, watched.Close())
	}
}

func TestCrowdOfStrangersKeepsNoPredecessorOut(t *testing.T) {
	f := start(t)
	next, _ := f.peer(f.next, "node", testKey)
	old, stopRunning := f.peer(f.old, "node", testKey)
	for range 10 * maxStrangers {
		dial(t, next.name)
		dial(t, old.name)
	}
	squat(t, "node", func(socket, string) {})
	if stopRunning(); !old.HandOver(t.Context()) {
		t.Fatal("the predecessor has not handed over")
	}
	f.wantOwner(f.next)
}

func TestPredecessorThatIsCrowdedOutComesAgain(t *testing.T) {
	f := start(t)
	next := New(logr.Discard(), Config{Proxies: []Proxy{f.next}, Current: alwaysCurrent})
	s := signer{testKey, "node"}
	listener, err := net.ListenUnix(network, &net.UnixAddr{Name: s.newName()})
	check(t, err)
	old, stopRunning := f.peer(f.old, "node", testKey)
	var successor sync.WaitGroup
	successor.Go(func() {
		if conn, err := listener.Accept(); err == nil && conn.Close() == nil {
			next.accept(t.Context(), listener, s)
		}
	})
	t.Cleanup(func() { _ = listener.Close(); successor.Wait() })
	if stopRunning(); !old.HandOver(t.Context()) {
		t.Fatal("the predecessor has not handed over")
	}
	f.wantOwner(f.next)
}

func TestPredecessorFindsASuccessorThatHasANewKey(t *testing.T) {
	f, key := start(t), bytes.Clone(testKey)
	old, stopRunning := f.peer(f.old, "node", key)
	stopRunning()
	old.signer.key = randomBytes(keySize)
	if f.peer(f.next, "node", key); !old.HandOver(t.Context()) {
		t.Fatal("the predecessor has not handed over")
	}
	f.wantOwner(f.next)
}

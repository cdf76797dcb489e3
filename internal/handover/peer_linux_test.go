package handover

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

func loadTestKey(context.Context) ([]byte, error) { return testKey, nil }

// refusing is a successor that takes nothing, and counts the offers.
type refusing struct {
	Proxy
	offers chan<- struct{}
}

func (refusing) Settle(bool) int { return 0 }

func (r refusing) Prepare(localhostproxy.Snapshot) (func(bool), error) {
	r.offers <- struct{}{}
	return nil, errors.New("no")
}

func TestSuccessorThatIsReadyGetsEverythingAfterOthersHaveRefused(t *testing.T) {
	// Which is tried first is a race, so this repeats until some have refused.
	for offers := make(chan struct{}, 3); len(offers) == 0; {
		f := start(t)
		old, stopOld := f.peer(f.old, "node", testKey)
		stopOld()
		_, stopNext := f.peer(f.next, "node", testKey)
		stops := []func(){stopNext}
		for range cap(offers) {
			_, stop := f.run(Config{NodeName: "node", Proxies: []Proxy{refusing{offers: offers}}, LoadKey: loadTestKey})
			stops = append(stops, stop)
		}
		if !old.HandOver(t.Context()) {
			t.Fatalf("nothing was handed over, after %d refusals", len(offers))
		}
		for _, stop := range stops {
			stop()
		}
		f.wantOwner(f.next)
	}
}

func TestPeerIsNotReadyAfterOneFailedReadOfTheKey(t *testing.T) {
	f := start(t)
	old, stopOld := f.peer(f.old, "node", testKey)
	stopOld()
	reads := 0
	_, stopNext := f.run(Config{NodeName: "node", Proxies: []Proxy{f.next}, LoadKey: func(context.Context) ([]byte, error) {
		reads++
		if reads == 1 {
			return nil, errors.New("the connection was lost")
		}
		return testKey, nil
	}})
	if !old.HandOver(t.Context()) {
		t.Fatal("a successor that was ready could not take over")
	}
	stopNext()
	f.wantOwner(f.next)
}

// slow takes a while before each message.
type slow struct {
	wire
	delay time.Duration
}

func (s slow) send(message []byte, descriptors []int) error {
	time.Sleep(s.delay)
	return s.wire.send(message, descriptors)
}

// slowToPause is a proxy on a busy node.
type slowToPause struct {
	Proxy
	delay time.Duration
}

func (s slowToPause) Pause() localhostproxy.Snapshot {
	time.Sleep(s.delay)
	return s.Proxy.Pause()
}

func TestTransferThatMakesProgressOutlastsThePatienceForOneThatHangs(t *testing.T) {
	f, ends := start(t), socketPair(t)
	took := side(takeCurrent, ends[1], slow{ends[1], minPatience + time.Second}, f.next)
	_, err := giveSockets(paced{ends[0], patienceSince(time.Now())}, []Proxy{slowToPause{f.old, 2 * time.Second}})
	check(t, err)
	check(t, <-took)
	f.wantOwner(f.next)
}

func TestTransferThatMakesNoProgressIsGivenUp(t *testing.T) {
	f, ends := start(t), socketPair(t)
	if _, err := giveSockets(paced{ends[0], func() time.Duration { return time.Millisecond }}, []Proxy{f.old}); err == nil {
		t.Fatal("a successor that says nothing has taken over")
	}
	f.wantOwner(f.old)
}

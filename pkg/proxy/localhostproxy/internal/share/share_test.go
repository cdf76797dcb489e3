package share

import (
	"fmt"
	"testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

const maxWaiting = 16384

// takeAll has a Service take one at a time until it is refused, and returns how many it got.
func takeAll(l *Ledger, name string, free int, one Amount) (got int) {
	for service := (link.Service{Name: name}); l.Admits(service, free-got) && l.Crowded(service, free-got, maxWaiting) == nil; got++ {
		l.Add(service, one)
	}
	return got
}

func TestEachGreedyServiceLeavesSomeForTheNext(t *testing.T) {
	var l Ledger
	free := 20000
	for i, atLeast := range []int{16000, 1600, 160, 16} {
		got := takeAll(&l, fmt.Sprint(i), free, Amount{InUse: 1})
		if free -= got; got < atLeast || free == 0 {
			t.Errorf("Service %d got %d and left %d", i, got, free)
		}
	}
}

func TestWaitingClientsGetUnderAQuarterAndABoundedNumber(t *testing.T) {
	for _, free := range []int{200, 20000, 1 << 30} {
		if got := takeAll(&Ledger{}, "sick", free, Amount{Waiting: 1}); got > min(free/4, maxWaiting) || got < min(free/8, maxWaiting) {
			t.Errorf("%d of %d went to waiting clients", got, free)
		}
	}
}

func TestServiceThatHasGivenAllBackIsForgotten(t *testing.T) {
	var l Ledger
	for _, change := range []Amount{{Waiting: 2}, {InUse: 2, Waiting: -2}, {InUse: -2}} {
		l.Add(link.Service{Name: "a"}, change)
	}
	if len(l.accounts) > 0 {
		t.Errorf("the ledger still has %v", l.accounts)
	}
}

func TestCrowdedServiceIsToldWhenFewerOfItsOwnWait(t *testing.T) {
	var l Ledger
	crowded, other := link.Service{Name: "crowded"}, link.Service{Name: "other"}
	l.Add(crowded, Amount{Waiting: 100})
	eased := l.Crowded(crowded, 100, maxWaiting)
	isEased := func() bool {
		select {
		case <-eased:
			return true
		default:
			return false
		}
	}
	l.Add(other, Amount{Waiting: 1})
	l.Add(other, Amount{Waiting: -1})
	l.Add(crowded, Amount{InUse: 2})
	if eased == nil || isEased() {
		t.Fatal("the Service has room already")
	}
	l.Add(crowded, Amount{Waiting: -1})
	if !isEased() {
		t.Error("the Service was not told")
	}
}

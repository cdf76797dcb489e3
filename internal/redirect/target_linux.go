package redirect

import (
	"context"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	// A cluster IP that does not answer is checked again after a quarter of the time for
	// which it has not, within these bounds.
	quickestRetry, slowestRetry = 100 * time.Millisecond, 5 * time.Second
	// recheck is for one that answers.
	recheck = 10 * time.Second
	// slowestRetry and recheck grow by their own length for each further portsPerStep.
	portsPerStep = 200
	// convincing is how many checks in a row must agree, where one alone could mislead.
	convincing = 5
)

// route has the hook send a socket's clients to a cluster IP. Its JSON is part of the hand-over.
type route struct {
	Socket    netip.AddrPort `json:"socket"`
	ClusterIP netip.AddrPort `json:"clusterIP"`
	// Sources, unless zero, has the hook leave clients to the relay while most of these are taken.
	Sources sources `json:"sources,omitzero"`
}

// sources are the addresses that the kernel picks from for a client of a cluster IP.
type sources struct {
	Address   netip.Addr `json:"address"`
	FirstPort uint16     `json:"firstPort"`
	LastPort  uint16     `json:"lastPort"`
}

// finding is what one check has shown.
type finding struct {
	// unknown is set if it could not be made, as for lack of descriptors.
	unknown bool
	// failure is why a client that is redirected gets no answer.
	failure error
	// relayAnswers is whether one that is not redirected gets one.
	relayAnswers bool
	// scarce is zero if the kernel reuses sources that are in TIME_WAIT.
	scarce sources
}

// target is what is known of one socket's way to one cluster IP. It decides, and touches nothing.
type target struct {
	// installed is zero, or the route as the hook has it.
	route, installed route
	// held is set while this process serves the socket, and promised while a predecessor hands it over.
	held, promised bool
	cancelCheck    context.CancelFunc

	// answers is the verdict, since is when that last changed, and dissent counts the
	// last checks in a row that have contradicted it.
	answers bool
	since   time.Time
	dissent int
	// relayMisses counts the last checks in a row that the relay has not answered, while the route has Sources.
	relayMisses int
	// inherited is set while the verdict is a predecessor's, and relapsed once it has gone from yes to no.
	inherited, relapsed bool
	// failure is that of the last check that failed, until the verdict is yes.
	failure error
}

func newTarget(socket, clusterIP netip.AddrPort, now time.Time) *target {
	return &target{route: route{Socket: socket, ClusterIP: clusterIP}, since: now, cancelCheck: func() {}}
}

func (t *target) isRouted() bool {
	return t.installed != route{}
}

func (t *target) wantedRoute() route {
	if t.answers && (t.held || t.promised) {
		return t.route
	}
	return route{}
}

// drop is for a target whose socket has gone, has stopped serving, or leads elsewhere.
func (t *target) drop() {
	t.cancelCheck()
	t.answers = false
}

func (t *target) note(found finding, now time.Time) {
	passed := found.failure == nil
	t.inherited = t.inherited && !passed
	t.noteRelay(found)

	t.dissent++
	if passed == t.answers {
		t.dissent = 0
	} else if t.dissent >= t.checksToChange(found) {
		t.answers, t.since, t.dissent = passed, now, 0
		t.relapsed = t.relapsed || !passed
	}
	if !passed || t.answers {
		t.failure = found.failure
	}
}

// noteRelay keeps a way to the relay through a few misses, as when its queue is full for a moment.
func (t *target) noteRelay(found finding) {
	if found.relayAnswers {
		t.route.Sources, t.relayMisses = found.scarce, 0
		return
	}
	if t.route.Sources == (sources{}) {
		return
	}
	t.relayMisses++
	if t.relayMisses == convincing {
		t.route.Sources, t.relayMisses = sources{}, 0
	}
}

// checksToChange leans to whichever way serves more clients when only some pods answer. That
// is the relay, which has failover, unless it cannot be reached.
func (t *target) checksToChange(found finding) int {
	leavesForNothing := t.answers && !found.relayAnswers
	leavesTheRelayAgain := !t.answers && found.relayAnswers && t.relapsed
	if leavesForNothing || leavesTheRelayAgain {
		return convincing
	}
	return 1
}

// untilNextCheck is longer among many targets, so that they keep neither the process nor its probes busy.
func (t *target) untilNextCheck(now time.Time, targets int) time.Duration {
	steps := time.Duration(1 + (targets-1)/portsPerStep)
	switch {
	case t.dissent > 0 || t.relayMisses > 0:
		return quickestRetry
	case t.answers:
		// Ports that were first checked together drift apart.
		return wait.Jitter(steps*recheck/2, 1)
	default:
		return min(max(now.Sub(t.since)/4, quickestRetry), steps*slowestRetry)
	}
}

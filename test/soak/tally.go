package main

import (
	"errors"
	"fmt"
	"sync"
)

// event is something that is counted. Its text is its line in the report.
type event string

const (
	made                event = "connections made"
	completed           event = "completed, every byte verified"
	completedIPv4       event = "completed over IPv4"
	completedIPv6       event = "completed over IPv6"
	completedOutage     event = "completed with the API server down"
	outlivedService     event = "completed after their Service had gone"
	refused             event = "refused while their Service was deleted"
	failed              event = "failed in the queue of a killed endpoint or a closing port"
	cutByKill           event = "cut by a killed endpoint, and reset"
	abandoned           event = "cut by their client"
	resetAtEndpoint     event = "cut by their client, and reset at the endpoint"
	mebibytes           event = "MiB verified"
	udpSockets          event = "UDP sockets used"
	answeredIPv4        event = "datagrams answered over IPv4"
	answeredIPv6        event = "datagrams answered over IPv6"
	unanswered          event = "datagrams refused or lost"
	flaps               event = "readiness flaps"
	kills               event = "endpoints killed and replaced"
	recreations         event = "Services deleted and recreated"
	outages             event = "API server outages"
	rollouts            event = "rollouts of the add-on"
	sourceChanged       event = "UDP flows that changed their source port"
	leftInQueue         event = "times that a silent Service had clients left in its accept queue"
	resetWhileWaiting   event = "clients of a silent Service reset before they gave up"
	hoarded             event = "downloads left unread"
	closedFirst         event = "short connections closed by their client"
	lateReplyLost       event = "late replies lost in a flood of UDP clients"
	returnsFromStop     event = "times that a Service's only pod stopped and returned"
	returnsFromSilence  event = "times that it fell silent and returned"
	misled              event = "clients not refused while that pod was known to have stopped"
	failedAfterRecovery event = "clients that failed though it had been back for two seconds"
	corrupted           event = "corrupted streams and datagrams"
	cutCleanly          event = "cut streams that ended cleanly"
	cutWithoutReason    event = "streams cut for no reason"
	failedWithoutReason event = "connections failed while an endpoint worked"
	wronglyRefused      event = "refused by a Service that had endpoints"
	hung                event = "connections that hung"
)

// lines is the report. An event with a least count is evidence without which the
// run proves too little.
var lines = []struct {
	event event
	least int64
	fault bool
}{
	{event: made}, {event: completed},
	{event: completedIPv4, least: 50}, {event: completedIPv6, least: 50},
	{event: completedOutage, least: 1}, {event: outlivedService, least: 1},
	{event: cutByKill, least: 1}, {event: abandoned}, {event: resetAtEndpoint, least: 1},
	{event: failed}, {event: refused}, {event: mebibytes, least: 20},
	{event: udpSockets}, {event: answeredIPv4, least: 50}, {event: answeredIPv6, least: 50}, {event: unanswered},
	{event: flaps, least: 1}, {event: kills, least: 1}, {event: recreations, least: 1}, {event: outages, least: 1},
	{event: rollouts}, {event: leftInQueue, least: 1}, {event: hoarded, least: hoardedStreams}, {event: closedFirst, least: 100}, {event: lateReplyLost, least: 1},
	{event: returnsFromStop, least: 1}, {event: returnsFromSilence, least: 1},
	{event: misled, fault: true}, {event: failedAfterRecovery, fault: true},
	{event: corrupted, fault: true}, {event: cutCleanly, fault: true}, {event: cutWithoutReason, fault: true},
	{event: failedWithoutReason, fault: true}, {event: wronglyRefused, fault: true}, {event: hung, fault: true}, {event: sourceChanged, fault: true},
	{event: resetWhileWaiting, fault: true},
}

// tally counts events. The zero value is ready.
type tally struct {
	mu     sync.Mutex
	counts map[event]int64
	first  map[event]string
	bytes  int64
}

func (t *tally) add(e event) { t.explain(e, "") }

// explain counts an event, and keeps the details of the first of its kind.
func (t *tally) explain(e event, details string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts, t.first = map[event]int64{}, map[event]string{}
	}
	if t.counts[e]++; t.counts[e] == 1 {
		t.first[e] = details
	}
}

func (t *tally) addBytes(n int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.bytes += n
}

func (t *tally) read(e event) (count int64, first string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e == mebibytes {
		return t.bytes >> 20, ""
	}
	return t.counts[e], t.first[e]
}

func (t *tally) print() {
	fmt.Println()
	for _, line := range lines {
		count, _ := t.read(line.event)
		fmt.Printf("%9d  %s\n", count, line.event)
	}
}

func (t *tally) verdict() error {
	var errs []error
	for _, line := range lines {
		switch count, first := t.read(line.event); {
		case line.fault && count > 0:
			errs = append(errs, fmt.Errorf("%d %s; the first: %s", count, line.event, first))
		case count < line.least:
			errs = append(errs, fmt.Errorf("too little happened: %q is %d, not %d or more", line.event, count, line.least))
		}
	}
	return errors.Join(errs...)
}

package localhostproxy

import (
	"maps"
	"sync"
	"time"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
)

// logInterval is the least time between two reports of a lasting fault.
const logInterval = time.Minute

type faultKind uint8

const (
	atLimit faultKind = iota
	heldBack
	outOfMemory
	nodeShortage
	acceptFailing
	allFailing
)

// fault would be logged for every client. One of the node has no Service.
type fault struct {
	kind    faultKind
	service link.Service
}

type faultRecord struct {
	logged time.Time
	since  int
}

// faultLog lets each fault through once per logInterval. The zero faultLog is ready.
type faultLog struct {
	mu      sync.Mutex
	records map[fault]faultRecord
	swept   time.Time
}

// count notes an occurrence. If it is to be logged, count returns how many there
// have been since the last one that was, and otherwise 0.
func (l *faultLog) count(f fault, now time.Time) (occurrences int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	record := l.records[f]
	if now.Sub(l.swept) > logInterval {
		l.swept = now
		// Services come and go, so old faults must not pile up.
		maps.DeleteFunc(l.records, func(_ fault, r faultRecord) bool { return now.Sub(r.logged) > 2*logInterval })
	}
	record.since++
	if now.Sub(record.logged) >= logInterval {
		occurrences = record.since
		record = faultRecord{logged: now}
	}
	if l.records == nil {
		l.records = map[fault]faultRecord{}
	}
	l.records[f] = record
	return occurrences
}

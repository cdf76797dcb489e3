package localhosthook

import (
	"bytes"
	"io"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"
)

const (
	// maxQueuedLines is enough for a sync that changes every NodePort of both families at V(2).
	maxQueuedLines = 8192
	// flushTimeout is how long a log that nobody reads can delay an exit.
	flushTimeout = time.Second
)

var droppedLines = metrics.NewCounter(&metrics.CounterOpts{
	Subsystem:      "kubeproxy",
	Name:           "localhost_nodeport_dropped_log_lines_total",
	Help:           "Log lines that were dropped because nothing was reading the log",
	StabilityLevel: metrics.ALPHA,
})

var registerLogMetric = sync.OnceFunc(func() { legacyregistry.MustRegister(droppedLines) })

// processLog is nil until ApplyLogging.
var processLog *logQueue

// ApplyLogging sets klog up as logsapi.ValidateAndApplyAsField does, but so that no caller
// waits for the log. Otherwise a container runtime that stops reading stderr would freeze the
// next client or sync that logs. It may succeed only once, and the program must end with [FlushLog].
// gates may be nil.
func ApplyLogging(config *logsapi.LoggingConfiguration, gates featuregate.FeatureGate) error {
	if errs := logsapi.Validate(config, gates, field.NewPath("logging")); len(errs) > 0 {
		return errs.ToAggregate()
	}
	registerLogMetric()
	processLog = startLogQueue(droppedLines.Inc)
	klog.OsExit = func(status int) {
		FlushLog()
		os.Exit(status)
	}
	options := &logsapi.LoggingOptions{ErrorStream: processLog.to(os.Stderr), InfoStream: processLog.to(os.Stdout)}
	return logsapi.ValidateAndApplyWithOptions(config, options, gates)
}

// FlushLog waits a moment for the lines that are still queued, if there are any.
func FlushLog() {
	if processLog != nil {
		processLog.flush()
	}
}

// logQueue writes lines on a goroutine that lasts as long as the process.
type logQueue struct {
	// writes has a function for each line.
	writes  chan func()
	dropped func()
}

func startLogQueue(dropped func()) *logQueue {
	q := &logQueue{writes: make(chan func(), maxQueuedLines), dropped: dropped}
	go q.writeAll()
	return q
}

func (q *logQueue) writeAll() {
	for write := range q.writes {
		write()
	}
}

// to returns a writer that never blocks, and drops the lines for which the queue has no room.
func (q *logQueue) to(stream io.Writer) io.Writer {
	return queuedStream{q, stream}
}

type queuedStream struct {
	queue  *logQueue
	stream io.Writer
}

func (s queuedStream) Write(text []byte) (int, error) {
	line := bytes.Clone(text)
	write := func() {
		if _, err := s.stream.Write(line); err != nil {
			s.queue.dropped()
		}
	}
	select {
	case s.queue.writes <- write:
	default:
		s.queue.dropped()
	}
	return len(text), nil
}

// flush waits until the lines that are queued now have been written, or for the timeout.
func (q *logQueue) flush() {
	written := make(chan struct{})
	timeout := time.After(flushTimeout)
	select {
	case q.writes <- func() { close(written) }:
	case <-timeout:
		return
	}
	select {
	case <-written:
	case <-timeout:
	}
}

package load

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Kind is what a client does, over and over.
type Kind string

const (
	// Bulk downloads, and counts bytes.
	Bulk Kind = "bulk"
	// Push uploads, and counts the bytes that its socket takes.
	Push Kind = "push"
	// RoundTrips sends 64 bytes and waits for their echo.
	RoundTrips Kind = "round trips"
	// Short connects, makes one round trip, and closes.
	Short Kind = "short connections"
	// Dismissed is Short, but the server closes first, so TIME_WAIT falls to the pod.
	Dismissed Kind = "short connections that the server closes"
	// DatagramRoundTrips is RoundTrips over UDP.
	DatagramRoundTrips Kind = "datagram round trips"
	// OneWay sends 64-byte datagrams as fast as it can, and counts those that arrive.
	OneWay Kind = "one-way datagrams"
)

const (
	// warmUp is traffic before the measurement, in which buffers reach their size.
	warmUp = 150 * time.Millisecond
	// datagramPatience is how long an echo may take before it counts as lost.
	datagramPatience = 200 * time.Millisecond
)

// Job is one run of a client.
type Job struct {
	Kind     Kind
	Clients  int
	Duration time.Duration
	// Target is the path's entrance, and Server the address behind it.
	Target, Server netip.AddrPort
	// Proxy lists the processes whose CPU time is measured.
	Proxy []int
}

// Result is what a Job measured.
type Result struct {
	// Rate is bytes, round trips, connections or delivered datagrams a second.
	Rate float64
	// Cores is the proxy's CPU time over the time that passed.
	Cores float64
	// P99 is 0 for the kinds that wait for no answer.
	P99 time.Duration
	// Loss is the share of datagrams that did not arrive, or were not answered.
	Loss float64
	// Failures counts the connections and sockets that failed, warm-up included.
	Failures     int64
	FirstFailure string
}

type client struct {
	Job
	measuring, stopped atomic.Bool
	// done counts in the unit of Result.Rate; sent and lost count datagrams.
	done, sent, lost atomic.Int64

	mu        sync.Mutex
	result    Result
	latencies []time.Duration
}

// Run does the job from this process's network namespace.
func Run(job Job) (Result, error) {
	c := &client{Job: job}
	progress := func() (int64, error) { return c.done.Load(), nil }
	if job.Kind == OneWay {
		control, err := net.Dial("tcp", job.Server.String())
		if err != nil {
			return Result{}, err
		}
		defer func() { _ = control.Close() }()
		progress = func() (int64, error) {
			totals, err := AskTotals(control)
			return totals.Discarded, err
		}
	}
	initial, err := progress()
	if err != nil {
		return Result{}, err
	}
	rate, cores, err := c.drive(progress)
	if err != nil {
		return Result{}, err
	}
	if job.Kind == OneWay {
		final, err := Settle(progress)
		if err != nil {
			return Result{}, err
		}
		c.lost.Store(c.sent.Load() - (final - initial))
	}
	c.result.Rate, c.result.Cores = rate, cores
	if sent := c.sent.Load(); sent > 0 {
		c.result.Loss = float64(c.lost.Load()) / float64(sent)
	}
	if len(c.latencies) > 0 {
		slices.Sort(c.latencies)
		c.result.P99 = c.latencies[len(c.latencies)*99/100]
	}
	return c.result, nil
}

// drive runs the workers, and measures from the end of their warm-up.
func (c *client) drive(progress func() (int64, error)) (rate, cores float64, err error) {
	var workers sync.WaitGroup
	defer workers.Wait()
	defer c.stopped.Store(true)
	deadline := time.Now().Add(warmUp + c.Duration + patience)
	for range c.Clients {
		workers.Go(func() { c.work(deadline) })
	}
	time.Sleep(warmUp)
	c.measuring.Store(true)
	doneBefore, err1 := progress()
	cpuBefore, err2 := cpuTime(c.Proxy)
	start := time.Now()
	time.Sleep(c.Duration)
	done, err3 := progress()
	cpu, err4 := cpuTime(c.Proxy)
	seconds := time.Since(start).Seconds()
	return float64(done-doneBefore) / seconds, (cpu - cpuBefore).Seconds() / seconds, errors.Join(err1, err2, err3, err4)
}

// ErrUnsettled says that a count never stopped growing.
var ErrUnsettled = errors.New("the count kept growing")

// Settle returns a count once it has stopped changing.
func Settle(count func() (int64, error)) (int64, error) {
	previous := int64(-1)
	for range 50 {
		current, err := count()
		if err != nil || current == previous {
			return current, err
		}
		previous = current
		time.Sleep(100 * time.Millisecond)
	}
	return previous, ErrUnsettled
}

// worker is one of a job's clients.
type worker struct {
	*client
	buffer []byte
	timed  []time.Duration
}

func (c *client) work(deadline time.Time) {
	w := worker{client: c, buffer: make([]byte, bulkBuffer)}
	for !c.stopped.Load() {
		if err := w.converse(deadline); err != nil {
			c.fail(err)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.latencies = append(c.latencies, w.timed...)
}

func (c *client) fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.result.Failures++; c.result.Failures == 1 {
		c.result.FirstFailure = err.Error()
	}
}

// converse is the life of one socket.
func (w *worker) converse(deadline time.Time) error {
	network, start := "tcp", time.Now()
	if w.Kind == DatagramRoundTrips || w.Kind == OneWay {
		network = "udp"
	}
	dialer := net.Dialer{Deadline: deadline, KeepAlive: -1}
	conn, err := dialer.Dial(network, w.Target.String())
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	var step func() error
	switch question := echo.message(); w.Kind {
	case Short:
		return w.roundTrip(conn, question, start)
	case Dismissed:
		if err := w.roundTrip(conn, echoAndClose.message(), start); err != nil {
			return err
		}
		_, err := io.ReadAll(conn)
		return err
	case RoundTrips:
		step = func() error { return w.roundTrip(conn, question, time.Now()) }
	case DatagramRoundTrips:
		step = func() error { return w.datagramRoundTrip(conn, question) }
	case Bulk:
		_, err = conn.Write(stream.message())
		step = func() error {
			n, err := conn.Read(w.buffer)
			w.done.Add(int64(n))
			return err
		}
	case Push:
		_, err = conn.Write(discard.message())
		step = func() error {
			n, err := conn.Write(w.buffer)
			w.done.Add(int64(n))
			return err
		}
	case OneWay:
		message := discard.message()
		step = func() error {
			_, err := conn.Write(message)
			w.sent.Add(1)
			return err
		}
	default:
		return fmt.Errorf("unknown kind of load %q", w.Kind)
	}
	for err == nil && !w.stopped.Load() {
		err = step()
	}
	return err
}

func (w *worker) roundTrip(conn net.Conn, question []byte, start time.Time) error {
	if _, err := conn.Write(question); err != nil {
		return err
	}
	if _, err := io.ReadFull(conn, w.buffer[:messageSize]); err != nil {
		return err
	}
	w.done.Add(1)
	if w.measuring.Load() {
		w.timed = append(w.timed, time.Since(start))
	}
	return nil
}

func (w *worker) datagramRoundTrip(conn net.Conn, question []byte) error {
	start := time.Now()
	if err := conn.SetDeadline(start.Add(datagramPatience)); err != nil {
		return err
	}
	w.sent.Add(1)
	err := w.roundTrip(conn, question, start)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		w.lost.Add(1)
		return nil
	}
	return err
}

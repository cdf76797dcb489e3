package handover

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/component-base/metrics"
	"k8s.io/component-base/metrics/legacyregistry"
)

const (
	// maxStrangers bounds the connections that have yet to prove anything.
	maxStrangers = 16
	// keyTimeout is the time for each try to load the key, and the most between two.
	keyTimeout = 10 * time.Second
	// The waits after the first failures are short. Until keyTries have failed, the Peer is not ready.
	firstKeyRetry = 100 * time.Millisecond
	keyTries      = 6
	// Ports that the predecessor saw otherwise wait so long at most for our view to catch up.
	maxDispute  = 30 * time.Second
	disputePoll = 50 * time.Millisecond
	acceptRetry = 100 * time.Millisecond
)

// result is how a hand-over ended for the successor.
type result string

const (
	taken   result = "taken"
	refused result = "refused"
	failed  result = "failed"
)

var handovers = metrics.NewCounterVec(&metrics.CounterOpts{
	Subsystem:      "kubeproxy",
	Name:           "localhost_nodeport_handovers_total",
	Help:           "Hand-overs that a predecessor has begun with this process, by how they ended",
	StabilityLevel: metrics.ALPHA,
}, []string{"result"})

var registerMetric = sync.OnceFunc(func() {
	legacyregistry.MustRegister(handovers)
	for _, r := range []result{taken, refused, failed} {
		handovers.WithLabelValues(string(r))
	}
})

// Ready is closed once the Peer can take over, or has failed several tries to get there.
func (p *Peer) Ready() <-chan struct{} {
	return p.ready
}

// Run takes over from predecessors until ctx is done, and finishes one that is under
// way. The proxies must have synced.
func (p *Peer) Run(ctx context.Context) {
	announce := sync.OnceFunc(func() { close(p.ready) })
	delay := firstKeyRetry
	for try := 1; ctx.Err() == nil; try++ {
		err := p.listen(ctx)
		if err == nil {
			break
		}
		if try == keyTries && ctx.Err() == nil {
			p.logger.Error(err, "Cannot take over connections in a rollout, which will drain them instead; still trying. "+
				"Check the Secret of --handover-secret, and the Role for it")
			announce()
		}
		select {
		case <-ctx.Done():
		case <-time.After(delay):
		}
		delay = min(2*delay, keyTimeout)
	}
	announce()
	<-ctx.Done()
	// No other can begin after this.
	p.taking.Lock()
	defer p.taking.Unlock()
}

func (p *Peer) listen(ctx context.Context) error {
	if err := p.loadKey(ctx, keyTimeout); err != nil {
		return err
	}
	p.name = p.signer.newName()
	listener, err := net.ListenUnix(network, &net.UnixAddr{Name: p.name})
	if err == nil {
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		go p.accept(ctx, listener, p.signer)
	}
	return err
}

func (p *Peer) accept(ctx context.Context, listener *net.UnixListener, s signer) {
	// This bounds the goroutines, those of strangers who have been dismissed included.
	visits := make(chan struct{}, 4*maxStrangers)
	type stranger struct {
		gone    func() error
		dismiss context.CancelFunc
	}
	var strangers []stranger
	for ctx.Err() == nil {
		conn, err := listener.AcceptUnix()
		if err != nil {
			time.Sleep(acceptRetry)
			continue
		}
		// The oldest gives way, so that those who stay silent keep nobody out.
		patience, dismiss := context.WithTimeout(ctx, handshakeTimeout)
		strangers = slices.DeleteFunc(strangers, func(s stranger) bool { return s.gone() != nil })
		if strangers = append(strangers, stranger{patience.Err, dismiss}); len(strangers) > maxStrangers {
			strangers[0].dismiss()
		}
		visits <- struct{}{}
		go func() {
			defer func() { dismiss(); <-visits }()
			err := within(patience, conn, func() error {
				return s.meetPredecessor(socket{conn}, listener.Addr().String(), randomBytes(nonceSize))
			})
			if err == nil {
				p.takeOver(ctx, conn)
				p.settle(ctx)
			}
		}()
	}
}

func (p *Peer) takeOver(ctx context.Context, conn *net.UnixConn) {
	defer func() { _ = conn.Close() }()
	p.taking.Lock()
	defer p.taking.Unlock()
	if ctx.Err() != nil {
		return
	}
	// A predecessor that hangs must not keep this process from handing over in its turn.
	forget := context.AfterFunc(ctx, func() { time.AfterFunc(minPatience, func() { _ = conn.Close() }) })
	defer forget()
	began := time.Now()
	patience := func() time.Duration { return successorPatience }
	sockets, err := take(paced{socket{conn}, patience}, p.config.Proxies, p.config.Current, p.config.Redirect)
	outcome := taken
	if errors.As(err, new(refusal)) {
		outcome = refused
	} else if err != nil {
		outcome = failed
	}
	handovers.WithLabelValues(string(outcome)).Inc()
	if err != nil {
		p.logger.Error(err, "Did not take over from the predecessor")
		return
	}
	p.logger.Info("Took over from the predecessor", "sockets", sockets, "pause", time.Since(began))
}

// settle waits until the proxies serve every port that they have taken over. After an outage
// of the API server, their view may be older than the predecessor's.
func (p *Peer) settle(ctx context.Context) {
	settleAll := func(current bool) (left int) {
		for _, proxy := range p.config.Proxies {
			left += proxy.Settle(current)
		}
		return left
	}
	left := settleAll(p.config.Current())
	if left == 0 {
		return
	}
	p.logger.Info("The predecessor saw some ports otherwise; their clients wait until the API server has been heard", "ports", left)
	_ = wait.PollUntilContextTimeout(ctx, disputePoll, maxDispute, false, func(context.Context) (bool, error) {
		return settleAll(p.config.Current()) == 0, nil
	})
	settleAll(true)
}

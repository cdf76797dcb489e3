package handover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

const (
	handshakeTimeout = 2 * time.Second
	// minPatience is how long a successor that makes no progress can pause the clients, on a node that is not slow.
	minPatience = 5 * time.Second
	// successorPatience can be long, because no client waits for a successor to give up.
	successorPatience = time.Minute
)

// Config says who a Peer is, and what it hands over.
type Config struct {
	NodeName string
	// Proxies must be in the same order in every release.
	Proxies []Proxy
	// Redirect is nil if it is off.
	Redirect Redirect
	LoadKey  func(context.Context) ([]byte, error)
	// Current reports whether the proxies' view of the cluster is known to be up to date.
	Current func() bool
}

// Peer is one process's side of hand-overs: first as a successor, then as a predecessor.
type Peer struct {
	logger klog.Logger
	config Config
	// signer has no key until one has been loaded, and name is where the Peer listens.
	signer signer
	name   string
	ready  chan struct{}
	// taking lets one predecessor in at a time.
	taking sync.Mutex
}

// New returns a Peer, which does nothing until Run.
func New(logger klog.Logger, config Config) *Peer {
	registerMetric()
	if config.Redirect == nil {
		config.Redirect = noRedirect{}
	}
	return &Peer{logger: logger, config: config, signer: signer{node: config.NodeName}, ready: make(chan struct{})}
}

func (p *Peer) loadKey(ctx context.Context, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	key, err := p.config.LoadKey(ctx)
	if err != nil {
		return fmt.Errorf("loading the key: %w", err)
	}
	p.signer.key = key
	return nil
}

// within closes conn if the handshake fails, or if ctx is done first.
//
// Nothing may wait for it. A stranger can send a socket that lingers, and the call that
// discards that blocks for as long as the stranger likes.
func within(ctx context.Context, conn *net.UnixConn, handshake func() error) error {
	keep := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if err := handshake(); !keep() {
		return errors.Join(ctx.Err(), conn.Close())
	} else if err != nil {
		return errors.Join(err, conn.Close())
	}
	return nil
}

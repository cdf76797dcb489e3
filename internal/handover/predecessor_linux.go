package handover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"
)

var errNoSuccessor = errors.New("no successor on this node is ready for it")

// HandOver follows Run, and reports whether a successor has taken everything. If not,
// the proxies still have it. It tries each successor once.
func (p *Peer) HandOver(ctx context.Context) bool {
	var failures []error
	routes := bequest{p.config.Redirect.Routes(), p.config.Redirect.Close}
	for tried := sets.New(p.name); ; {
		next, err := p.findSuccessor(ctx, tried)
		if err != nil {
			p.logger.Info("Did not hand over, and will drain instead", "cause", errors.Join(append(failures, err)...))
			return false
		}
		tried.Insert(next.name)
		began := time.Now()
		sockets, err := give(paced{socket{next.conn}, patienceSince(began)}, p.config.Proxies, routes)
		_ = next.conn.Close()
		if err == nil {
			p.logger.Info("Handed over to the successor", "sockets", sockets, "pause", time.Since(began))
			return true
		}
		failures = append(failures, err)
	}
}

// patienceSince is for a transfer that began at that time. The successor says nothing while it reads
// the snapshot. That is about as much work as we have done until then, and a busy node slows both alike.
func patienceSince(began time.Time) func() time.Duration {
	return func() time.Duration { return minPatience + 2*time.Since(began) }
}

// successor is one that has proved itself.
type successor struct {
	name string
	conn *net.UnixConn
}

// findSuccessor looks with a key read anew if its own finds nobody. A successor has
// another key if the Secret has been emptied or made anew.
func (p *Peer) findSuccessor(ctx context.Context, tried sets.Set[string]) (successor, error) {
	next, err := p.signer.findSuccessor(ctx, tried)
	if err == nil {
		return next, nil
	}
	oldKey := p.signer.key
	if keyErr := p.loadKey(ctx, time.Second); keyErr != nil {
		return successor{}, fmt.Errorf("%w; %w", err, keyErr)
	}
	if bytes.Equal(p.signer.key, oldKey) {
		return successor{}, err
	}
	return p.signer.findSuccessor(ctx, tried)
}

// findSuccessor returns the first that proves itself. It visits all at once, because
// anyone may listen at the name of a process that has ended.
func (s signer) findSuccessor(ctx context.Context, tried sets.Set[string]) (successor, error) {
	if s.key == nil {
		return successor{}, errNoSuccessor
	}
	names, err := s.findNames()
	names = names.Difference(tried)
	ctx, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	proven, failures := make(chan successor), make(chan error, len(names))
	for name := range names {
		go func() {
			conn, err := s.visit(ctx, name)
			if err != nil {
				failures <- err
				return
			}
			select {
			case proven <- successor{name, conn}:
			case <-ctx.Done():
				_ = conn.Close()
			}
		}()
	}
	for range names {
		select {
		case next := <-proven:
			return next, nil
		case err = <-failures:
		case <-ctx.Done():
			return successor{}, fmt.Errorf("%w: none answered within %s", errNoSuccessor, handshakeTimeout)
		}
	}
	if err != nil {
		return successor{}, fmt.Errorf("%w: %w", errNoSuccessor, err)
	}
	return successor{}, errNoSuccessor
}

// visit tries again while a crowd of strangers keeps it out.
func (s signer) visit(ctx context.Context, name string) (*net.UnixConn, error) {
	for ; ; time.Sleep(time.Millisecond) {
		conn, err := net.DialUnix(network, nil, &net.UnixAddr{Name: name})
		if err == nil {
			err = within(ctx, conn, func() error { return s.meetSuccessor(socket{conn}, name, randomBytes(nonceSize)) })
		}
		crowdedOut := errors.Is(err, unix.EAGAIN) || errors.Is(err, io.EOF) || errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET)
		if !crowdedOut || ctx.Err() != nil {
			return conn, err
		}
	}
}

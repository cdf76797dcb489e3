//go:build linux

package e2e

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync/atomic"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sync/errgroup"
)

const mebibyte = 1 << 20

// stream is both ends of one connection through loopback.
type stream struct {
	client, server *net.TCPConn
}

// connect opens a stream to a Service whose only endpoint is listener.
func (f *fixture) connect(ctx context.Context, s *service, listener *net.TCPListener) stream {
	GinkgoHelper()
	client := f.dial(ctx, "tcp", s.addr())
	Expect(listener.SetDeadline(time.Now().Add(*patience))).To(Succeed())
	st := stream{client.(*net.TCPConn), closeLater(must(listener.AcceptTCP()))}
	Expect(st.exchange()).To(Succeed())
	return st
}

// openStream opens a stream to a new Service with a pod on the remote node.
func (f *fixture) openStream(ctx context.Context) (stream, *service, *backend) {
	GinkgoHelper()
	pod := f.addPod(ctx, f.remote)
	listener := pod.listen()
	s := f.addServiceFor(ctx, pod)
	return f.connect(ctx, s, listener), s, pod
}

// exchange passes a byte each way, and gives both ends the suite's patience anew.
func (s stream) exchange() error {
	if err := s.allow(*patience); err != nil {
		return err
	}
	for _, ends := range []stream{s, s.reversed()} {
		if _, err := ends.client.Write([]byte{0}); err != nil {
			return err
		}
		if _, err := ends.server.Read(make([]byte, 1)); err != nil {
			return err
		}
	}
	return nil
}

// allow sets the deadline of both ends.
func (s stream) allow(d time.Duration) error {
	deadline := time.Now().Add(d)
	return errors.Join(s.client.SetDeadline(deadline), s.server.SetDeadline(deadline))
}

func (s stream) reversed() stream { return stream{s.server, s.client} }

// noise returns the same incompressible bytes each time.
func noise(size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{}), size)
}

func checksum(r io.Reader) ([]byte, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, r)
	return hash.Sum(nil), err
}

// expectDelivery sends noise and half-closes. All of it must arrive, and then EOF.
func expectDelivery(from, to *net.TCPConn, size int64) {
	GinkgoHelper()
	var sender errgroup.Group
	sender.Go(func() error {
		if _, err := io.Copy(from, noise(size)); err != nil {
			return err
		}
		return from.CloseWrite()
	})
	Expect(checksum(to)).To(Equal(must(checksum(noise(size)))))
	Expect(sender.Wait()).To(Succeed())
}

func abort(conn *net.TCPConn) {
	GinkgoHelper()
	Expect(conn.SetLinger(0)).To(Succeed())
	Expect(conn.Close()).To(Succeed())
}

// howItEnds reads to the end, which is nil if it is clean.
func howItEnds(conn net.Conn) error {
	_, err := io.ReadAll(conn)
	return err
}

type countingListener struct {
	net.Listener
	count atomic.Int64
}

func (l *countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil {
		l.count.Add(1)
	}
	return conn, err
}

func outlivingSpecs(f *fixture) {
	It("finishes a download whose only endpoint turns unready, and refuses new clients", func(ctx context.Context) {
		st, s, pod := f.openStream(ctx)
		s.setEndpoints(ctx, pod.endpoint().unready())
		f.settle(ctx)
		f.expectRefused(ctx, "tcp", s.addr())
		expectDelivery(st.server, st.client, 4*mebibyte)
	})

	It("finishes a download whose Service is deleted", func(ctx context.Context) {
		st, s, _ := f.openStream(ctx)
		s.delete(ctx)
		f.settle(ctx)
		f.expectRefused(ctx, "tcp", s.addr())
		expectDelivery(st.server, st.client, 4*mebibyte)
	})
}

func endingSpecs(f *fixture) {
	It("delivers a reply that comes 10 s after a half-close, from either side", func(ctx context.Context) {
		first, _, _ := f.openStream(ctx)
		second, _, _ := f.openStream(ctx)
		streams := []stream{first, second.reversed()}
		for _, st := range streams {
			expectDelivery(st.client, st.server, mebibyte)
		}
		// The delay is the input.
		time.Sleep(10 * time.Second)
		for _, st := range streams {
			Expect(st.allow(*patience)).To(Succeed())
			expectDelivery(st.server, st.client, mebibyte)
		}
	})

	It("passes on the server's last words and then its reset", func(ctx context.Context) {
		st, _, _ := f.openStream(ctx)
		half := []byte("half of a body")
		must(st.server.Write(half))
		abort(st.server)
		var received bytes.Buffer
		_, err := received.ReadFrom(st.client)
		Expect(err).To(beReset())
		Expect(received.Bytes()).To(Equal(half))
	})

	It("passes on the client's reset", func(ctx context.Context) {
		st, _, _ := f.openStream(ctx)
		abort(st.client)
		Expect(howItEnds(st.server)).To(beReset())
	})
}

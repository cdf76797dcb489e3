package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	// recoveryTime is how soon a port must accept again once its pod is back.
	recoveryTime = 2 * time.Second
	// impatience is how long a client of a silent pod allows for its connect.
	impatience = 200 * time.Millisecond
	visitors   = 5
)

// mortal has one pod, whose server stops or falls silent, and returns, with no change in the API.
var mortal = service{"mortal", 30005}

// mortalServer greets each client with one byte.
type mortalServer struct {
	pod      *cluster.Pod
	listener *net.TCPListener
}

func (s *soak) setUpMortal(ctx context.Context, far *cluster.Node) error {
	pod, err := far.AddPod(ctx, cluster.PodConfig{Name: mortal.name})
	if err != nil {
		return err
	}
	s.mortal = &mortalServer{pod: pod}
	return errors.Join(s.mortal.start(), s.createService(ctx, mortal), s.writeFixedSlice(ctx, mortal, pod.IPv4().String()))
}

func (m *mortalServer) start() error {
	listener, err := m.pod.Listen("tcp", fmt.Sprint(":", podPort))
	if err != nil {
		return err
	}
	m.listener = listener.(*net.TCPListener)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_, _ = conn.Write([]byte{1})
			_ = conn.Close()
		}
	}()
	return nil
}

func (m *mortalServer) stop() error {
	return m.listener.Close()
}

func (m *mortalServer) mute() error {
	_, err := m.pod.Run(context.Background(), "nft", "add table ip deaf; add chain ip deaf in { type filter hook input priority 0; policy drop; }")
	return err
}

func (m *mortalServer) unmute() error {
	_, err := m.pod.Run(context.Background(), "nft", "delete table ip deaf")
	return err
}

// dieAndReturn goes on until ctx ends, but has each kind of outage at least once.
func (s *soak) dieAndReturn(ctx context.Context) error {
	for first := true; first || ctx.Err() == nil; first = false {
		if err := errors.Join(s.stopAndReturn(), s.fallSilentAndReturn()); err != nil {
			return fmt.Errorf("with the pod that dies and returns: %w", err)
		}
	}
	return nil
}

func (s *soak) stopAndReturn() error {
	if err := s.mortal.stop(); err != nil {
		return err
	}
	// Only this first client may be accepted.
	_ = s.visit()
	for range visitors {
		time.Sleep(dwell)
		if err := s.connectOnly(patience); !errors.Is(err, syscall.ECONNREFUSED) {
			s.tally.explain(misled, fmt.Sprint("its connect ended with ", err))
		}
	}
	if err := s.mortal.start(); err != nil {
		return err
	}
	s.expectRecovery(returnsFromStop)
	return nil
}

func (s *soak) fallSilentAndReturn() error {
	if err := s.mortal.mute(); err != nil {
		return err
	}
	err := s.await(context.Background(), "the port to hold SYNs back", func(context.Context) (bool, error) {
		return os.IsTimeout(s.connectOnly(impatience)), nil
	})
	if err := errors.Join(err, s.mortal.unmute()); err != nil {
		return err
	}
	s.expectRecovery(returnsFromSilence)
	return nil
}

func (s *soak) expectRecovery(counts event) {
	time.Sleep(recoveryTime)
	for range visitors {
		if err := s.visit(); err != nil {
			s.tally.explain(failedAfterRecovery, err.Error())
		}
	}
	s.tally.add(counts)
}

func (s *soak) dialMortal(timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return s.node.Dial(ctx, "tcp", mortal.overIPv4())
}

func (s *soak) connectOnly(timeout time.Duration) error {
	conn, err := s.dialMortal(timeout)
	if err != nil {
		return err
	}
	return conn.Close()
}

// visit returns nil if the pod has greeted a new client.
func (s *soak) visit() error {
	conn, err := s.dialMortal(patience)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, err = io.ReadFull(conn, make([]byte, 1))
	return err
}

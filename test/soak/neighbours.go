package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	// maxFiles is low, so that the bad neighbours soon meet their bounds.
	maxFiles = 2048
	// floodSockets is twice the UDP flows that maxFiles allows.
	floodSockets = 450
	// hoardedStreams are stalled at a time.
	hoardedStreams = 8
	lateReply      = 700 * time.Millisecond
	// nowhere is routed to a host that drops its packets.
	nowhere = "198.18.0.0/24"
)

// The bad neighbours are served over IPv4.
var (
	// silent has endpoints that drop SYNs.
	silent = service{"silent", 30003}
	// greedy sends without end to a client that asks, and answers datagrams late.
	greedy = service{"greedy", 30004}
)

func (svc service) overIPv4() string {
	return netip.AddrPortFrom(loopbacks[0], svc.nodePort).String()
}

func (s *soak) setUpNeighbours(ctx context.Context, far *cluster.Node) error {
	pod, err := far.AddPod(ctx, cluster.PodConfig{Name: "greedy"})
	if err != nil {
		return err
	}
	listener, listenErr := pod.Listen("tcp", fmt.Sprint(":", podPort))
	packets, packetErr := pod.ListenPacket("udp", fmt.Sprint(":", podPort))
	sink, sinkErr := s.cluster.AddHost(ctx, "sink", cluster.IPv4Only)
	if err := errors.Join(listenErr, packetErr, sinkErr); err != nil {
		return err
	}
	go serveGreedily(listener)
	go echoLate(packets)

	_, dropErr := sink.Run(ctx, "ip", "route", "add", "blackhole", nowhere)
	_, routeErr := s.node.Run(ctx, "ip", "route", "add", nowhere, "via", sink.IPv4().String())
	return errors.Join(dropErr, routeErr, s.createService(ctx, silent), s.createService(ctx, greedy),
		s.writeFixedSlice(ctx, greedy, pod.IPv4().String()))
}

func silentAddresses() (addresses []string) {
	for addr := netip.MustParsePrefix(nowhere).Addr().Next(); len(addresses) < 50; addr = addr.Next() {
		addresses = append(addresses, addr.String())
	}
	return addresses
}

func serveGreedily(listener net.Listener) {
	for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
		go func() {
			if _, err := conn.Read(make([]byte, 1)); err == nil {
				_, _ = io.Copy(conn, contents(0))
			}
			_ = conn.Close()
		}()
	}
}

func echoLate(conn net.PacketConn) {
	for {
		datagram := make([]byte, 8)
		n, from, err := conn.ReadFrom(datagram)
		if err != nil {
			return
		}
		time.AfterFunc(lateReply, func() { _, _ = conn.WriteTo(datagram[:n], from) })
	}
}

// startNeighbours has the bad neighbours do their worst until ctx ends, with kube-proxy's log stalled.
func (s *soak) startNeighbours(ctx context.Context, clients *sync.WaitGroup) {
	context.AfterFunc(ctx, s.proxy.StallLog())
	every := func(interval time.Duration, step func()) {
		clients.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(interval) {
				clients.Go(step)
			}
		})
	}
	every(10*time.Millisecond, func() { s.waitInVain(ctx) })
	every(500*time.Millisecond, func() { s.watchSilentQueue(ctx) })
	every(4*time.Second/hoardedStreams, func() { s.hoard(ctx) })
	every(5*time.Millisecond, func() { s.closeFirst(ctx) })
	for i := range uint64(floodSockets) {
		clients.Go(func() { s.flood(ctx, i) })
	}
}

// waitInVain gives up on the silent Service after two seconds. By then it has more
// clients waiting than fit in its share.
func (s *soak) waitInVain(ctx context.Context) {
	// With the highest TTL it gets past a port that holds SYNs back, like the clients of an outage's first second.
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = syscall.SetsockoptInt(int(fd), syscall.IPPROTO_IP, syscall.IP_TTL, 255) })
	}}
	var conn net.Conn
	err := s.node.Do(func() (err error) {
		// A dial that is cancelled may end in a FIN, after which the proxy must go on waiting.
		conn, err = dialer.DialContext(context.WithoutCancel(ctx), "tcp", silent.overIPv4())
		return err
	})
	if err == nil {
		defer reset(conn.(*net.TCPConn))
		_ = conn.SetDeadline(time.Now().Add(2 * time.Second))
		_, err = conn.Read(make([]byte, 1))
	}
	if errors.Is(err, syscall.ECONNRESET) {
		s.tally.explain(resetWhileWaiting, err.Error())
	}
}

// watchSilentQueue notes whether the silent Service's waiting clients have their share of the descriptors.
func (s *soak) watchSilentQueue(ctx context.Context) {
	// A proxy that keeps up has fewer than this in the queue.
	const backlog = 10
	listener, _ := s.node.Run(ctx, "ss", "-Hltn", "src", silent.overIPv4())
	var queued int
	_, _ = fmt.Sscanf(listener, "LISTEN %d", &queued)
	if queued >= backlog {
		s.tally.add(leftInQueue)
	}
}

// hoard starts a download, and stops reading.
func (s *soak) hoard(ctx context.Context) {
	conn, err := s.node.Dial(ctx, "tcp", greedy.overIPv4())
	if err != nil {
		return
	}
	defer reset(conn.(*net.TCPConn))
	_ = conn.SetDeadline(time.Now().Add(patience))
	_, _ = conn.Write([]byte{0})
	if _, err := io.CopyN(io.Discard, conn, 1<<20); err == nil {
		s.tally.add(hoarded)
		time.Sleep(4 * time.Second)
	}
}

func (s *soak) closeFirst(ctx context.Context) {
	if conn, err := s.node.Dial(ctx, "tcp", greedy.overIPv4()); err == nil && conn.Close() == nil {
		s.tally.add(closedFirst)
	}
}

// flood is one of more sockets than there may be flows. Each asks for its own number.
func (s *soak) flood(ctx context.Context, number uint64) {
	time.Sleep(time.Duration(number) * 2 * lateReply / floodSockets)
	conn, err := s.node.Dial(ctx, "udp", greedy.overIPv4())
	if err != nil {
		return
	}
	defer func() { _ = conn.Close() }()
	s.tally.add(udpSockets)
	for question, reply := binary.BigEndian.AppendUint64(nil, number), make([]byte, 16); ctx.Err() == nil; {
		_, _ = conn.Write(question)
		_ = conn.SetReadDeadline(time.Now().Add(lateReply + lateReply/4))
		switch n, err := conn.Read(reply); {
		case err != nil:
			s.tally.add(lateReplyLost)
		case !bytes.Equal(reply[:n], question):
			s.tally.explain(corrupted, fmt.Sprintf("client %d of the flood got the reply %x", number, reply[:n]))
		}
	}
}

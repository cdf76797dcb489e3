// Package load holds the two ends of the benchmark's traffic. Each runs as a
// process of its own, so that they share no scheduler and no namespace.
package load

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/net/ipv4"
)

const (
	// Port is where the server listens, for TCP and UDP.
	Port = 8080
	// messageSize is the size of every request and of every echo.
	messageSize = 64
	// bulkBuffer is the size of each read and write of a bulk stream.
	bulkBuffer = 256 << 10
	// patience is how long an answer may take before that is a failure.
	patience = 3 * time.Second
)

// request is the first byte of a message, and says what the server does with it.
type request byte

const (
	echo         request = 'e'
	echoAndClose request = 'c'
	stream       request = 's'
	discard      request = 'd'
	report       request = 'r'
)

func (r request) message() []byte {
	message := make([]byte, messageSize)
	message[0] = byte(r)
	return message
}

// Totals is what a server has done since it started.
type Totals struct {
	// Streamed is the bytes of bulk streams that its sockets have taken.
	Streamed int64
	// Discarded is the one-way datagrams that it has received.
	Discarded int64
}

type server struct {
	streamed, discarded atomic.Int64
}

// Serve answers clients until it fails.
func Serve() error {
	packets, err := net.ListenUDP("udp4", &net.UDPAddr{Port: Port})
	if err != nil {
		return err
	}
	// Datagrams should be lost in the path that is measured, not here.
	if err := packets.SetReadBuffer(4 << 20); err != nil {
		return err
	}
	listener, err := listenTCP()
	if err != nil {
		return err
	}
	var s server
	failed := make(chan error, 2)
	go func() { failed <- s.serveDatagrams(packets) }()
	go func() { failed <- s.accept(listener) }()
	return <-failed
}

func listenTCP() (net.Listener, error) {
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp4", fmt.Sprintf(":%d", Port))
}

func (s *server) accept(listener net.Listener) error {
	bulk := make([]byte, bulkBuffer)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go s.serveConn(conn, bulk)
	}
}

// serveConn reports no error: the client counts what fails.
func (s *server) serveConn(conn net.Conn, bulk []byte) {
	defer func() { _ = conn.Close() }()
	message := make([]byte, messageSize)
	for {
		_, err := io.ReadFull(conn, message)
		if err != nil {
			return
		}
		switch request(message[0]) {
		case echo:
			_, err = conn.Write(message)
		case echoAndClose:
			_, _ = conn.Write(message)
			return
		case report:
			err = binary.Write(conn, binary.BigEndian, Totals{Streamed: s.streamed.Load(), Discarded: s.discarded.Load()})
		case discard:
			for buffer := make([]byte, bulkBuffer); err == nil; {
				_, err = conn.Read(buffer)
			}
		case stream:
			for err == nil {
				var n int
				n, err = conn.Write(bulk)
				s.streamed.Add(int64(n))
			}
		default:
			return
		}
		if err != nil {
			return
		}
	}
}

func (s *server) serveDatagrams(conn *net.UDPConn) error {
	batch := make([]ipv4.Message, 64)
	for i := range batch {
		batch[i].Buffers = [][]byte{make([]byte, messageSize)}
	}
	batches := ipv4.NewPacketConn(conn)
	for {
		n, err := batches.ReadBatch(batch, 0)
		if err != nil {
			return err
		}
		for _, m := range batch[:n] {
			if request(m.Buffers[0][0]) == discard {
				s.discarded.Add(1)
			} else if _, err := conn.WriteTo(m.Buffers[0][:m.N], m.Addr); err != nil {
				return err
			}
		}
	}
}

// AskTotals asks the server at the other end of conn.
func AskTotals(conn net.Conn) (Totals, error) {
	var totals Totals
	if err := send(conn, report); err != nil {
		return totals, err
	}
	err := binary.Read(conn, binary.BigEndian, &totals)
	return totals, err
}

// Ping makes one round trip to the server at the other end of conn.
func Ping(conn net.Conn) error {
	return PingWithin(conn, patience)
}

// PingWithin is Ping for an answer that may take long.
func PingWithin(conn net.Conn, timeout time.Duration) error {
	if err := errors.Join(send(conn, echo), conn.SetDeadline(time.Now().Add(timeout))); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, make([]byte, messageSize))
	return err
}

// StartStream has the server at the other end of conn send without end.
func StartStream(conn net.Conn) error {
	return send(conn, stream)
}

func send(conn net.Conn, r request) error {
	if err := conn.SetDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	_, err := conn.Write(r.message())
	return err
}

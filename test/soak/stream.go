package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
	"time"
)

const chunkSize = 64 << 10

var (
	errCorrupt   = errors.New("wrong bytes")
	errEarlyEOF  = errors.New("a clean end before the last byte")
	errAbandoned = errors.New("abandoned on purpose")
)

// seal appends a checksum.
func seal(message []byte) []byte {
	return binary.BigEndian.AppendUint32(message, crc32.ChecksumIEEE(message))
}

func intact(sealed []byte) bool {
	end := len(sealed) - crc32.Size
	return end >= 0 && binary.BigEndian.Uint32(sealed[end:]) == crc32.ChecksumIEEE(sealed[:end])
}

// stream is one direction of a connection. Its bytes follow from its seed, so
// the receiver checks each one as it comes, even in a stream that is then cut.
type stream struct {
	Seed uint64
	Size int64
	// SendOver and ReadOver spread the work over a time.
	SendOver, ReadOver time.Duration
	// Abandon has the sender reset the connection halfway.
	Abandon bool
}

// exchange is what a client sends first, sealed.
type exchange struct {
	ID       uint64
	Up, Down stream
}

func (x exchange) writeTo(conn net.Conn) error {
	header, err := binary.Append(nil, binary.BigEndian, x)
	if err != nil {
		return err
	}
	_, err = conn.Write(seal(header))
	return err
}

func readExchange(conn net.Conn) (x exchange, err error) {
	header := make([]byte, binary.Size(x)+crc32.Size)
	_, err = io.ReadFull(conn, header)
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return x, fmt.Errorf("%w of the header", errEarlyEOF)
	case err != nil:
		return x, err
	case !intact(header):
		return x, fmt.Errorf("%w in the header", errCorrupt)
	}
	_, err = binary.Decode(header, binary.BigEndian, &x)
	return x, err
}

func contents(seed uint64) *rand.ChaCha8 {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], seed)
	return rand.NewChaCha8(key)
}

// pace sleeps until done bytes are due.
func (s stream) pace(start time.Time, over time.Duration, done int64) {
	time.Sleep(time.Until(start.Add(over * time.Duration(done) / time.Duration(max(s.Size, 1)))))
}

// send half-closes only after the last byte, so any earlier EOF is the proxy's.
func (s stream) send(conn *net.TCPConn) error {
	source, sizes := contents(s.Seed), rand.New(rand.NewPCG(s.Seed, 0))
	buffer, start := make([]byte, min(chunkSize, s.Size)), time.Now()
	for sent := int64(0); sent < s.Size; {
		chunk := buffer[:min(1+sizes.Int64N(chunkSize), s.Size-sent)]
		if s.Abandon && sent+int64(len(chunk)) > s.Size/2 {
			return errAbandoned
		}
		_, _ = source.Read(chunk) // It never fails.
		if _, err := conn.Write(chunk); err != nil {
			return err
		}
		sent += int64(len(chunk))
		s.pace(start, s.SendOver, sent)
	}
	return conn.CloseWrite()
}

func (s stream) receive(conn net.Conn) (received int64, err error) {
	source, start := contents(s.Seed), time.Now()
	got, want := make([]byte, min(chunkSize, s.Size+1)), make([]byte, min(chunkSize, s.Size+1))
	for {
		n, err := conn.Read(got)
		_, _ = source.Read(want[:n]) // It never fails.
		if received+int64(n) > s.Size || !bytes.Equal(got[:n], want[:n]) {
			return received, fmt.Errorf("%w among the %d after byte %d of %d", errCorrupt, n, received, s.Size)
		}
		received += int64(n)
		switch {
		case errors.Is(err, io.EOF) && received < s.Size:
			return received, fmt.Errorf("%w: %d of %d", errEarlyEOF, received, s.Size)
		case errors.Is(err, io.EOF):
			return received, nil
		case err != nil:
			return received, err
		}
		s.pace(start, s.ReadOver, received)
	}
}

// trade sends and receives at once. It returns the bytes that it verified, and
// the error that says most about the proxy.
func trade(conn *net.TCPConn, out, in stream) (int64, error) {
	sending := make(chan error)
	go func() {
		err := out.send(conn)
		if errors.Is(err, errAbandoned) {
			reset(conn)
		}
		sending <- err
	}()
	received, err := in.receive(conn)
	if err != nil {
		reset(conn)
	}
	sendErr := <-sending
	switch {
	case errors.Is(err, errEarlyEOF) && errors.Is(sendErr, syscall.ECONNRESET):
		// A socket reports a reset once. If the write took it, the read sees EOF.
		// A reset that follows a real FIN is reported as EPIPE.
		return received, sendErr
	case err == nil, errors.Is(err, net.ErrClosed):
		return received, errors.Join(err, sendErr)
	}
	return received, err
}

// reset fails only on a connection that is closed already.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// finish closes a connection, and lets the peer know whether all went well.
func finish(conn *net.TCPConn, err error) {
	if err != nil {
		reset(conn)
	}
	_ = conn.Close()
}

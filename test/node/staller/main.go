//go:build linux

// Command staller is both ends of many streams that nobody reads. The node suite runs it in the guest.
//
//	staller serve PORT
//	staller download|push ADDRESS COUNT
//
// A client prints "stalled" once it has its streams, and "cut" with the error if one ends.
// Both exit by themselves after ten minutes.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"
)

const lifetime = 10 * time.Minute

var chunk = make([]byte, 64<<10)

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "serve":
		time.AfterFunc(lifetime, func() { os.Exit(0) })
		err = serve(args[1])
	case len(args) == 3 && (args[0] == "download" || args[0] == "push"):
		err = stall(args[0], args[1], args[2])
	default:
		err = errors.New("usage: staller serve PORT, or staller download|push ADDRESS COUNT")
	}
	if err != nil {
		fmt.Println("error:", err)
		os.Exit(1)
	}
}

// smallBuffers leaves the relay's sockets as the only ones that could hold much.
func smallBuffers(_, _ string, raw syscall.RawConn) (err error) {
	controlErr := raw.Control(func(fd uintptr) {
		err = errors.Join(
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 32<<10),
			syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, 16<<10),
		)
	})
	return errors.Join(controlErr, err)
}

func serve(port string) error {
	config := net.ListenConfig{Control: smallBuffers}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp", ":"+port)
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer func() { _ = conn.Close() }()
			direction := make([]byte, 1)
			if _, err := conn.Read(direction); err != nil {
				return
			}
			// The answer tells the client that the stream is there.
			_, _ = conn.Write(direction)
			if direction[0] == 'd' {
				_ = flood(conn)
			} else {
				_ = awaitEnd(conn)
			}
		}()
	}
}

func stall(direction, address, countText string) error {
	count, err := strconv.Atoi(countText)
	if err != nil {
		return err
	}
	dialer := net.Dialer{Control: smallBuffers}
	for i := range count {
		conn, err := dialer.Dial("tcp", address)
		if err != nil {
			return fmt.Errorf("stream %d: %w", i, err)
		}
		_, writeErr := conn.Write([]byte(direction[:1]))
		_, readErr := conn.Read(make([]byte, 1))
		if err := errors.Join(writeErr, readErr); err != nil {
			return fmt.Errorf("stream %d: %w", i, err)
		}
		hold := awaitEnd
		if direction == "push" {
			hold = flood
		}
		go func() { fmt.Println("cut:", hold(conn)) }()
	}
	fmt.Println("stalled")
	time.Sleep(lifetime)
	return nil
}

func flood(conn net.Conn) error {
	for {
		if _, err := conn.Write(chunk); err != nil {
			return err
		}
	}
}

// awaitEnd returns a connection's error, and reads none of its bytes.
func awaitEnd(conn net.Conn) error {
	raw, err := conn.(*net.TCPConn).SyscallConn()
	if err != nil {
		return err
	}
	var errno int
	err = raw.Read(func(fd uintptr) bool {
		errno, _ = syscall.GetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_ERROR)
		return errno != 0
	})
	return errors.Join(err, syscall.Errno(errno))
}

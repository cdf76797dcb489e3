package sock

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// pollable is a socket of package net, or an os.File.
type pollable interface {
	syscall.Conn
	SetDeadline(time.Time) error
	Close() error
}

// Conn is a socket on which a goroutine can wait without holding a buffer.
type Conn struct {
	// FD is valid until the Conn is closed, so only its owner may use it.
	FD   int
	file pollable
	raw  syscall.RawConn
}

// NewConn takes over an open socket.
func NewConn(file pollable) *Conn {
	c := &Conn{file: file}
	// These fail only for a file that is closed.
	c.raw, _ = file.SyscallConn()
	_ = c.raw.Control(func(fd uintptr) { c.FD = int(fd) })
	return c
}

// FromFD takes over a socket that is in non-blocking mode.
func FromFD(fd int) *Conn {
	return NewConn(os.NewFile(uintptr(fd), "socket"))
}

// Close frees the descriptor, whatever the kernel says. It ends the waits on c.
func (c *Conn) Close() {
	_ = c.file.Close()
}

// AwaitReadable calls done, and again after each event that concerns a reader, until it
// returns true. An event is told once: done must leave nothing that it has been told of.
func (c *Conn) AwaitReadable(done func(fd uintptr) bool) error {
	return c.raw.Read(done)
}

// AwaitWritable returns once c has room, or has failed.
func (c *Conn) AwaitWritable() error {
	// Besides its answer, a poll makes the kernel tell of room when that comes.
	return c.raw.Write(func(fd uintptr) bool { return Poll(int(fd), unix.POLLOUT) != 0 })
}

// Interrupt makes the waits on c fail, now and until Resume.
func (c *Conn) Interrupt() {
	_ = c.file.SetDeadline(time.Unix(1, 0))
}

// Resume undoes Interrupt.
func (c *Conn) Resume() {
	_ = c.file.SetDeadline(time.Time{})
}

// Go runs task on a goroutine. stop cancels the task's context, interrupts its waits
// on c, and returns once it has ended. stop may be called again, but not concurrently.
func (c *Conn) Go(task func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		task(ctx)
	}()
	return func() {
		cancel()
		c.Interrupt()
		<-ended
		c.Resume()
	}
}

// Poll returns those of the events that hold now, and POLLERR and POLLHUP if they do.
func Poll(fd int, events int16) int16 {
	request := [...]unix.PollFd{{Fd: int32(fd), Events: events}}
	// A signal makes this fail only if there is no event.
	_, _ = unix.Poll(request[:], 0)
	return request[0].Revents
}

// TakeError returns the socket's pending error, and clears it.
func TakeError(fd int) error {
	errno, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ERROR)
	if err == nil && errno != 0 {
		return unix.Errno(errno)
	}
	return err
}

// WouldBlock reports whether a call should be made again after the next event.
func WouldBlock(err error) bool {
	return errors.Is(err, unix.EAGAIN)
}

func setOption(fd, level, option, value int) error {
	return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, value))
}

// control is for package net, which calls it before it binds or connects a socket.
func control(prepare func(fd int) error) func(network, address string, raw syscall.RawConn) error {
	return func(_, _ string, raw syscall.RawConn) error {
		var err error
		controlErr := raw.Control(func(fd uintptr) { err = prepare(int(fd)) })
		return errors.Join(controlErr, err)
	}
}

// cause leaves out the addresses that package net puts in an error. Reports give them apart.
func cause(err error) error {
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return opErr.Err
	}
	return err
}

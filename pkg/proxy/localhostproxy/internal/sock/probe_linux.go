package sock

import (
	"context"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"
)

// Probe returns no error if a SYN is accepted, and ErrSilent if ctx is done before an
// answer. The source is zero if none was sent.
//
// The server sees no connection. The kernel keeps the handshake's last packet back for
// 200 ms, and a reset goes out in its place.
func Probe(ctx context.Context, to netip.AddrPort, prepare func(fd int) error) (source netip.AddrPort, err error) {
	conn, source, err := StartConnect(netip.AddrPort{}, to, func(fd int) error {
		return errors.Join(setOption(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0), prepare(fd))
	})
	if err != nil {
		return source, err
	}
	defer conn.Reset()
	stop := context.AfterFunc(ctx, conn.Interrupt)
	defer stop()
	err = conn.AwaitWritable()
	// This process may have been kept waiting until after the answer and the deadline.
	if err != nil && Poll(conn.FD, unix.POLLOUT) == 0 {
		return source, ErrSilent
	}
	return source, os.NewSyscallError("connect", TakeError(conn.FD))
}

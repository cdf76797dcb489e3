package sock

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Buffers bounds the memory of a TCP socket, in bytes as the kernel charges them.
// Left alone, it follows tcp_rmem and tcp_wmem, which often allow tens of megabytes.
// The zero Buffers leaves it alone.
type Buffers struct {
	Receive, Send int
}

// Set fixes the sizes of a socket's buffers, before its handshake or after.
func (b Buffers) Set(fd int) error {
	if b == (Buffers{}) {
		return nil
	}
	// The kernel cuts these down to rmem_max and wmem_max, and then doubles them.
	err := errors.Join(
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, b.Receive/2),
		setOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, b.Send/2),
	)
	if err == nil && receiveBuffer(fd) < b.Receive {
		err = growReceiveBuffer(fd, b.Receive)
	}
	// The handshake has limited the window to the buffer of that time.
	return errors.Join(err, setOption(fd, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, b.Receive))
}

// SetIfExceeded is Set for a new socket whose receive buffer starts larger. Any other
// grows only as it is read, so Set can wait until then.
func (b Buffers) SetIfExceeded(fd int) error {
	if receiveBuffer(fd) <= b.Receive {
		return nil
	}
	return b.Set(fd)
}

func receiveBuffer(fd int) int {
	size, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	return size
}

// growReceiveBuffer goes by tcp_rmem in place of rmem_max, whose usual 208 KiB would
// hold a download from another zone to a quarter of the speed. The kernel grows a
// buffer that is not locked until it fits the low-water mark.
func growReceiveBuffer(fd, size int) error {
	if err := setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0); err != nil {
		// Before Linux 5.14 the buffer cannot be locked again, so it stays small.
		return nil
	}
	// How much buffer a byte is thought to need differs between kernels, so ask first.
	err := setOption(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, size/4)
	mark := int64(size/4) * int64(size) / int64(max(receiveBuffer(fd), 1))
	return errors.Join(err,
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, int(mark)),
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, 1),
		setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, unix.SOCK_RCVBUF_LOCK|unix.SOCK_SNDBUF_LOCK),
	)
}

package sock

import (
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

// These calls bound the memory of a TCP socket. Left alone, that follows tcp_rmem and
// tcp_wmem, which often allow tens of megabytes. Sizes are as the kernel charges them.

// QuietBuffer is the kernel's usual receive buffer for a new socket. It grows only as it is read.
const QuietBuffer = 128 << 10

// capNewBuffer is for a socket that has sent its part of the handshake, which settles how
// large a window can ever be. It undoes a tcp_rmem that makes every buffer start large.
func capNewBuffer(fd int) {
	if receiveBuffer(fd) > 2*QuietBuffer {
		fixReceiveBuffer(fd, QuietBuffer)
	}
}

// CapReceiveBuffer leaves the kernel to size the buffer until that has outgrown limit.
// From then on the buffer is fixed.
func CapReceiveBuffer(fd, limit int) {
	if receiveBuffer(fd) > limit {
		fixReceiveBuffer(fd, limit)
	}
}

// ResizeReceiveBuffer is CapReceiveBuffer for a limit that may have risen. The kernel would not
// grow a buffer back that has once been cut down, so one that is fixed gets the whole limit.
func ResizeReceiveBuffer(fd, limit int) {
	// Before Linux 5.14 this cannot be asked, and such a buffer could not grow far anyway.
	locks, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK)
	if locks&unix.SOCK_RCVBUF_LOCK != 0 || receiveBuffer(fd) > limit {
		fixReceiveBuffer(fd, limit)
	}
}

func receiveBuffer(fd int) int {
	size, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	return size
}

// fixReceiveBuffer never makes it larger than size. If a call fails, the stream is only slower.
func fixReceiveBuffer(fd, size int) {
	// The kernel cuts this down to rmem_max, and then doubles it.
	_ = setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, size/2)
	if receiveBuffer(fd) < size-1 {
		_ = growReceiveBuffer(fd, size)
	}
	// The window is otherwise held to the buffer that the socket had before.
	_ = setOption(fd, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, size)
}

// growReceiveBuffer goes by tcp_rmem in place of rmem_max, whose usual 208 KiB would
// hold a download from another zone to a fraction of its speed. The kernel grows a
// buffer that is not locked until it fits the low-water mark.
func growReceiveBuffer(fd, size int) error {
	if err := setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0); err != nil {
		// Before Linux 5.14 the buffer cannot be locked again, so it stays small.
		return nil
	}
	// How much buffer a byte is thought to need differs between kernels, so ask first.
	err := setOption(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, size/4)
	mark := int64(size/4) * int64(size-size/64) / int64(max(receiveBuffer(fd), 1))
	return errors.Join(err,
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, int(mark)),
		setOption(fd, unix.SOL_SOCKET, unix.SO_RCVLOWAT, 1),
		setOption(fd, unix.SOL_SOCKET, unix.SO_BUF_LOCK, unix.SOCK_RCVBUF_LOCK),
	)
}

// LimitUnsent has a socket count as full once it holds about so many bytes that it has yet to
// send. That bounds it when its peer stops reading, and leaves the kernel to size what is in flight.
func LimitUnsent(fd, limit int) {
	// Every kernel that Kubernetes runs on has this option.
	_ = setOption(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, limit)
}

// SendRoom estimates how many bytes a socket will take now, given its LimitUnsent. It returns 0
// only where poll agrees that the socket is not writable.
func SendRoom(fd, unsentLimit int) (int, error) {
	info, infoErr := memoryInfo(fd)
	unsent, unsentErr := unix.IoctlGetUint32(fd, unix.SIOCOUTQNSD)
	queued := int(info[unix.SK_MEMINFO_WMEM_QUEUED])
	free := int(info[unix.SK_MEMINFO_SNDBUF]) - queued
	if err := errors.Join(infoErr, unsentErr); err != nil {
		return 0, err
	}
	if free < queued/2 || 2*int(unsent) >= unsentLimit {
		return 0, nil
	}
	// The kernel charges its own bookkeeping to the buffer too.
	return min(free-free/8, unsentLimit-int(unsent)), nil
}

// Held returns the memory of the bytes that wait in one socket to be read, and in another to be delivered.
func Held(receiver, sender int) int {
	received, _ := memoryInfo(receiver)
	sending, _ := memoryInfo(sender)
	return int(received[unix.SK_MEMINFO_RMEM_ALLOC]) + int(sending[unix.SK_MEMINFO_WMEM_QUEUED])
}

// Path returns the shortest round trip to a socket's peer so far, and the largest segment that the peer may send.
func Path(fd int) (roundTrip time.Duration, segment int) {
	info := tcpInfo(fd)
	// The first is all ones until there is a sample, and the second is 0.
	return time.Duration(min(info.Min_rtt, info.Rtt)) * time.Microsecond, int(info.Advmss)
}

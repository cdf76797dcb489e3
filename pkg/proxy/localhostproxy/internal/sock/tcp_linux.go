package sock

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// prepareStream sets the options that a relayed socket needs from its first moment.
func prepareStream(fd int) error {
	// Unless we say otherwise, an end is a failure: the kernel then sends a reset even
	// when this process is killed.
	err := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	return errors.Join(
		os.NewSyscallError("setsockopt", err),
		// The sender has decided when to send; do not hold its bytes back again.
		setOption(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
		// Otherwise the kernel takes urgent bytes out of the stream.
		setOption(fd, unix.SOL_SOCKET, unix.SO_OOBINLINE, 1),
	)
}

// KeepAlive has a peer that has been silent for Idle probed every Interval, and
// given up after so many Probes without an answer.
type KeepAlive struct {
	Idle, Interval time.Duration
	Probes         int
}

// Set replaces a socket's keep-alive.
func (k KeepAlive) Set(fd int) error {
	return errors.Join(
		setOption(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, k.Probes),
		setOption(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, int(k.Interval/time.Second)),
		setOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1),
		// Set last, this counts from the peer's last packet, and not from now.
		setOption(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, int(k.Idle/time.Second)),
	)
}

// Finish closes c, and leaves the kernel to deliver what is queued. If that fails the
// peer gets a reset, which is then the truth.
func (c *Conn) Finish() {
	_ = unix.SetsockoptLinger(c.FD, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{})
	c.Close()
}

// Reset closes c with a reset. It does not leave that to close, because another
// process may have a copy of the socket.
func (c *Conn) Reset() {
	disconnect(c.FD)
	c.Close()
}

// tcpInfo is all zeroes if the kernel does not answer.
func tcpInfo(fd int) *unix.TCPInfo {
	info, _ := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return info
}

// Arrival returns how long a client that has just been accepted was in the queue,
// and whether it has reset meanwhile without having sent a byte.
func Arrival(fd int) (queued time.Duration, left bool) {
	info := tcpInfo(fd)
	// Nothing has been sent, so this counts from the handshake.
	queued = time.Duration(info.Last_data_sent) * time.Millisecond
	return queued, info.State == unix.BPF_TCP_CLOSE && info.Bytes_received == 0
}

// HasReceivedFIN works even after a reset, given how many bytes have been read from fd.
func HasReceivedFIN(fd int, read int64) bool {
	unread, _ := unix.IoctlGetUint32(fd, unix.SIOCINQ)
	// The kernel counts a FIN as one more byte.
	return int64(tcpInfo(fd).Bytes_received) == read+int64(unread)+1
}

// Unacknowledged returns how many of the bytes written to fd its peer has yet to take.
func Unacknowledged(fd int) (int, error) {
	// The kernel writes a C int. A wider one would be wrong on big-endian machines.
	queued, err := unix.IoctlGetUint32(fd, unix.SIOCOUTQ)
	return int(queued), err
}

// Heard counts the packets that have come from fd's peer, and reports whether that
// owes one. A single probe of a closed window does not count, since its answer may be
// lost and the next is minutes away.
func Heard(fd int) (packets uint32, owed bool) {
	info := tcpInfo(fd)
	probed := info.Probes > 1 || info.Probes == 1 && info.Notsent_bytes == 0
	return info.Segs_in, info.Unacked > 0 || probed
}

// AtUrgentByte reports whether the next byte to be read was sent as urgent data.
func AtUrgentByte(fd int) bool {
	atMark, _ := unix.IoctlGetUint32(fd, unix.SIOCATMARK)
	return atMark != 0
}

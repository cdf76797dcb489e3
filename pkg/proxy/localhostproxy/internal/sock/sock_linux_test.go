package sock

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func bound(t *testing.T, s link.Socket) *Port {
	p, err := Bind(s, link.NoFilter{})
	nettest.Check(t, err)
	t.Cleanup(p.Unbind)
	return p
}

func awaitReadable(t *testing.T, fd int) {
	t.Helper()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(nettest.Patience.Milliseconds()))
		if n == 1 {
			return
		} else if !errors.Is(err, unix.EINTR) {
			t.Fatalf("the socket is not readable: %v", err)
		}
	}
}

func accepted(t *testing.T) (conn *Conn, client *net.TCPConn) {
	p := bound(t, link.Socket{Address: nettest.FreeAddress(t), Protocol: link.TCP})
	client = nettest.Dial(t, "tcp", p.Address).(*net.TCPConn)
	conn, from, err := p.Accept()
	nettest.Check(t, err)
	if from.String() != client.LocalAddr().String() {
		t.Errorf("the client is at %s, want %s", from, client.LocalAddr())
	}
	return conn, client
}

// acceptedAfterRefusing returns the first client of a port that was told so many times to refuse.
func acceptedAfterRefusing(t *testing.T, times int) *Conn {
	p := bound(t, link.Socket{Address: nettest.FreeAddress(t), Protocol: link.TCP})
	for range times {
		nettest.Check(t, p.Refuse())
	}
	nettest.Check(t, p.Reopen())
	nettest.Dial(t, "tcp", p.Address)
	conn, _, err := p.Accept()
	nettest.Check(t, err)
	t.Cleanup(conn.Close)
	return conn
}

// With loopback's own, a stalled stream counts for three times the memory.
func TestPortThatHasRefusedStillGetsSmallSegments(t *testing.T) {
	conn := acceptedAfterRefusing(t, 1)
	if _, segment := Path(conn.FD); segment > 16<<10 {
		t.Errorf("the client may send segments of %d bytes", segment)
	}
}

func TestPortThatWasToldTwiceToRefuseEndsNoLaterStream(t *testing.T) {
	conn := acceptedAfterRefusing(t, 2)
	if n, err := unix.Read(conn.FD, make([]byte, 1)); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("reading from a client that has yet to write gives %d, %v", n, err)
	}
}

func TestPlainCloseIsAResetAndAResetWaitsForNoCopyOfTheSocket(t *testing.T) {
	for _, test := range []struct {
		end    func(*Conn)
		copied bool
		want   error
	}{{(*Conn).Close, false, unix.ECONNRESET}, {(*Conn).Reset, true, unix.ECONNRESET}, {(*Conn).Finish, false, io.EOF}} {
		conn, client := accepted(t)
		if test.copied {
			duplicate, err := unix.Dup(conn.FD)
			nettest.Check(t, err)
			defer FromFD(duplicate).Close()
		}
		test.end(conn)
		if _, err := client.Read(make([]byte, 1)); !errors.Is(err, test.want) {
			t.Errorf("the stream ended with %v, want %v", err, test.want)
		}
	}
}

func TestUnacknowledgedCountsBytesInTheMachinesOwnOrder(t *testing.T) {
	conn, client := accepted(t)
	defer conn.Close()
	nettest.Mute(t, client)
	_, err := unix.Write(conn.FD, make([]byte, 300))
	nettest.Check(t, err)
	if queued, err := Unacknowledged(conn.FD); queued != 300 || err != nil {
		t.Errorf("got %d, %v; want 300", queued, err)
	}
}

func TestRefusingPortStaysOursAndCanAcceptAgain(t *testing.T) {
	for protocol, network := range map[link.Protocol]string{link.TCP: "tcp", link.UDP: "udp"} {
		s := link.Socket{Address: nettest.FreeAddress(t), Protocol: protocol}
		p := bound(t, s)
		nettest.Check(t, p.Refuse())
		if _, err := Bind(s, link.NoFilter{}); !errors.Is(err, unix.EADDRINUSE) {
			t.Errorf("binding over %s gives %v", s, err)
		}
		c, err := net.Dial(network, s.Address.String())
		if err == nil {
			nettest.Check(t, c.SetDeadline(time.Now().Add(nettest.Patience)))
			_, _ = c.Write([]byte("?"))
			_, err = c.Read(make([]byte, 1))
			_ = c.Close()
		}
		if !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("asking %s gives %v", s, err)
		}

		nettest.Check(t, p.Reopen())
		if _, err := p.bind(func(fd int) error { return setReuse(fd, 1) }); !errors.Is(err, unix.EADDRINUSE) {
			t.Errorf("sharing %s gives %v", s, err)
		}
		_, err = nettest.Dial(t, network, s.Address).Write([]byte("?"))
		nettest.Check(t, err)
		awaitReadable(t, p.FD)
	}
}

func TestEachDatagramComesWithItsSender(t *testing.T) {
	port := nettest.FreeAddress(t).Port()
	for _, host := range []string{"127.0.0.1", "::1"} {
		p := bound(t, link.Socket{Address: netip.AddrPortFrom(netip.MustParseAddr(host), port), Protocol: link.UDP})
		for range 3 {
			c := nettest.Dial(t, "udp", p.Address)
			_, err := io.WriteString(c, c.LocalAddr().String())
			nettest.Check(t, err)
		}
		var datagram Datagram
		for range 3 {
			awaitReadable(t, p.FD)
			nettest.Check(t, p.Receive(&datagram))
			if string(datagram.Payload) != datagram.From.String() {
				t.Errorf("the datagram of %s is said to come from %s", datagram.Payload, datagram.From)
			}
		}
	}
}

func TestBuffersThatAreSetLateStillWidenTheWindow(t *testing.T) {
	conn, client := accepted(t)
	defer conn.Close()
	// No more than the usual rmem_max allows.
	const size = 400 << 10
	fixReceiveBuffer(conn.FD, size)
	go func() { _, _ = client.Write(make([]byte, 8<<20)) }()
	for buffer, left := make([]byte, 64<<10), 8<<20; left > 0; {
		awaitReadable(t, conn.FD)
		n, err := unix.Read(conn.FD, buffer)
		nettest.Check(t, err)
		left -= n
	}
	if window := tcpInfo(conn.FD).Rcv_ssthresh; window < size/2 {
		t.Errorf("the window has grown to %d bytes, in a buffer of %d", window, size)
	}
}

func TestReceiveBufferReachesItsSizeBeyondRmemMaxAndStaysFixed(t *testing.T) {
	nettest.RequireNamespace(t)
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	nettest.Check(t, err)
	defer FromFD(fd).Close()
	option := func(name int) int {
		value, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, name)
		if errors.Is(err, unix.ENOPROTOOPT) {
			nettest.CannotRun(t, "the kernel lacks SO_BUF_LOCK")
		}
		nettest.Check(t, err)
		return value
	}
	nettest.Check(t, setOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 1<<29))
	size := 3 * min(option(unix.SO_RCVBUF), 1<<28)
	nettest.Check(t, os.WriteFile("/proc/sys/net/ipv4/tcp_rmem", fmt.Append(nil, "4096 131072 ", 2*size), 0))

	fixReceiveBuffer(fd, size)
	if locks := option(unix.SO_BUF_LOCK); locks != unix.SOCK_RCVBUF_LOCK || option(unix.SO_RCVLOWAT) != 1 {
		t.Errorf("the locks are %b, and the low-water mark is %d", locks, option(unix.SO_RCVLOWAT))
	}
	if got := option(unix.SO_RCVBUF); got > size || got < size-size/16 {
		t.Errorf("the buffer has %d bytes, want %d", got, size)
	}
}

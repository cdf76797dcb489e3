package localhostproxy

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/sock"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

// descriptors returns what each of the process's descriptors refers to, in a
// form like "socket:[1234]".
func descriptors(t testing.TB) map[int]string {
	// os.Open also starts the runtime's poller, which could pass for a leak later.
	dir, err := os.Open("/proc/self/fd")
	check(t, err)
	names, err := dir.Readdirnames(0)
	check(t, errors.Join(err, dir.Close()))
	files := make(map[int]string, len(names))
	for _, name := range names {
		fd, err := strconv.Atoi(name)
		check(t, err)
		if file, err := os.Readlink("/proc/self/fd/" + name); err == nil {
			files[fd] = file
		}
	}
	return files
}

// kernelSocket is one of the process's sockets, as the kernel describes it.
type kernelSocket struct {
	Socket
	fd     int
	remote netip.AddrPort
	// state is one of the BPF_TCP constants, for TCP.
	state   uint8
	isProbe bool
}

// kernelSockets asks each descriptor, because /proc/net omits TCP sockets that
// are bound but do not listen. It leaves out all but plain TCP and UDP.
func kernelSockets(t testing.TB) []kernelSocket {
	var sockets []kernelSocket
	for fd := range descriptors(t) {
		number, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL)
		protocol, known := map[int]v1.Protocol{unix.IPPROTO_TCP: v1.ProtocolTCP, unix.IPPROTO_UDP: v1.ProtocolUDP}[number]
		local, err := syscall.Getsockname(fd)
		if !known || err != nil {
			continue
		}
		remote, _ := syscall.Getpeername(fd)
		s := kernelSocket{Socket: Socket{sockaddr.AddrPort(local), protocol}, fd: fd, remote: sockaddr.AddrPort(remote)}
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			s.state = info.State
			quick, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_QUICKACK)
			s.isProbe = s.state == unix.BPF_TCP_SYN_SENT && quick == 0
		}
		sockets = append(sockets, s)
	}
	return sockets
}

// otherEnd returns the descriptor of the proxy's plain TCP socket that c is
// connected to.
func otherEnd(t testing.TB, c net.Conn) int {
	t.Helper()
	for _, s := range kernelSockets(t) {
		if s.Address.String() == c.RemoteAddr().String() && s.remote.String() == c.LocalAddr().String() {
			return s.fd
		}
	}
	t.Fatalf("no plain TCP socket is connected to %s", c.LocalAddr())
	return -1
}

// boundPorts returns the sockets in the NodePort range that are not
// connections, and whether each takes clients. A connection that has ended looks
// like one of them until it is closed.
func boundPorts(t testing.TB) map[Socket]bool {
	ports := map[Socket]bool{}
	for _, s := range kernelSockets(t) {
		switch port := s.Address.Port(); {
		case port < 30000 || port > 32767:
		case s.Protocol == v1.ProtocolUDP:
			ports[s.Socket] = !s.remote.IsValid()
		case s.state == unix.BPF_TCP_LISTEN || s.state == unix.BPF_TCP_CLOSE:
			ports[s.Socket] = ports[s.Socket] || s.state == unix.BPF_TCP_LISTEN
		}
	}
	return ports
}

// sysctl sets one of the network namespace's settings until the test ends.
func sysctl(t testing.TB, name, value string) {
	t.Helper()
	nettest.RequireNamespace(t)
	path := "/proc/sys/net/" + strings.ReplaceAll(strings.TrimPrefix(name, "net."), ".", "/")
	old, err := os.ReadFile(path)
	check(t, err)
	check(t, os.WriteFile(path, []byte(value), 0))
	t.Cleanup(func() { check(t, os.WriteFile(path, old, 0)) })
}

// assign adds an address to lo until remove is called or the test ends.
func assign(t testing.TB, addr netip.Addr) (remove func()) {
	t.Helper()
	nettest.RequireNamespace(t)
	lo, err := netlink.LinkByName("lo")
	check(t, err)
	entry := &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(addr.BitLen(), addr.BitLen())}, Flags: unix.IFA_F_NODAD}
	check(t, netlink.AddrAdd(lo, entry))
	t.Cleanup(func() { _ = netlink.AddrDel(lo, entry) })
	// For IPv6 that is left to a kernel thread, even without duplicate detection.
	eventually(t, "the address has its route", func() bool {
		routes, err := netlink.RouteGet(entry.IP)
		return err == nil && routes[0].Type == unix.RTN_LOCAL
	})
	return func() { check(t, netlink.AddrDel(lo, entry)) }
}

// awaitAcknowledged waits until the proxy's kernel has all that c has sent.
func awaitAcknowledged(t testing.TB, c *net.TCPConn) {
	t.Helper()
	eventuallyEqual(t, "bytes not acknowledged", 0, func() (queued int) {
		nettest.Control(t, c, func(fd int) (err error) {
			queued, err = sock.Unacknowledged(fd)
			return err
		})
		return queued
	})
}

// wantIdle waits for a spell in which the process uses next to no CPU. A busy
// machine can only make that come sooner.
func wantIdle(t testing.TB) {
	t.Helper()
	used := func() time.Duration {
		var usage unix.Rusage
		check(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	eventually(t, "the process is idle", func() bool {
		const spell = 250 * time.Millisecond
		before := used()
		time.Sleep(spell)
		return used()-before < spell/50
	})
}

func liveHeap() int {
	// The second collection empties the pools.
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// openSocket returns a socket that could be bound or connected to s.
func openSocket(s Socket) (int, error) {
	kinds := map[v1.Protocol]int{v1.ProtocolTCP: unix.SOCK_STREAM, v1.ProtocolUDP: unix.SOCK_DGRAM}
	return unix.Socket(sockaddr.Domain(s.Address), kinds[s.Protocol]|unix.SOCK_CLOEXEC, 0)
}

// activeOpens counts the TCP connections that have been begun in the network namespace.
func activeOpens(t testing.TB) int {
	text, err := os.ReadFile("/proc/net/snmp")
	check(t, err)
	var rows [][]string
	for line := range strings.Lines(string(text)) {
		if strings.HasPrefix(line, "Tcp:") {
			rows = append(rows, strings.Fields(line))
		}
	}
	count, err := strconv.Atoi(rows[1][slices.Index(rows[0], "ActiveOpens")])
	check(t, err)
	return count
}

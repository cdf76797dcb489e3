// Package nettest is for the tests of package localhostproxy and its layers. It
// gives them a network namespace, real sockets, and a clock that they can move.
package nettest

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Patience bounds every wait for something that must happen.
	Patience = 30 * time.Second
	// Never stands in for a time that must play no part in a test.
	Never = 1000 * time.Hour

	// RoleVariable tells a child of the test binary what it is for. Whoever sets it
	// has given the child a network namespace.
	RoleVariable = "LOCALHOSTPROXY_TEST_ROLE"
	// If requireVariable is set, tests that cannot run fail, in place of being skipped.
	requireVariable = "LOCALHOSTPROXY_TEST_REQUIRE_NAMESPACE"
)

// errNoNamespace says why the tests have no network of their own, if so.
var errNoNamespace error

// Main runs the tests in a new network namespace, where every port is free and
// sysctls and addresses can be changed without harm.
func Main(m *testing.M) {
	var err error
	if os.Getenv(RoleVariable) == "" {
		cmd := Child("suite", syscall.CLONE_NEWNET, os.Args[1:]...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err = cmd.Start(); err == nil {
			if err := cmd.Wait(); err != nil {
				fmt.Fprintln(os.Stderr, "tests in their network namespace:", err)
				os.Exit(1)
			}
			os.Exit(0)
		}
	} else {
		err = raiseLoopback()
	}
	if err != nil {
		errNoNamespace = fmt.Errorf("no network namespace (%w): run as root, or allow unprivileged user namespaces", err)
		if os.Getenv(requireVariable) != "" {
			fmt.Fprintln(os.Stderr, "FAIL:", errNoNamespace)
			os.Exit(1)
		}
		fmt.Fprintln(os.Stderr, "SKIPPING EVERY TEST THAT USES SOCKETS:", errNoNamespace)
	}
	os.Exit(m.Run())
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// The name is short enough.
	lo, _ := unix.NewIfreq("lo")
	if err = unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, lo); err == nil && lo.Uint16()&unix.IFF_UP == 0 {
		lo.SetUint16(lo.Uint16() | unix.IFF_UP)
		err = unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo)
	}
	return errors.Join(err, unix.Close(fd))
}

// RequireNamespace skips a test that would use the machine's own network.
func RequireNamespace(t testing.TB) {
	t.Helper()
	if errNoNamespace != nil {
		t.Skip(errNoNamespace)
	}
}

// CannotRun ends a test for something that the machine lacks.
func CannotRun(t testing.TB, why string) {
	t.Helper()
	if os.Getenv(requireVariable) != "" {
		t.Fatal(why)
	}
	t.Skip(why)
}

// Child returns a command that runs the test binary again, in new namespaces of
// the given kinds.
func Child(role string, cloneFlags uintptr, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	// The race detector would otherwise sleep for a second at each exit.
	cmd.Env = append(os.Environ(), RoleVariable+"="+role, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Cloneflags: cloneFlags}
	if os.Getuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
	}
	return cmd
}

// Check ends the test if there is an error.
func Check(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

// Await returns the next value of c.
func Await[T any](t testing.TB, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		t.Fatalf("still waiting for %s", what)
	}
	return value
}

// Listen returns a TCP and a UDP socket at one free loopback address, until the test ends.
func Listen(t testing.TB) (netip.AddrPort, *net.TCPListener, *net.UDPConn) {
	t.Helper()
	RequireNamespace(t)
	// Ports come in order from below the ephemeral range, so no test meets another's.
	addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), uint16(10000+lastPort.Add(1)))
	config := net.ListenConfig{KeepAlive: -1}
	// An MPTCP socket takes no filter.
	config.SetMultipathTCP(false)
	tcp, err := config.Listen(t.Context(), "tcp", addr.String())
	Check(t, err)
	udp, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(addr))
	Check(t, err)
	t.Cleanup(func() { _, _ = tcp.Close(), udp.Close() })
	deadline := time.Now().Add(Patience)
	Check(t, errors.Join(tcp.(*net.TCPListener).SetDeadline(deadline), udp.SetDeadline(deadline)))
	return addr, tcp.(*net.TCPListener), udp
}

var lastPort atomic.Int32

// FreeAddress returns a loopback address at which nothing listens.
func FreeAddress(t testing.TB) netip.AddrPort {
	t.Helper()
	addr, tcp, udp := Listen(t)
	Check(t, errors.Join(tcp.Close(), udp.Close()))
	return addr
}

// Dial returns a connection that has a deadline, until the test ends.
func Dial(t testing.TB, network string, addr netip.AddrPort) net.Conn {
	t.Helper()
	c, err := net.Dial(network, addr.String())
	Check(t, err)
	t.Cleanup(func() { _ = c.Close() })
	Check(t, c.SetDeadline(time.Now().Add(Patience)))
	return c
}

// Control makes a call on a socket's descriptor.
func Control(t testing.TB, socket syscall.Conn, call func(fd int) error) {
	t.Helper()
	raw, err := socket.SyscallConn()
	Check(t, err)
	Check(t, raw.Control(func(fd uintptr) { err = call(int(fd)) }))
	Check(t, err)
}

// Mute makes a socket drop every packet, as a host that has vanished does.
func Mute(t testing.TB, socket syscall.Conn) {
	t.Helper()
	keepOfEachPacket(t, socket, 0)
}

// Unmute undoes Mute.
func Unmute(t testing.TB, socket syscall.Conn) {
	t.Helper()
	keepOfEachPacket(t, socket, math.MaxUint32)
}

func keepOfEachPacket(t testing.TB, socket syscall.Conn, bytes uint32) {
	t.Helper()
	Control(t, socket, func(fd int) error {
		filter := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: bytes}}
		return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter)
	})
}

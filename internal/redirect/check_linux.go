package redirect

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/sockaddr"
)

var (
	errNotHooked   = errors.New("the hook does not run for the add-on's own checks; --cgroup-root should be the root of the node's cgroups")
	errEarlierHook = errors.New("another program's connect hook, such as Cilium's or Calico's, translates that address, " +
		"but runs before ours and so misses the clients that we send there")
	errNotSent = errors.New("no probe was sent")
)

func isHooksFault(failure error) bool {
	return errors.Is(failure, errNotHooked) || errors.Is(failure, errEarlierHook)
}

// check tries both ways that a socket's clients can take.
func (h *hook) check(ctx context.Context, socket, clusterIP netip.AddrPort) finding {
	var found finding
	var relay sync.WaitGroup
	relay.Go(func() { found.relayAnswers = probeRelay(ctx, socket) == nil })
	found.failure = h.probeRedirect(ctx, socket, clusterIP)
	found.unknown = errors.Is(found.failure, errNotSent)
	found.scarce = scarceSources(sourceFor(clusterIP))
	relay.Wait()
	return found
}

func probeRelay(ctx context.Context, socket netip.AddrPort) error {
	_, err := localhostproxy.Probe(ctx, socket, func(fd int) error {
		// Only connect reuses a port that is in TIME_WAIT, and a busy loopback may have no other.
		if err := unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1); err != nil {
			return err
		}
		// The hook leaves a socket alone that is bound to an address.
		return syscall.Bind(fd, sockaddr.From(netip.AddrPortFrom(socket.Addr(), 0)))
	})
	return err
}

func (h *hook) probeRedirect(ctx context.Context, socket, clusterIP netip.AddrPort) error {
	tried, err := h.try(ctx, socket, clusterIP)
	switch {
	case tried.cookie == 0:
		return errors.Join(errNotSent, err)
	case !tried.seen.IsValid():
		return errNotHooked
	case err == nil:
		return nil
	}
	// A SYN that came before kube-proxy's rules has left an entry without NAT. A
	// client that got the same source port would share it, and hang.
	forgetConnection(tried.source, clusterIP)
	if !errors.Is(err, unix.ECONNREFUSED) && h.isTranslatedEarlier(ctx, clusterIP) {
		return fmt.Errorf("%s does not answer: %w", clusterIP, errEarlierHook)
	}
	return fmt.Errorf("%s does not answer: %w", clusterIP, err)
}

// isTranslatedEarlier asks for the cluster IP, and has the hook send that to where nothing can listen.
func (h *hook) isTranslatedEarlier(ctx context.Context, clusterIP netip.AddrPort) bool {
	nowhere := netip.IPv6Loopback()
	if clusterIP.Addr().Is4() {
		nowhere = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	tried, _ := h.try(ctx, clusterIP, netip.AddrPortFrom(nowhere, 0))
	return tried.seen.IsValid() && tried.seen != clusterIP
}

// attempt is what is known of a probe, apart from its result.
type attempt struct {
	// cookie is that of its socket, or 0 if it did not get as far as connect.
	cookie uint64
	// source is zero if no SYN has left.
	source netip.AddrPort
	// seen is the address that it asked for when our hook ran, or zero if that did not.
	seen netip.AddrPort
}

// try sends a probe that asks for one address, and has the hook send that socket alone to another.
func (h *hook) try(ctx context.Context, asked, to netip.AddrPort) (attempt, error) {
	var tried attempt
	// The socket stays unbound, because bind finds no port where connect can still share one.
	source, err := localhostproxy.Probe(ctx, asked, func(fd int) error {
		cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_COOKIE)
		if err != nil {
			return err
		}
		if err := h.trials.Put(cookie, trialValue{To: addressOf(to)}); err != nil {
			return err
		}
		tried.cookie = cookie
		return nil
	})
	tried.source = source
	var trial trialValue
	if tried.cookie != 0 && h.trials.LookupAndDelete(tried.cookie, &trial) == nil && trial.Seen != (address{}) {
		tried.seen = trial.Seen.addrPort()
	}
	return tried, err
}

// sourceFor returns the address that the node's routes give a client, or zero. It sends nothing.
func sourceFor(to netip.AddrPort) netip.Addr {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return netip.Addr{}
	}
	defer func() { _ = conn.Close() }()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap().WithZone("")
}

// scarceSources is zero if TIME_WAIT does not use them up. By default Linux reuses
// such a port on loopback only, which a redirected client has left.
func scarceSources(source netip.Addr) sources {
	// Without these files, the hook knows no range to look at.
	reuse, _ := os.ReadFile("/proc/sys/net/ipv4/tcp_tw_reuse")
	ports, _ := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	scarce := sources{Address: source}
	_, err := fmt.Sscan(string(ports), &scarce.FirstPort, &scarce.LastPort)
	if err != nil || !source.IsValid() || strings.TrimSpace(string(reuse)) == "1" {
		return sources{}
	}
	return scarce
}

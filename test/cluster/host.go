package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// netnsDir is where "ip netns exec" looks for names.
const netnsDir = "/run/netns"

var errClosed = errors.New("the host is closed")

// Host is a network namespace: a node, a pod or a neighbour. Its one outward
// interface is eth0.
type Host struct {
	// Name is also the namespace's name for "ip netns exec".
	Name  string
	Stack Stack
	// IPs holds one address for each family of Stack, the primary one first.
	IPs []netip.Addr

	// unplug undoes what connects the host to others.
	unplug func() error

	mu        sync.Mutex
	ns        netns.NsHandle // Not open once the host is closed.
	processes []*Process
}

// newHost makes a namespace that has only a loopback interface.
func newHost(name string, stack Stack, ips []netip.Addr) (*Host, error) {
	if !slices.Contains([]Stack{IPv4Only, IPv6Only, DualStack}, stack) {
		return nil, fmt.Errorf("host %q: unknown stack %q", name, stack)
	}
	if name == "" {
		return nil, errors.New("a host needs a name")
	}
	h := &Host{Name: name, Stack: stack, IPs: ips, unplug: func() error { return nil }}
	err := visit(func() (err error) {
		h.ns, err = netns.NewNamed(name)
		return err
	}, func() error { return configureNamespace(stack) })
	if errors.Is(err, os.ErrExist) {
		return nil, fmt.Errorf("there is already a host named %q", name)
	}
	if err != nil {
		return nil, fmt.Errorf("making host %s: %w", name, err)
	}
	return h, nil
}

// visit runs f on this goroutine after enter has moved its thread to another
// network namespace, and moves the thread back even if f panics.
func visit(enter, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := netns.Get()
	if err != nil {
		return err
	}
	defer func() {
		if err := errors.Join(netns.Set(home), home.Close()); err != nil {
			panic(fmt.Sprintf("a thread is stuck in another network namespace: %v", err))
		}
	}()
	if err := enter(); err != nil {
		return err
	}
	return f()
}

// Do runs f inside the host. Sockets that f opens stay in the host and can be
// used from anywhere. Goroutines that f starts are not inside it.
func (h *Host) Do(f func() error) error {
	return visit(func() error {
		h.mu.Lock()
		defer h.mu.Unlock()
		if !h.ns.IsOpen() {
			return fmt.Errorf("%s: %w", h.Name, errClosed)
		}
		return netns.Set(h.ns)
	}, f)
}

// IPv4 returns the host's IPv4 address, or the zero value if it has none.
func (h *Host) IPv4() netip.Addr { return h.ip(netip.Addr.Is4) }

// IPv6 returns the host's IPv6 address, or the zero value if it has none.
func (h *Host) IPv6() netip.Addr { return h.ip(netip.Addr.Is6) }

func (h *Host) ip(inFamily func(netip.Addr) bool) netip.Addr {
	if i := slices.IndexFunc(h.IPs, inFamily); i >= 0 {
		return h.IPs[i]
	}
	return netip.Addr{}
}

// Listen is [net.Listen] inside the host, with plain TCP in place of MPTCP.
func (h *Host) Listen(network, address string) (listener net.Listener, err error) {
	var config net.ListenConfig
	config.SetMultipathTCP(false)
	err = h.Do(func() error {
		listener, err = config.Listen(context.Background(), network, address)
		return err
	})
	return listener, err
}

// ListenPacket is [net.ListenPacket] inside the host.
func (h *Host) ListenPacket(network, address string) (conn net.PacketConn, err error) {
	err = h.Do(func() error {
		conn, err = net.ListenPacket(network, address)
		return err
	})
	return conn, err
}

// Dial is [net.Dialer.DialContext] inside the host. It holds a thread until it
// returns.
func (h *Host) Dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	// A fallback dial would run on another goroutine, outside the host.
	dialer := net.Dialer{FallbackDelay: -1}
	err = h.Do(func() error {
		conn, err = dialer.DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// HTTPClient returns a client that makes a new connection from inside the host
// for every request.
func (h *Host) HTTPClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: h.Dial, DisableKeepAlives: true}}
}

// Sysctl reads a setting such as "net.ipv4.conf.all.route_localnet".
func (h *Host) Sysctl(name string) (string, error) {
	var value []byte
	err := h.Do(func() (err error) {
		value, err = os.ReadFile(sysctlPath(name))
		return err
	})
	return strings.TrimSpace(string(value)), err
}

// SetSysctl writes one of the host's settings under "net.".
func (h *Host) SetSysctl(name, value string) error {
	if !strings.HasPrefix(name, "net.") {
		return fmt.Errorf("sysctl %s belongs to the machine, not to host %s", name, h.Name)
	}
	return h.Do(func() error { return writeSysctl(name, value) })
}

func sysctlPath(name string) string {
	return filepath.Join("/proc/sys", strings.ReplaceAll(name, ".", "/"))
}

func writeSysctl(name, value string) error {
	return os.WriteFile(sysctlPath(name), []byte(value), 0)
}

// Rules returns the host's nftables, iptables and IPVS state for a failure
// report. What cannot be read is reported in its place.
func (h *Host) Rules(ctx context.Context) string {
	commands := [][]string{{"nft", "list", "ruleset"}, {"iptables-save"}, {"ip6tables-save"}}
	if _, err := os.Stat("/proc/net/ip_vs"); err == nil {
		commands = append(commands, []string{"cat", "/proc/net/ip_vs"}, []string{"ipset", "save"})
	}
	var report strings.Builder
	for _, argv := range commands {
		out, err := h.Run(ctx, argv[0], argv[1:]...)
		if err != nil {
			out = err.Error() + "\n"
		}
		fmt.Fprintf(&report, "--- %s: %s\n%s", h.Name, strings.Join(argv, " "), out)
	}
	return report.String()
}

// Close kills the host's processes, unplugs it and frees its name. Sockets that
// the caller opened in it are still the caller's to close. Closing twice is
// harmless.
func (h *Host) Close() error {
	h.mu.Lock()
	ns, processes := h.ns, h.processes
	h.ns, h.processes = netns.None(), nil
	h.mu.Unlock()
	if !ns.IsOpen() {
		return nil
	}
	for _, p := range processes {
		p.Kill()
	}
	path := filepath.Join(netnsDir, h.Name)
	return errors.Join(h.unplug(), ns.Close(), unix.Unmount(path, unix.MNT_DETACH), os.Remove(path))
}

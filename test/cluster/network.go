package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// network is the bridge that joins the gateway, the nodes and the neighbours.
// Every member has a direct route to every node's pods.
type network struct {
	gateway *Host
	bridge  int

	mu sync.Mutex
	// last numbers the newest member. Numbers are not used again, so a fresh
	// host meets no stale neighbour or conntrack entry.
	last int
	// members holds each member's pod CIDRs, in the order of its IPs.
	members map[*Host][]netip.Prefix
}

func newNetwork() (*network, error) {
	if err := configureNamespace(DualStack); err != nil {
		return nil, err
	}
	// A switch does not filter.
	for _, name := range []string{"iptables", "ip6tables"} {
		if err := writeSysctl("net.bridge.bridge-nf-call-"+name, "0"); err != nil && !errors.Is(err, os.ErrNotExist) {
			return nil, err
		}
	}
	attrs := netlink.NewLinkAttrs()
	// Without an address of its own, a bridge changes it as ports come and go.
	attrs.Name, attrs.Flags, attrs.HardwareAddr = uplink, net.FlagUp, net.HardwareAddr{2, 0, 0, 0, 0, 1}
	bridge := &netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}
	if err := netlink.LinkAdd(bridge); err != nil {
		return nil, fmt.Errorf("adding a bridge: %w", err)
	}
	ns, err := netns.Get()
	if err != nil {
		return nil, err
	}
	gateway := &Host{Name: "gateway", Stack: DualStack, IPs: nodeNetwork.hosts(DualStack, firstHost), ns: ns}
	for i, prefix := range nodeNetwork.in(DualStack) {
		if err := addAddress(bridge, gateway.IPs[i], prefix.Bits()); err != nil {
			return nil, err
		}
	}
	return &network{gateway: gateway, bridge: bridge.Index, last: firstHost, members: map[*Host][]netip.Prefix{gateway: nil}}, nil
}

// join makes a host on the network, and returns the ranges for its pods, which
// are routed to it if it is a node.
func (n *network) join(ctx context.Context, name string, stack Stack, isNode bool) (*Host, ranges, error) {
	n.mu.Lock()
	n.last++
	number := n.last
	n.mu.Unlock()
	if number >= maxHosts {
		return nil, ranges{}, fmt.Errorf("host %s: the cluster has used all its addresses", name)
	}
	h, err := newHost(name, stack, nodeNetwork.hosts(stack, number))
	if err != nil {
		return nil, ranges{}, err
	}
	var podCIDRs []netip.Prefix
	if isNode {
		podCIDRs = podRanges(number).in(stack)
	}
	if err := n.connect(ctx, h, podCIDRs); err != nil {
		return nil, ranges{}, errors.Join(fmt.Errorf("connecting host %s: %w", name, err), h.Close())
	}
	return h, podRanges(number), nil
}

func (n *network) connect(ctx context.Context, h *Host, podCIDRs []netip.Prefix) error {
	port, err := plug(ctx, h, n.bridge)
	if err != nil {
		return err
	}
	h.unplug = func() error { return errors.Join(n.leave(h), netlink.LinkDel(port)) }
	err = h.Do(func() error {
		link, err := netlink.LinkByName(uplink)
		if err != nil {
			return err
		}
		var errs []error
		for i, gateway := range nodeNetwork.hosts(h.Stack, firstHost) {
			errs = append(errs,
				addAddress(link, h.IPs[i], nodeNetwork.in(h.Stack)[i].Bits()),
				netlink.RouteAdd(route(everywhere.in(h.Stack)[i], gateway)))
		}
		return errors.Join(errs...)
	})
	if err != nil {
		return err
	}

	n.mu.Lock()
	defer n.mu.Unlock()
	var errs []error
	for other, otherCIDRs := range n.members {
		errs = append(errs, podRoutes(netlink.RouteAdd, h, other, otherCIDRs), podRoutes(netlink.RouteAdd, other, h, podCIDRs))
	}
	n.members[h] = podCIDRs
	return errors.Join(errs...)
}

func (n *network) leave(h *Host) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	podCIDRs := n.members[h]
	delete(n.members, h)
	var errs []error
	for other := range n.members {
		errs = append(errs, podRoutes(netlink.RouteDel, other, h, podCIDRs))
	}
	return errors.Join(errs...)
}

// podRoutes adds or deletes, in from, the routes to a node's pods.
func podRoutes(change func(*netlink.Route) error, from, node *Host, podCIDRs []netip.Prefix) error {
	err := from.Do(func() error {
		for i, cidr := range podCIDRs {
			if !from.ip(func(a netip.Addr) bool { return a.Is4() == cidr.Addr().Is4() }).IsValid() {
				continue
			}
			// A route is already gone if a test took the interface down.
			if err := change(route(cidr, node.IPs[i])); err != nil && !errors.Is(err, unix.ESRCH) {
				return fmt.Errorf("route from %s to %s: %w", from.Name, cidr, err)
			}
		}
		return nil
	})
	if errors.Is(err, errClosed) {
		return nil // It is about to leave.
	}
	return err
}

package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
)

// The functions here act on the namespace that the calling thread is in.

const uplink = "eth0"

// vethCount numbers the veth pairs.
var vethCount atomic.Int32

// configureNamespace undoes what a new namespace inherits from the machine.
func configureNamespace(stack Stack) error {
	disableIPv6 := "0"
	if stack == IPv4Only {
		disableIPv6 = "1"
	}
	errs := []error{writeSysctl("net.ipv4.ip_forward", "0")}
	for _, device := range []string{"all", "default", "lo"} {
		errs = append(errs,
			writeSysctl("net.ipv4.conf."+device+".route_localnet", "0"),
			writeSysctl("net.ipv4.conf."+device+".rp_filter", "0"),
			writeSysctl("net.ipv6.conf."+device+".accept_dad", "0"),
			writeSysctl("net.ipv6.conf."+device+".disable_ipv6", disableIPv6))
	}
	return errors.Join(append(errs, raiseLoopback())...)
}

// plug makes a veth pair whose far end is h's eth0, and returns the near end
// once packets can pass. A bridge of 0 means none.
func plug(ctx context.Context, h *Host, bridge int) (netlink.Link, error) {
	// The kernel takes up to a second to notice the carrier of a veth whose
	// ends have the same index.
	index := 1000 + int(vethCount.Add(1))
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.Index, attrs.MasterIndex, attrs.Flags = fmt.Sprintf("veth%d", index), index, bridge, net.FlagUp
	near := netlink.NewVeth(attrs)
	near.PeerName, near.PeerNamespace = uplink, netlink.NsFd(h.ns)
	if err := netlink.LinkAdd(near); err != nil {
		return nil, fmt.Errorf("adding a veth pair: %w", err)
	}
	err := h.Do(func() error {
		far, err := netlink.LinkByName(uplink)
		if err != nil {
			return err
		}
		if err := netlink.LinkSetUp(far); err != nil {
			return err
		}
		return awaitCarrier(ctx, uplink)
	})
	if err != nil {
		return nil, err
	}
	return near, awaitCarrier(ctx, attrs.Name)
}

func awaitCarrier(ctx context.Context, name string) error {
	return wait.PollUntilContextTimeout(ctx, time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		link, err := netlink.LinkByName(name)
		return err == nil && link.Attrs().OperState == netlink.OperUp, err
	})
}

func addAddress(link netlink.Link, addr netip.Addr, bits int) error {
	ipNet := toIPNet(netip.PrefixFrom(addr, bits))
	if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet, Flags: unix.IFA_F_NODAD}); err != nil {
		return fmt.Errorf("adding address %s: %w", addr, err)
	}
	return nil
}

// addPointToPoint gives link the address local, and a route to peer alone.
func addPointToPoint(link netlink.Link, local, peer netip.Addr) error {
	return errors.Join(
		addAddress(link, local, local.BitLen()),
		netlink.RouteAdd(&netlink.Route{
			LinkIndex: link.Attrs().Index,
			Dst:       toIPNet(netip.PrefixFrom(peer, peer.BitLen())),
			Scope:     netlink.SCOPE_LINK,
		}))
}

func route(to netip.Prefix, via netip.Addr) *netlink.Route {
	return &netlink.Route{Dst: toIPNet(to), Gw: via.AsSlice()}
}

func toIPNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}

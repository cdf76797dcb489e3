package localhostproxy

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"
)

// ConfigFor returns a Config for family with the loopback addresses that
// config selects, which may be none. The caller fills in the other fields.
//
// config.NodePortAddresses must be the list as the operator gave it: an unset
// list selects 127.0.0.1 and ::1, whereas "primary", which nftables mode makes
// of it, selects nothing. The node's addresses are read once, here.
func ConfigFor(logger klog.Logger, config *kubeproxyconfig.KubeProxyConfiguration, family v1.IPFamily) (Config, error) {
	interfaceAddrs, err := net.InterfaceAddrs()
	if err != nil {
		return Config{}, fmt.Errorf("listing the node's addresses: %w", err)
	}
	var assigned []netip.Addr
	for _, interfaceAddr := range interfaceAddrs {
		if ipNet, ok := interfaceAddr.(*net.IPNet); ok {
			assigned = append(assigned, addrOf(ipNet.IP))
		}
	}
	return configFor(logger, config, family, assigned)
}

func configFor(logger klog.Logger, config *kubeproxyconfig.KubeProxyConfiguration, family v1.IPFamily, assigned []netip.Addr) (Config, error) {
	loopback, localhost := loopbackOf(family)
	iptablesMode := config.Mode == kubeproxyconfig.ProxyModeIPTables
	optedOut := iptablesMode && !ptr.Deref(config.IPTables.LocalhostNodePorts, true)

	var selected []netip.Addr
	if len(config.NodePortAddresses) == 0 && !optedOut {
		selected = append(selected, localhost)
	}
	for _, entry := range config.NodePortAddresses {
		prefix, err := prefixOf(entry, loopback)
		if err != nil {
			return Config{}, err
		}
		if !prefix.Overlaps(loopback) || optedOut && prefix.Bits() < loopback.Bits() {
			continue
		}
		// The keyword stands for what is assigned, though in IPv6 it is one address.
		if prefix.IsSingleIP() && entry != kubeproxyconfig.NodePortAddressesLocalhost {
			selected = append(selected, prefix.Addr())
			continue
		}
		before := len(selected)
		for _, addr := range assigned {
			if loopback.Contains(addr) && prefix.Contains(addr) {
				selected = append(selected, addr)
			}
		}
		if len(selected) == before {
			logger.Error(nil, "An entry of nodePortAddresses covers none of the node's loopback addresses; to serve one that is not assigned, list it as a /32 or /128",
				"entry", entry, "ipFamily", family)
		}
	}
	slices.SortFunc(selected, netip.Addr.Compare)
	return Config{
		Family:            family,
		Addresses:         slices.Compact(selected),
		replacesKernelUDP: iptablesMode && !optedOut && family == v1.IPv4Protocol,
	}, nil
}

// prefixOf returns the range that an entry of nodePortAddresses stands for, as
// far as the given loopback range is concerned.
func prefixOf(entry string, loopback netip.Prefix) (netip.Prefix, error) {
	switch entry {
	case kubeproxyconfig.NodePortAddressesPrimary:
		return netip.Prefix{}, nil
	case kubeproxyconfig.NodePortAddressesLocalhost:
		return loopback, nil
	case kubeproxyconfig.NodePortAddressesAll:
		return loopback.Addr().Prefix(0)
	}
	// kube-proxy's validation accepts leading zeros, which netip does not.
	_, cidr, err := netutils.ParseCIDRSloppy(entry)
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("nodePortAddresses entry %q is neither a CIDR, such as 127.0.0.1/32, nor one of primary, localhost and all", entry)
	}
	addr := addrOf(cidr.IP)
	ones, bits := cidr.Mask.Size()
	return netip.PrefixFrom(addr, addr.BitLen()-(bits-ones)), nil
}

// loopbackOf returns a family's loopback range and its usual address.
func loopbackOf(family v1.IPFamily) (netip.Prefix, netip.Addr) {
	if family == v1.IPv6Protocol {
		return netip.PrefixFrom(netip.IPv6Loopback(), 128), netip.IPv6Loopback()
	}
	return netip.MustParsePrefix("127.0.0.0/8"), netip.MustParseAddr("127.0.0.1")
}

// addrOf returns the zero Addr for a nil IP.
func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// familyOf returns no family for an address that cannot be bound or dialled as
// one host: the zero Addr, a wildcard, or IPv4 in IPv6 form.
func familyOf(addr netip.Addr) v1.IPFamily {
	switch {
	case !addr.IsValid() || addr.IsUnspecified() || addr.Is4In6():
		return v1.IPFamilyUnknown
	case addr.Is4():
		return v1.IPv4Protocol
	default:
		return v1.IPv6Protocol
	}
}

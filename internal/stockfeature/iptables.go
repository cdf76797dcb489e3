package stockfeature

import (
	"net/netip"
	"slices"
	"strings"
)

// TranslatesLoopback reports whether iptables mode's rules take 127.0.0.1. To
// that mode, a list with nothing for IPv4 means every such address.
func TranslatesLoopback(localhostNodePorts *bool, nodePortAddresses []string) bool {
	if localhostNodePorts != nil && !*localhostNodePorts {
		return false
	}
	ipv4 := slices.DeleteFunc(slices.Clone(nodePortAddresses), func(entry string) bool { return strings.Contains(entry, ":") })
	return len(ipv4) == 0 || slices.ContainsFunc(ipv4, selectsLoopback)
}

func selectsLoopback(entry string) bool {
	prefix, err := netip.ParsePrefix(entry)
	if err != nil {
		return entry == "localhost" || entry == "all"
	}
	return prefix.Contains(Localhost4)
}

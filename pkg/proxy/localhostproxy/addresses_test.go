package localhostproxy

import (
	"net/netip"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/utils/ptr"
)

func parseAddrs(list string) []netip.Addr {
	var addrs []netip.Addr
	for field := range strings.FieldsSeq(list) {
		addrs = append(addrs, netip.MustParseAddr(field))
	}
	return addrs
}

func TestNodePortAddressesSelectLoopback(t *testing.T) {
	const (
		usualNode = "127.0.0.1 127.0.1.1 ::1 192.0.2.7 2001:db8::7"
		noIPv6    = "127.0.0.1 192.0.2.7"
	)
	for _, tc := range []struct {
		list string
		// optOut is --iptables-localhost-nodeports=false.
		optOut bool
		node   string
		want   string
		// warning is the entry that must be warned about.
		warning string
	}{
		{list: "", want: "127.0.0.1 ::1"},
		{list: "primary", want: ""},
		{list: "primary,127.0.0.1/32", want: "127.0.0.1"},
		{list: "localhost", want: "127.0.0.1 127.0.1.1 ::1"},
		{list: "all", want: "127.0.0.1 127.0.1.1 ::1"},
		{list: "0.0.0.0/0", want: "127.0.0.1 127.0.1.1"},
		{list: "::/0", want: "::1"},
		{list: "64.0.0.0/2", want: "127.0.0.1 127.0.1.1"},
		{list: "127.0.1.0/24", want: "127.0.1.1"},
		{list: "127.0.0.1/8", want: "127.0.0.1 127.0.1.1"},
		{list: "0.0.0.0/0,127.0.0.1/8", want: "127.0.0.1 127.0.1.1"},
		{list: "127.0.1.1/32,localhost,127.0.0.1/32", want: "127.0.0.1 127.0.1.1 ::1"},
		{list: "192.0.2.0/24,192.0.2.7/32,2001:db8::/64", want: ""},
		{list: "127.0.0.53/32", want: "127.0.0.53"},
		{list: "127.000.000.010/32", want: "127.0.0.10"},
		{list: "::ffff:127.0.0.1/128", want: "127.0.0.1"},
		{list: "::1/128", node: noIPv6, want: "::1"},
		{list: "localhost", node: noIPv6, want: "127.0.0.1", warning: "localhost"},
		{list: "127.0.0.1/32,127.9.0.0/16", want: "127.0.0.1", warning: "127.9.0.0/16"},

		{optOut: true, list: "", want: ""},
		{optOut: true, list: "all", want: ""},
		{optOut: true, list: "0.0.0.0/0,::/0", want: ""},
		{optOut: true, list: "localhost", want: "127.0.0.1 127.0.1.1 ::1"},
		{optOut: true, list: "127.0.0.0/8", want: "127.0.0.1 127.0.1.1"},
		{optOut: true, list: "all,127.0.0.1/32,::1/128", want: "127.0.0.1 ::1"},
	} {
		t.Run(tc.list+" optOut="+strconv.FormatBool(tc.optOut), func(t *testing.T) {
			for _, mode := range []kubeproxyconfig.ProxyMode{kubeproxyconfig.ProxyModeIPTables, kubeproxyconfig.ProxyModeIPVS, kubeproxyconfig.ProxyModeNFTables} {
				iptables := mode == kubeproxyconfig.ProxyModeIPTables
				if tc.optOut && !iptables {
					continue
				}
				config := &kubeproxyconfig.KubeProxyConfiguration{Mode: mode, NodePortAddresses: strings.Fields(strings.ReplaceAll(tc.list, ",", " "))}
				// The other modes must ignore the iptables setting.
				config.IPTables.LocalhostNodePorts = ptr.To(iptables && !tc.optOut)
				node := tc.node
				if node == "" {
					node = usualNode
				}

				log := &ktesting.BufferTL{}
				var served []string
				for _, family := range []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol} {
					got, err := configFor(ktesting.NewLogger(log, ktesting.NewConfig()), config, family, parseAddrs(node))
					if err != nil || got.Family != family {
						t.Fatalf("%s, %s: got %+v, %v", mode, family, got, err)
					}
					for _, addr := range got.Addresses {
						served = append(served, addr.String())
					}
				}
				if got := strings.Join(served, " "); got != tc.want {
					t.Errorf("%s: serves %q, want %q", mode, got, tc.want)
				}
				if lines := strings.Count(log.String(), "\n"); lines != min(len(tc.warning), 1) || !strings.Contains(log.String(), tc.warning) {
					t.Errorf("%s: logged %q, want a warning only about %q", mode, log, tc.warning)
				}
			}
		})
	}
}

func TestMalformedAddressEntryIsNamed(t *testing.T) {
	for _, entry := range []string{"127.0.0.1", "127.0.0.1/33", "127.0.0/8", "Localhost", "loopback", " 127.0.0.1/32", ""} {
		config := &kubeproxyconfig.KubeProxyConfiguration{NodePortAddresses: []string{"localhost", entry}}
		_, err := configFor(klog.Background(), config, v1.IPv4Protocol, parseAddrs("127.0.0.1"))
		if err == nil || !strings.Contains(err.Error(), strconv.Quote(entry)) {
			t.Errorf("entry %q: got error %v, want one that names it", entry, err)
		}
	}
}

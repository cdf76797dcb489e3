package localhosthook

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	sysctltest "k8s.io/component-helpers/node/util/sysctl/testing"
	"k8s.io/kubernetes/pkg/proxy"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
)

func TestLocalnetIsGuardedUnlessKnownToBeOff(t *testing.T) {
	for name, tc := range map[string]struct {
		hook     *Hook
		settings map[string]int
		want     bool
	}{
		"set":        {&Hook{family: v1.IPv4Protocol}, map[string]int{routeLocalnet: 1}, true},
		"clear":      {&Hook{family: v1.IPv4Protocol}, map[string]int{routeLocalnet: 0}, false},
		"unreadable": {&Hook{family: v1.IPv4Protocol}, nil, true},
		"IPv6":       {&Hook{family: v1.IPv6Protocol}, map[string]int{routeLocalnet: 1}, false},
		"gate off":   {nil, map[string]int{routeLocalnet: 1}, false},
	} {
		if got := tc.hook.NeedsLocalnetGuard(&sysctltest.Fake{Settings: tc.settings}); got != tc.want {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestEachServedAddressIsExempted(t *testing.T) {
	rules := proxyutil.NewLineBuffer()
	(*Hook)(nil).WriteExemptions(rules, "CHAIN")
	hook := &Hook{addresses: []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.1.1")}}
	hook.WriteExemptions(rules, "CHAIN")

	const want = `-A CHAIN -m comment --comment "localhost NodePorts are served from userspace" -d 127.0.0.1 -j RETURN
-A CHAIN -m comment --comment "localhost NodePorts are served from userspace" -d 127.0.1.1 -j RETURN
`
	if got := rules.String(); got != want {
		t.Errorf("got:\n%swant:\n%s", got, want)
	}
}

// flowTable is a conntrack.Interface that can fail.
type flowTable struct {
	flows []*netlink.ConntrackFlow
	err   error
}

func (f *flowTable) ListEntries(uint8) ([]*netlink.ConntrackFlow, error) { return f.flows, f.err }

func (f *flowTable) DeleteEntries(_ uint8, flows []*netlink.ConntrackFlow) (int, error) {
	f.flows = slices.DeleteFunc(f.flows, func(flow *netlink.ConntrackFlow) bool { return slices.Contains(flows, flow) })
	return len(flows), nil
}

func newFlow(protocol uint8, asked, answered string) *netlink.ConntrackFlow {
	to, from := netip.MustParseAddrPort(asked), netip.MustParseAddrPort(answered)
	return &netlink.ConntrackFlow{
		Forward: netlink.IPTuple{Protocol: protocol, DstIP: to.Addr().AsSlice(), DstPort: to.Port()},
		Reverse: netlink.IPTuple{Protocol: protocol, SrcIP: from.Addr().AsSlice(), SrcPort: from.Port()},
	}
}

func TestOnlyTranslatedUDPFlowsToLoopbackNodePortsAreClearedOnce(t *testing.T) {
	changes := proxy.NewServiceChangeTracker(v1.IPv4Protocol, nil, nil)
	changes.Update(nil, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "dns"},
		Spec: v1.ServiceSpec{
			Type: v1.ServiceTypeNodePort, ClusterIP: "10.96.0.10", ClusterIPs: []string{"10.96.0.10"},
			Ports: []v1.ServicePort{{Protocol: v1.ProtocolUDP, Port: 53, NodePort: 30053}},
		},
	})
	services := proxy.ServicePortMap{}
	services.Update(changes)

	old := newFlow(unix.IPPROTO_UDP, "127.0.0.1:30053", "10.244.0.5:53")
	others := []*netlink.ConntrackFlow{
		newFlow(unix.IPPROTO_TCP, "127.0.0.1:30053", "10.244.0.5:53"),
		newFlow(unix.IPPROTO_UDP, "192.0.2.1:30053", "10.244.0.5:53"),
		newFlow(unix.IPPROTO_UDP, "127.0.0.1:5353", "10.244.0.6:53"),
		newFlow(unix.IPPROTO_UDP, "127.0.0.1:30053", "127.0.0.1:30053"),
	}
	table := &flowTable{flows: append(slices.Clone(others), old), err: errors.New("interrupted")}
	hook := &Hook{family: v1.IPv4Protocol}

	hook.ClearKernelFlows(table, services)
	table.err = nil
	hook.ClearKernelFlows(table, services)
	if !slices.Equal(table.flows, others) {
		t.Fatalf("after a failure and a retry the table has %v, want %v", table.flows, others)
	}

	table.flows = append(table.flows, old)
	hook.ClearKernelFlows(table, services)
	if !slices.Contains(table.flows, old) {
		t.Error("a later sync cleared flows again")
	}
}

//go:build linux

package kubeproxy

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy/conntrack"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// clearKernelUDPFlows deletes the conntrack entries with which an earlier
// kube-proxy sent UDP from our sockets' addresses to a pod. A client that keeps
// sending would keep its entry, and never reach us. It runs once, when the
// sockets are open and the rules that make such entries are gone.
func clearKernelUDPFlows(logger klog.Logger, ipv4 *localhostproxy.Proxy, socketsOpen, rulesGone <-chan struct{}) {
	<-socketsOpen
	<-rulesGone
	ours := sets.New(ipv4.Sockets()...)
	table := conntrack.New()
	flows, err := table.ListEntries(unix.AF_INET)
	// An interrupted listing still has most of the table.
	if err == nil || errors.Is(err, unix.EINTR) {
		flows = slices.DeleteFunc(flows, func(flow *netlink.ConntrackFlow) bool {
			addr, _ := netip.AddrFromSlice(flow.Forward.DstIP)
			asked := localhostproxy.Socket{Address: netip.AddrPortFrom(addr.Unmap(), flow.Forward.DstPort), Protocol: v1.ProtocolUDP}
			translated := !flow.Reverse.SrcIP.Equal(flow.Forward.DstIP)
			return flow.Forward.Protocol != unix.IPPROTO_UDP || !translated || !ours.Has(asked)
		})
		_, err = table.DeleteEntries(unix.AF_INET, flows)
	}
	if err != nil {
		logger.Error(err, "Cannot clear old conntrack entries for UDP on loopback; if a client gets no answers, run: conntrack -D -p udp -d 127.0.0.1")
		return
	}
	logger.V(2).Info("Cleared old conntrack entries for UDP on loopback", "entries", len(flows))
}

//go:build linux

package kubeproxy

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	utiliptables "k8s.io/kubernetes/pkg/util/iptables"
)

// localnetGuard keeps other hosts from reaching 127.0.0.0/8 while
// route_localnet is on. kubelet looks for exactly this rule in the same chain.
const localnetGuard = ":KUBE-FIREWALL - [0:0]\n" +
	`-A KUBE-FIREWALL -m comment --comment "block incoming localnet connections" -d 127.0.0.0/8 ! -s 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP` + "\n"

func routeLocalnetIsOn() bool {
	value, err := utilsysctl.New().GetSysctl("net/ipv4/conf/all/route_localnet")
	return err == nil && value != 0
}

// loopbackRules adds our rules to each restore of the iptables proxier. They
// are part of its transaction and live in its chains, so they need no clean-up.
type loopbackRules struct {
	utiliptables.Interface
	served []netip.Addr
}

func (r loopbackRules) RestoreAll(data []byte, flush utiliptables.FlushFlag, counters utiliptables.RestoreCountersFlag) error {
	data, err := addLoopbackRules(data, r.served, !r.IsIPv6() && routeLocalnetIsOn())
	if err != nil {
		return err
	}
	return r.Interface.RestoreAll(data, flush, counters)
}

func addLoopbackRules(data []byte, served []netip.Addr, guard bool) ([]byte, error) {
	var rules []byte
	if guard {
		rules = append(rules, localnetGuard...)
	}
	// This chain drops traffic to a NodePort on every local address when the
	// Service's policy is Local and the node has no endpoint. RETURN skips that,
	// and unlike ACCEPT leaves the operator's own rules to decide.
	for _, addr := range served {
		rules = fmt.Appendf(rules, "-I KUBE-EXTERNAL-SERVICES -d %s -m comment --comment \"localhost NodePorts are served from userspace\" -j RETURN\n", addr)
	}
	if len(rules) == 0 {
		return data, nil
	}
	end := bytes.Index(data, []byte("\nCOMMIT\n"))
	if !bytes.HasPrefix(data, []byte("*filter\n")) || end < 0 {
		return nil, errors.New("the iptables proxier's rules do not begin with the filter table")
	}
	return slices.Concat(data[:end+1], rules, data[end+1:]), nil
}

// restoreNotifier calls restored after each restore that works.
type restoreNotifier struct {
	utiliptables.Interface
	restored func()
}

func (n restoreNotifier) RestoreAll(data []byte, flush utiliptables.FlushFlag, counters utiliptables.RestoreCountersFlag) error {
	err := n.Interface.RestoreAll(data, flush, counters)
	if err == nil {
		n.restored()
	}
	return err
}

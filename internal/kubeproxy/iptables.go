//go:build linux

package kubeproxy

import (
	"bytes"
	"errors"
	"slices"

	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
	utiliptables "k8s.io/kubernetes/pkg/util/iptables"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
)

// localnetGuard is the rule that the proxier leaves out once its own localhost
// NodePorts are off. kubelet looks for exactly this rule in the same chain.
const localnetGuard = ":KUBE-FIREWALL - [0:0]\n" +
	`-A KUBE-FIREWALL -m comment --comment "block incoming localnet connections" -d 127.0.0.0/8 ! -s 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP`

// loopbackRules adds the hook's rules to each restore of the iptables proxier. They
// are part of its transaction and live in its chains, so they need no clean-up.
type loopbackRules struct {
	utiliptables.Interface
	hook         *localhosthook.Hook
	tcpNodePorts func() []uint16
}

func (r loopbackRules) RestoreAll(data []byte, flush utiliptables.FlushFlag, counters utiliptables.RestoreCountersFlag) error {
	rules := proxyutil.NewLineBuffer()
	if r.hook.NeedsLocalnetGuard(utilsysctl.New()) {
		rules.Write(localnetGuard)
	}
	r.hook.WriteExemptions(rules)
	r.hook.WriteGuard(rules, r.tcpNodePorts())
	data, err := addFilterRules(data, rules.Bytes())
	if err != nil {
		return err
	}
	return r.Interface.RestoreAll(data, flush, counters)
}

func addFilterRules(data, rules []byte) ([]byte, error) {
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

//go:build linux

package e2e

import (
	"context"
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// messagePairs has each start-up message of stock kube-proxy, and ours for it.
var messagePairs = map[string]struct{ stock, ours string }{
	"default mode":    {"No kube-proxy mode specified", "No proxy mode is set"},
	"ipvs deprecated": {"The ipvs proxier has been deprecated", "ipvs mode is deprecated"},
	"ipvs unusable":   {"can't use the IPVS proxier", "this node cannot run ipvs mode"},
	"list unset":      {"nodePortAddresses is unset; ", "nodePortAddresses is unset, so"},
	"list lacks IPv4": {"accepted on all local IPv4 IPs", "nodePortAddresses has no IPv4 entry"},
	"list lacks IPv6": {"accepted on all local IPv6 IPs", "nodePortAddresses has no IPv6 entry"},
	"cluster CIDRs":   {"but clusterCIDRs contains only IPv6", "clusterCIDRs is IPv6 only"},
	"pod CIDRs":       {"but node.spec.podCIDRs contains only IPv6", "node.spec.podCIDRs is IPv6 only"},
	"source VIP":      {"but winkernel.sourceVip is IPv6", "winkernel.sourceVip is IPv6 only"},
	"excluded CIDRs":  {"but ipvs.excludeCIDRs contains only IPv6", "ipvs.excludeCIDRs is IPv6 only"},
	"healthz address": {"but healthzBindAddress is IPv6", "healthzBindAddress is IPv6 only"},
	"metrics address": {"but metricsBindAddress is IPv6", "metricsBindAddress is IPv6 only"},
	"primary family":  {`no support for primary IP family \"IPv6\"`, `cannot proxy its primary IP family \"IPv6\"`},
	"no node IP":      {"Can't determine this node's IP", "This node's IP is unknown"},
	"no local CIDR":   {"but no cluster CIDR specified for primary IP family", "there is no CIDR for it"},
	"invalid":         {"failed validate: ", "invalid configuration: KubeProxyConfiguration."},
	"incomplete":      {"failed complete: ", "loading the configuration: "},
	"logging":         {"initialize logging: ", "setting up logging: "},
	"kubeconfig":      {"stat /absent: no such file", "stat /absent: no such file"},
}

// provocation is a configuration, and the pairs of messages that it must cause.
type provocation struct {
	mode  string
	stack cluster.Stack
	args  []string
	// file, unless empty, ends a config file.
	file     string
	messages []string
	fatal    bool
}

const (
	sixOnlyCluster = "--cluster-cidr=fd00:128::/48"
	fourOnlyList   = "--nodeport-addresses=172.18.0.0/16"
)

var provocations = map[string]provocation{
	"nothing wrong":                   {mode: nftables, stack: cluster.DualStack},
	"no mode":                         {mode: iptables, stack: cluster.DualStack, args: []string{"--proxy-mode="}, messages: []string{"default mode", "list unset"}},
	"a list without IPv6":             {mode: nftables, stack: cluster.DualStack, args: []string{fourOnlyList}, messages: []string{"list lacks IPv6"}},
	"a list without IPv4":             {mode: iptables, stack: cluster.IPv4Only, args: listOf("fd00:18::/64"), messages: []string{"list lacks IPv4"}},
	"an IPv6 cluster CIDR":            {mode: nftables, stack: cluster.DualStack, args: []string{sixOnlyCluster}, messages: []string{"cluster CIDRs", "no local CIDR"}},
	"an IPv6 cluster CIDR on IPv4":    {mode: iptables, stack: cluster.IPv4Only, args: []string{fourOnlyList, sixOnlyCluster}, messages: []string{"cluster CIDRs"}, fatal: true},
	"an IPv6 bind address on IPv4":    {mode: nftables, stack: cluster.IPv4Only, args: []string{"--bind-address=fd00:18::99"}, messages: []string{"primary family"}, fatal: true},
	"a loopback bind address":         {mode: iptables, stack: cluster.IPv4Only, args: []string{fourOnlyList, "--bind-address=127.0.0.1"}, messages: []string{"no node IP"}},
	"a value that fails validation":   {mode: nftables, stack: cluster.IPv4Only, args: []string{"--oom-score-adj=2000"}, messages: []string{"invalid"}, fatal: true},
	"an unknown gate":                 {mode: nftables, stack: cluster.IPv4Only, args: []string{"--feature-gates=NoSuchGate=true"}, messages: []string{"incomplete"}, fatal: true},
	"an unknown log format":           {mode: iptables, stack: cluster.IPv4Only, args: []string{"--logging-format=morse"}, messages: []string{"logging"}, fatal: true},
	"a missing kubeconfig":            {mode: iptables, stack: cluster.IPv4Only, args: []string{"--kubeconfig=/absent"}, messages: []string{"kubeconfig"}, fatal: true},
	"ipvs mode":                       {mode: ipvs, stack: cluster.IPv4Only, messages: []string{"ipvs deprecated", "list unset"}},
	"an IPVS scheduler that is alien": {mode: ipvs, stack: cluster.IPv4Only, args: []string{fourOnlyList, "--ipvs-scheduler=absent"}, messages: []string{"ipvs unusable"}, fatal: true},
	"IPv6 pod CIDRs with an IPv4 bind address": {
		mode: nftables, stack: cluster.IPv6Only, args: []string{"--bind-address=172.18.9.9", "--cluster-cidr=", "--detect-local-mode=NodeCIDR"},
		messages: []string{"pod CIDRs"}, fatal: true,
	},
	"IPv6 settings on IPv4": {
		mode: iptables, stack: cluster.IPv4Only,
		file: `nodePortAddresses: [primary]
clusterCIDR: 10.128.0.0/9
healthzBindAddress: "[::1]:10256"
metricsBindAddress: "[::1]:10249"
ipvs: {excludeCIDRs: ["fd00:1::/64"]}
winkernel: {sourceVip: "fd00:1::1"}
`,
		messages: []string{"healthz address", "metrics address", "excluded CIDRs", "source VIP"},
	},
}

var _ = describeModes("start-up warnings and errors", allModes, func(mode string) {
	for name, p := range provocations {
		if p.mode != mode {
			continue
		}
		It("match stock kube-proxy's for "+name, func(ctx context.Context) {
			f := newFixture(ctx, mode, p.stack)
			// Every check has run by the time that this ends the process.
			args := append(slices.Clone(p.args), "--init-only")
			stockCommand, ourCommand := f.stock(args...), f.underTest(args...)
			if p.file != "" {
				stockCommand = f.stock(configFlag(f.configText(f.remote, p.file)), "--init-only")
				ourCommand = f.ours(configFlag(f.configText(f.local, p.file+gateInFile)), "--init-only")
			}
			stock := f.track(must(f.remote.Start(f.remote.KubeProxyCommand(stockCommand))))
			status, log := f.runKubeProxy(ctx, ourCommand)
			Expect(status).To(Equal(exitStatus(ctx, stock)))
			Expect(status != 0).To(Equal(p.fatal), "fatal")

			stockPaired, stockUnpaired := pairUp(stock.Log(), func(name string) string { return messagePairs[name].stock })
			ourPaired, ourUnpaired := pairUp(log, func(name string) string { return messagePairs[name].ours })
			Expect(stockPaired).To(ConsistOf(p.messages))
			Expect(ourPaired).To(ConsistOf(p.messages))
			// What is left can only come from code that both run.
			Expect(ourUnpaired).To(ConsistOf(stockUnpaired))
		})
	}
}, own)

var complaint = regexp.MustCompile(`^(?:[EWF]\d{4} [^\]]*\]|Error:) (.*)`)

// pairUp returns the names of the pairs whose message is in a log, and the
// warnings and errors that belong to none.
func pairUp(log string, messageOf func(name string) string) (paired, unpaired []string) {
	for line := range strings.Lines(log) {
		known := false
		for name := range messagePairs {
			if strings.Contains(line, messageOf(name)) {
				known = true
				if !slices.Contains(paired, name) {
					paired = append(paired, name)
				}
			}
		}
		if match := complaint.FindStringSubmatch(line); match != nil && !known {
			unpaired = append(unpaired, match[1])
		}
	}
	return paired, unpaired
}

//go:build linux

package e2e

import (
	"context"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	ourRuleComment = "localhost NodePorts are served from userspace"
	guardComment   = "block incoming localnet connections"
	flagzURL       = "http://127.0.0.1:10249/flagz"
	logRequests    = "-v=6"
)

// ruleDifferences is all that the gate changes in each mode's rules.
var ruleDifferences = map[string]struct{ added, removed []string }{
	iptables: {
		added: []string{
			`-A KUBE-EXTERNAL-SERVICES -d 127.0.0.1/32 -m comment --comment "` + ourRuleComment + `" -j RETURN`,
			`-A KUBE-EXTERNAL-SERVICES -d ::1/128 -m comment --comment "` + ourRuleComment + `" -j RETURN`,
			`-A KUBE-SERVICES ! -d 127.0.0.0/8 ` + nodePortsJump,
		},
		removed: []string{
			`-A KUBE-SERVICES ` + nodePortsJump,
			// It comes back whenever route_localnet is on.
			`-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "` + guardComment + `" -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP`,
		},
	},
}

// countsKernelLoopback matches the rule with which stock iptables mode counts a
// NodePort's loopback packets, where the kernel has nfacct. Those go too.
var countsKernelLoopback = regexp.MustCompile(`^-A KUBE-NODEPORTS -d 127.0.0.0/8 .* localhost_nps_accepted_pkts `)

// guardsNodePorts matches the rules that keep clients from another program at a NodePort, which have a spec of their own.
var guardsNodePorts = regexp.MustCompile(`^-A KUBE-NODEPORTS .*"only kube-proxy may answer at a localhost NodePort" .*-j (RETURN|DROP)$`)

const nodePortsJump = `-m comment --comment "kubernetes service nodeports; NOTE: this must be the last rule in this chain" -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS`

// sighting is what an operator can see of one run of kube-proxy.
type sighting struct {
	rules, rulesAfterCleanup []string
	config                   map[string]any
	metricNames              []string
	changes                  map[string]float64
	pages                    map[string]int
	watches                  []string
	eventReasons             []string
}

var _ = describeModes("beside stock kube-proxy", allModes, func(mode string) {
	Context("for the same Services on the same node", Ordered, ContinueOnFailure, func() {
		var stock, ours sighting
		BeforeAll(func(ctx context.Context) {
			f := newFixture(ctx, mode, stackForRestarts(mode))
			near, far := f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote)
			f.addServiceFor(ctx, far, withHealthCheck)
			f.addServiceFor(ctx, near, sticky(60), alsoOver(v1.ProtocolUDP))
			f.addService(ctx)
			s := f.addServiceFor(ctx, near)
			settleOn := func(b *backend) {
				f.expectAnswer(ctx, "tcp", b, f.atNodeIPs(s)...)
				if mode == ipvs {
					awaitEndOfIPVSSync(f.proxy)
				}
			}
			// One step at a time, so that an old rule cannot answer for a new one.
			change := func() {
				s.update(ctx, atNodePort(s.nodePort()-1000))
				settleOn(near)
				s.setEndpoints(ctx, far.endpoint())
				settleOn(far)
				s.setEndpoints(ctx, near.endpoint())
				settleOn(near)
				s.update(ctx, atNodePort(s.nodePort()+1000))
				settleOn(near)
			}
			stock = f.observe(ctx, f.stock("--profiling", logRequests), change)
			Expect(f.local.SetSysctl(routeLocalnet, "0")).To(Succeed())
			// What --cleanup leaves would pass for the next run's own.
			f.run(ctx, "nft", "flush ruleset")
			ours = f.observe(ctx, f.underTest("--profiling", logRequests), change)
		})

		It("writes the same rules, but for a listed few on loopback", func() {
			Expect(len(stock.rules)).To(BeNumerically(">", 50))
			added := slices.DeleteFunc(without(ours.rules, stock.rules), guardsNodePorts.MatchString)
			Expect(added).To(ConsistOf(ruleDifferences[mode].added))
			removed := slices.DeleteFunc(without(stock.rules, ours.rules), countsKernelLoopback.MatchString)
			Expect(removed).To(ConsistOf(ruleDifferences[mode].removed))
		})
		It("leaves nothing more after --cleanup", func() {
			Expect(len(ours.rulesAfterCleanup)).To(BeNumerically("<", len(ours.rules)))
			Expect(ours.rulesAfterCleanup).NotTo(ContainElement(MatchRegexp(`KUBE-SVC-|table ip6? kube-proxy|^TCP `)))
			Expect(without(ours.rulesAfterCleanup, stock.rulesAfterCleanup)).To(BeEmpty())
		})
		It("resolves the same configuration", func() {
			Expect(ours.config).To(Equal(stock.config))
		})
		It("has the same metrics, and ours", func() {
			Expect(without(stock.metricNames, ours.metricNames)).To(BeEmpty())
			Expect(without(ours.metricNames, stock.metricNames)).To(HaveEach(HavePrefix(metricPrefix)))
		})
		It("counts the same changes", func() {
			Expect(stock.changes).To(HaveKeyWithValue("service_changes_total", BeNumerically(">", 0)))
			Expect(ours.changes).To(Equal(stock.changes))
		})
		It("has the same HTTP endpoints, but for /flagz", func() {
			Expect(stock.pages).To(HaveEach(http.StatusOK))
			want := maps.Clone(stock.pages)
			want[flagzURL] = http.StatusNotFound
			Expect(ours.pages).To(Equal(want))
		})
		It("opens the same watches", func() {
			Expect(stock.watches).To(ContainElement(ContainSubstring("/endpointslices?labelSelector=")))
			Expect(ours.watches).To(Equal(stock.watches))
		})
		It("records the same Events", func() {
			Expect(ours.eventReasons).To(Equal(stock.eventReasons))
		})
	})

	if mode == nftables {
		It("has the same flags, and two more gates", func(ctx context.Context) {
			f := newFixture(ctx, mode, cluster.IPv4Only)
			help := func(binary string) []string { return slices.Collect(strings.Lines(f.run(ctx, binary, "--help"))) }
			stock, ours := help(cluster.StockKubeProxy), help(*kubeProxyBinary)
			Expect(without(stock, ours)).To(BeEmpty())
			Expect(without(ours, stock)).To(ConsistOf(ContainSubstring(mainGate+"=true|false (ALPHA"), ContainSubstring(udpGate+"=true|false (ALPHA")))
		})
	}
}, own)

// observe runs a kube-proxy through some changes, and cleans up after it.
func (f *fixture) observe(ctx context.Context, k cluster.KubeProxy, change func()) sighting {
	GinkgoHelper()
	seen := sighting{changes: map[string]float64{}, pages: map[string]int{}}
	f.startKubeProxy(ctx, k)
	change()

	var metrics cluster.Metrics
	Eventually(func(g Gomega) {
		metrics = must(f.local.Metrics(ctx, f.metricsAddress))
		for _, name := range []string{"service_changes_total", "endpoint_changes_total", "service_changes_pending", "endpoint_changes_pending"} {
			seen.changes[name] = metrics.Sum("kubeproxy_sync_proxy_rules_" + name)
		}
		g.Expect(seen.changes["service_changes_pending"] + seen.changes["endpoint_changes_pending"]).To(BeZero())
	}).Should(Succeed())
	seen.metricNames = slices.Collect(maps.Keys(metrics))
	seen.config = resolvedConfig(ctx, f.local)
	for _, page := range []string{
		"http://127.0.0.1:10256/healthz", "http://127.0.0.1:10256/livez", "http://127.0.0.1:10249/healthz", "http://127.0.0.1:10249/proxyMode",
		"http://127.0.0.1:10249/metrics/slis", "http://127.0.0.1:10249/statusz", "http://127.0.0.1:10249/debug/pprof/", flagzURL,
	} {
		seen.pages[page] = must(getPage(ctx, f.local.Host, page)).Status
	}
	seen.eventReasons = takeEvents(ctx, f.local)

	f.stopProxy(ctx)
	seen.watches = watchesIn(f.proxy.Log())
	seen.rules = f.ruleLines(ctx)
	k.Args = append(k.Args, "--cleanup")
	// Without IPVS in the kernel, even Kubernetes' own clean-up may report an error.
	f.runKubeProxy(ctx, k)
	seen.rulesAfterCleanup = f.ruleLines(ctx)
	return seen
}

// awaitEndOfIPVSSync needs a log made with logRequests. The other modes commit
// their rules at once, but here traffic flows before the IP sets are written
// and the old virtual servers are deleted.
func awaitEndOfIPVSSync(kubeProxy *cluster.Process) {
	GinkgoHelper()
	Eventually(func(g Gomega) {
		log := kubeProxy.Log()
		begun, ended := strings.Count(log, `"Syncing ipvs proxier rules"`), strings.Count(log, `"syncProxyRules complete"`)
		g.Expect(begun).To(And(BeNumerically(">", 0), Equal(ended)), "syncs begun, against syncs ended")
	}).Should(Succeed())
}

var grantedRequest = regexp.MustCompile(`"Response" .*url="([^"]+)" status="200 OK"`)

// watchesIn returns the path and selectors of each watch in a log made with
// logRequests. The API server's own count would include the watches of earlier
// specs, which it can be slow to close.
func watchesIn(log string) []string {
	GinkgoHelper()
	var watches []string
	for _, match := range grantedRequest.FindAllStringSubmatch(log, -1) {
		request := must(url.Parse(match[1]))
		if query := request.Query(); query.Has("watch") {
			maps.DeleteFunc(query, func(key string, _ []string) bool { return !strings.HasSuffix(key, "Selector") })
			watches = append(watches, request.Path+"?"+query.Encode())
		}
	}
	slices.Sort(watches)
	return watches
}

// volatile matches what differs between two runs of the same kube-proxy: dates,
// counters and seeds, and a rule that nftables mode writes only if it happens
// to hear of the ServiceCIDRs before its first sync.
var volatile = regexp.MustCompile(`^#.*|.*to unallocated ClusterIPs.*|\[\d+:\d+\]| initval 0x\w+|(?: +\d+){2} *$|^\s+|,$`)

// ruleLines returns the local node's rules and IPVS servers. Those of iptables
// are in its own words only, though nft can list them too.
func (f *fixture) ruleLines(ctx context.Context) []string {
	GinkgoHelper()
	listing := f.run(ctx, "iptables-save") + f.run(ctx, "ip6tables-save")
	for table := range strings.Lines(f.run(ctx, "nft", "list tables")) {
		if !slices.Contains([]string{"filter", "nat", "mangle"}, strings.Fields(table)[2]) {
			listing += f.run(ctx, "nft", "--stateless", "list "+table)
		}
	}
	if f.mode == ipvs {
		listing += f.run(ctx, "cat", "/proc/net/ip_vs") + f.run(ctx, "ipset", "save")
	}
	var lines []string
	for line := range strings.SplitSeq(listing, "\n") {
		if line = volatile.ReplaceAllString(line, ""); line != "" {
			lines = append(lines, line)
		}
	}
	return lines
}

// without returns what is left of lines when one is taken out for each of others.
func without(lines, others []string) []string {
	lines = slices.Clone(lines)
	for _, other := range others {
		if i := slices.Index(lines, other); i >= 0 {
			lines = slices.Delete(lines, i, i+1)
		}
	}
	return lines
}

// takeEvents waits for a node's Starting Event, which ends start-up. It returns
// the reasons of the node's Events, and deletes them.
func takeEvents(ctx context.Context, node *cluster.Node) []string {
	GinkgoHelper()
	reasons := sets.New[string]()
	Eventually(func() []string {
		for _, event := range must(eventsAbout(ctx, node.Name)) {
			reasons.Insert(event.Reason)
			Expect(testCluster.Client.EventsV1().Events(event.Namespace).Delete(ctx, event.Name, metav1.DeleteOptions{})).To(Succeed())
		}
		return sets.List(reasons)
	}).Should(ContainElement("Starting"))
	// kube-proxy records this one before it begins to send Events, so whether it
	// arrives is a race.
	return sets.List(reasons.Delete("IPVSDeprecation"))
}

//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const gateInFile = "featureGates:\n  " + mainGate + ": true\n"

// configText returns a config file for a node, with more lines at its end.
func (f *fixture) configText(node *cluster.Node, more string) string {
	return fmt.Sprintf(`apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: %s
clientConnection:
  kubeconfig: %s
conntrack:
  maxPerCore: 0
%s`, f.mode, node.Kubeconfig, more)
}

func configFlag(text string) string {
	GinkgoHelper()
	return "--config=" + writeFile(GinkgoT().TempDir(), "config", text)
}

// resolvedConfig returns a kube-proxy's /configz, without the fields that name
// its node and its gates.
func resolvedConfig(ctx context.Context, node *cluster.Node) map[string]any {
	GinkgoHelper()
	var pages map[string]map[string]any
	Expect(json.Unmarshal([]byte(must(getPage(ctx, node.Host, "http://"+cluster.KubeProxyMetricsAddress+"/configz")).Body), &pages)).To(Succeed())
	config := pages["kubeproxy.config.k8s.io"]
	Expect(config).To(HaveKey("mode"))
	delete(config, "featureGates")
	delete(config, "hostnameOverride")
	delete(config["clientConnection"].(map[string]any), "kubeconfig")
	return config
}

var _ = describeModes("start-up", []string{nftables}, func(mode string) {
	var f *fixture
	BeforeEach(func(ctx context.Context) { f = newFixture(ctx, mode, cluster.DualStack) })

	DescribeTable("stops with a message that names the bad value",
		func(ctx context.Context, named string, args ...string) {
			status, log := f.runKubeProxy(ctx, f.ours(args...))
			Expect(status).To(Equal(1))
			Expect(log).To(ContainSubstring(named))
		},
		Entry("a malformed CIDR", "127.0.0.1/33", mainGateOn, "--nodeport-addresses=127.0.0.1/33"),
		Entry("a bare IP", `\"127.0.0.1\"`, mainGateOn, "--nodeport-addresses=primary,127.0.0.1"),
		Entry("an unknown keyword", "loopback", mainGateOn, "--nodeport-addresses=loopback"),
		Entry("a repeated keyword", `\"localhost\"`, mainGateOn, "--nodeport-addresses=localhost,localhost"),
		Entry("an unknown gate", "NoSuchGate", mainGateOn+",NoSuchGate=true"),
		Entry("the UDP gate alone", "disabled: ["+mainGate+"]", "--feature-gates="+udpGate+"=true"),
	)

	DescribeTable("reads a config file as stock kube-proxy does",
		func(ctx context.Context, disguise func(string) string) {
			const settings = "nodePortAddresses: [primary, 127.0.0.1/32]\nconfigSyncPeriod: 7m\n"
			pod := f.addBackend(ctx, f.local)
			s := f.addServiceFor(ctx, pod)
			f.startOnBothNodes(ctx,
				f.ours(configFlag(disguise(f.configText(f.local, settings+gateInFile)))),
				f.stock(configFlag(disguise(f.configText(f.remote, settings)))))
			f.expectAnswer(ctx, "tcp", pod, s.at(loopback4))
			Expect(f.failing(ctx, "tcp", s.at(loopback6))()).To(beRefused())
			Expect(resolvedConfig(ctx, f.local)).To(And(Equal(resolvedConfig(ctx, f.remote)), HaveKeyWithValue("configSyncPeriod", "7m0s")))
		},
		Entry("with CRLF line ends", func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") }),
		Entry("with a byte-order mark", func(text string) string { return "\ufeff" + text }),
		Entry("with comments", func(text string) string {
			return "# " + mainGate + ": false\n" + strings.ReplaceAll(text, "\n", " # a remark\n")
		}),
		Entry("in JSON", func(text string) string { return string(must(yaml.YAMLToJSON([]byte(text)))) }),
		Entry("with an unknown field", func(text string) string { return text + "noSuchField: 1\n" }),
	)

	It("says that the gate's flag does nothing beside a config file", func(ctx context.Context) {
		s := f.addServiceFor(ctx, f.addBackend(ctx, f.local))
		f.startProxy(ctx, configFlag(f.configText(f.local, "")))
		Expect(logLines(f.proxy, "no effect beside --config")).To(HaveLen(1))
		Expect(f.sockets(ctx, s.nodePort())).To(BeEmpty())
	})

	It("serves, and says so once, when Kubernetes' own alpha gate is on too", func(ctx context.Context) {
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.startProxy(ctx, listOf("primary,localhost", "--feature-gates="+alphaGate+"=true")...)
		f.expectServedByUs(ctx, s, pod)
		Expect(logLines(f.proxy, alphaGate)).To(ConsistOf(ContainSubstring(mainGate)))
		Expect(f.metric(ctx, "listener_creation_failures_total")()).To(BeZero())
	})

	It("gives Kubernetes' version and its own", func(ctx context.Context) {
		stock := strings.TrimSpace(f.run(ctx, cluster.StockKubeProxy, "--version"))
		Expect(stock).To(MatchRegexp(`^Kubernetes v1\.\d+\.\d+$`))
		Expect(f.run(ctx, *kubeProxyBinary, "--version")).To(HavePrefix(stock + "+localhostproxy."))
	})

	It("applies the conntrack settings", func(ctx context.Context) {
		f.startProxy(ctx, "--conntrack-tcp-timeout-established=1234s", "--conntrack-tcp-timeout-close-wait=345s",
			"--conntrack-udp-timeout=56s", "--conntrack-udp-timeout-stream=78s", "--conntrack-tcp-be-liberal")
		for name, want := range map[string]string{
			"tcp_timeout_established": "1234", "tcp_timeout_close_wait": "345", "udp_timeout": "56", "udp_timeout_stream": "78", "tcp_be_liberal": "1",
		} {
			Expect(f.local.Sysctl("net.netfilter.nf_conntrack_"+name)).To(Equal(want), name)
		}
	})
}, own)

var _ = describeModes("--write-config-to", nativeModes, func(mode string) {
	DescribeTable("writes what reads back to the same behaviour",
		func(ctx context.Context, served bool, args ...string) {
			f := newFixture(ctx, mode, cluster.DualStack)
			pod := f.addBackend(ctx, f.remote)
			s := f.addServiceFor(ctx, pod)
			path := filepath.Join(GinkgoT().TempDir(), "config")
			status, _ := f.runKubeProxy(ctx, f.underTest(append(args, "--write-config-to="+path)...))
			Expect(status).To(BeZero())
			// Were it lost, the next kube-proxy would change a setting of the whole machine.
			Expect(os.ReadFile(path)).To(ContainSubstring("maxPerCore: 0\n"))

			f.startKubeProxy(ctx, f.ours("--config="+path))
			f.expectAnswer(ctx, "tcp", pod, s.at(f.local.IPv4()))
			if served {
				f.expectServedByUs(ctx, s, pod)
			} else {
				Expect(f.sockets(ctx, s.nodePort())).To(BeEmpty())
			}
		},
		Entry("for an unset list", true),
		Entry("for primary", false, "--nodeport-addresses=primary"),
	)
}, own)

var _ = describeModes("--init-only", allModes, func(mode string) {
	It("sets the sysctls that stock kube-proxy sets, but not route_localnet", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		args := []string{"--init-only", "--conntrack-tcp-timeout-established=1234s"}
		stock := f.track(must(f.remote.Start(f.remote.KubeProxyCommand(f.stock(args...)))))
		status, _ := f.runKubeProxy(ctx, f.underTest(args...))
		Expect([]int{status, exitStatus(ctx, stock)}).To(HaveEach(0))

		names := []string{"net.netfilter.nf_conntrack_tcp_timeout_established", "net.ipv4.conf.all.arp_ignore"}
		if mode == ipvs {
			names = append(names, "net.ipv4.vs.conntrack", "net.ipv4.vs.expire_nodest_conn")
		}
		for _, name := range names {
			Expect(f.local.Sysctl(name)).To(Equal(must(f.remote.Sysctl(name))), name)
		}
		Expect(f.local.Sysctl(names[0])).To(Equal("1234"))
		Expect(f.local.Sysctl(routeLocalnet)).To(Equal("0"))
	})
}, own)

//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	"k8s.io/kubernetes/pkg/proxy/apis"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var _ = describeModes("add-on beside stock kube-proxy", nativeModes, func(mode string) {
	serve := func(ctx context.Context, f *fixture) {
		f.addonBesideStock(ctx)
		f.addonStart(ctx, addonUDP)
		f.bindGrace = 30 * time.Second
	}
	specs := []func(*fixture){portableSpecs}
	// Only this mode's rules apply to loopback.
	if mode == iptables {
		specs = append(specs, relaySpecs)
		withSharedFixture(mode, cluster.IPv4Only, serve, reachSpecs)
		withSharedFixture(mode, cluster.IPv6Only, serve, reachSpecs)
	}
	withSharedFixture(mode, cluster.DualStack, serve, specs...)
}, own)

var _ = describeModes("add-on beside stock kube-proxy", []string{ipvs}, func(mode string) {
	It("serves both loopbacks, over TCP and UDP", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		f.addonBesideStock(ctx)
		f.addonNew(ctx, addonUDP).start()
		f.expectAnswer(ctx, "tcp", pod, s.at(f.local.IPv4()), s.at(loopback4), s.at(loopback6))
		f.expectAnswer(ctx, "udp", pod, s.addrs()...)
	})
}, own)

var _ = describeModes("add-on beside stock kube-proxy", []string{iptables}, func(mode string) {
	It("gets no client at 127.0.0.1 while kube-proxy's own localhost NodePorts are on", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.startKubeProxy(ctx, f.stock())
		f.addonStart(ctx)
		f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
		Eventually(f.metric(ctx, "connections_total", "ip_family=IPv6")).Should(BeNumerically(">", 0))
		Expect(f.metric(ctx, "connections_total", "ip_family=IPv4")()).To(BeZero())
	})

	It("is cut off by kube-proxy's rule for external policy Local with no endpoint on the node", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		near, far := f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, far, externalLocal)
		f.addonStart(ctx)
		f.expectAnswer(ctx, "tcp", far, s.addrs()...)
		f.addonBesideStock(ctx)
		f.expectDropped(ctx, "tcp", s.addrs()...)
		s.setEndpoints(ctx, near.endpoint(), far.endpoint())
		f.expectAnswer(ctx, "tcp", near, s.addrs()...)
	})
}, own)

var _ = describeModes("add-on beside stock kube-proxy", []string{nftables}, func(mode string) {
	It("gets no TCP port until kube-proxy's own alpha proxy lets go", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		stock := f.startKubeProxy(ctx, f.stock("--feature-gates="+alphaGate+"=true", "--nodeport-addresses=primary,localhost"))
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		f.addonStart(ctx)
		unbound := f.metric(ctx, "unserved_ports", "reason=bind_failed")
		Eventually(unbound).Should(BeEquivalentTo(1))
		stock.Kill()
		Eventually(unbound).Should(BeZero())
		f.expectAnswer(ctx, "tcp", pod, s.addr())
	})

	It("is refused by the rules of kube-proxy's alpha gate, unless their list names loopback", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		f.addonStart(ctx, addonUDP)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		f.expectAnswer(ctx, "udp", pod, s.addr())

		gate := "--feature-gates=" + alphaGate + "=true"
		f.startKubeProxy(ctx, f.stock(gate))
		f.expectRefused(ctx, "tcp", s.addr())
		Eventually(f.failing(ctx, "udp", s.addr())).Should(HaveOccurred())
		f.stopProxy(ctx)

		// With the new list, stock kube-proxy fails to delete a chain that it has left.
		f.run(ctx, "nft", "flush", "ruleset")
		f.startKubeProxy(ctx, f.stock(gate, "--nodeport-addresses=primary,localhost"))
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Expect(f.failing(ctx, "udp", s.addr())()).To(HaveOccurred())
	})

	It("leaves alone a Service that is labelled for another proxy", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.addonStart(ctx)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		s.update(ctx, func(s *v1.Service) { s.Labels = map[string]string{apis.LabelServiceProxyName: "other"} })
		f.expectReleased(ctx, s.addr())
	})

	It("serves only the addresses that it is given, and no UDP without the gate", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.DualStack)
		s := f.addServiceFor(ctx, f.addBackend(ctx, f.remote), alsoOver(v1.ProtocolUDP))
		f.addonStart(ctx, "--nodeport-addresses=127.0.1.1/32")
		Expect(f.sockets(ctx, s.nodePort())).To(ConsistOf(fmt.Sprint("tcp 127.0.1.1:", s.nodePort())))
	})

	It("has no privilege, and changes no rule, sysctl or conntrack entry", func(ctx context.Context) {
		needProgram("conntrack", "conntrack")
		f := newFixture(ctx, mode, cluster.DualStack)
		first, second := f.addBackend(ctx, f.remote), f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, first, alsoOver(v1.ProtocolUDP))
		// The rules stay, and any change from here on is the add-on's.
		f.addonBesideStock(ctx).Kill()
		// kube-proxy deletes such an entry once its endpoint has gone.
		f.run(ctx, "conntrack", "-I", "-p", "udp", "-t", "600", "-s", "127.0.0.1", "-d", "127.0.0.1", "--sport", "999", "--dport", fmt.Sprint(s.nodePort()),
			"--dst-nat", fmt.Sprintf("%s:%d", first.IPv4(), backendPort))
		translated := func() string {
			return regexp.MustCompile(`(?m)^(\w+ +\d+) \d+`).ReplaceAllString(f.run(ctx, "conntrack", "-L", "--any-nat"), "$1")
		}
		rules, sysctls, entries := f.run(ctx, "nft", "--stateless", "list", "ruleset"), addonSysctls(f.local.Host), translated()
		Expect(entries).To(ContainSubstring("sport=999"))

		addon := f.addonStart(ctx, addonUDP)
		Expect(addonProcStatus(addon.PID())).To(And(HaveKeyWithValue("CapPrm", "0"), HaveKeyWithValue("CapEff", "0")))
		for _, pod := range []*backend{first, second} {
			s.setEndpoints(ctx, pod.endpoint())
			f.expectAnswer(ctx, "tcp", pod, s.addrs()...)
			f.expectAnswer(ctx, "udp", pod, s.addrs()...)
		}
		Expect(f.run(ctx, "nft", "--stateless", "list", "ruleset")).To(Equal(rules))
		Expect(addonSysctls(f.local.Host)).To(Equal(sysctls))
		Expect(translated()).To(Equal(entries))
		Expect(addon.Log()).NotTo(MatchRegexp(`(?m)^[EW]\d`), "it must not even try")
	})
}, own)

// addonSysctls returns the host's network settings.
func addonSysctls(host *cluster.Host) map[string]string {
	GinkgoHelper()
	settings := map[string]string{}
	Expect(host.Do(func() error {
		return filepath.Walk("/proc/sys/net", func(path string, info fs.FileInfo, err error) error {
			// What cannot be written is a reading, such as a count. Some settings cannot be read while unset.
			if err == nil && info.Mode().IsRegular() && info.Mode()&0o200 != 0 {
				value, _ := os.ReadFile(path)
				settings[path] = string(value)
			}
			return err
		})
	})).To(Succeed())
	Expect(settings).To(HaveKeyWithValue("/proc/sys/net/ipv4/conf/all/route_localnet", "0\n"))
	return settings
}

var _ = describeModes("add-on", []string{nftables}, func(mode string) {
	It("takes an address list, a metrics address and a log format that were copied from kube-proxy", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		addon := f.addonStart(ctx, "--nodeport-addresses=primary,localhost", "--metrics-bind-address=0.0.0.0", "--logging-format=json", "-v=2")
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Expect(f.sockets(ctx, s.nodePort())).To(ConsistOf(socketNames("tcp", s.addr())))
		Eventually(f.remote.Metrics).WithArguments(ctx, f.local.IPv4().String()+":10349").Should(HaveKey(metricPrefix + "listeners"))
		Eventually(logLines).WithArguments(addon.Process, `"state":"serving"`).ShouldNot(BeEmpty())
		Expect(logLines(addon.Process, "")).To(HaveEach(Satisfy(func(line string) bool { return json.Valid([]byte(line)) })))
	})
}, own)

//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	"golang.org/x/sync/errgroup"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

var (
	// The nodes of the address table have these beside their usual addresses.
	secondLoopback     = netip.MustParseAddr("127.0.0.2")
	secondaryAddresses = []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}

	// debianHostName is a loopback address that no interface has.
	debianHostName = netip.MustParseAddr("127.0.1.1")
)

const (
	optOut = "--iptables-localhost-nodeports=false"
	// localhostUnsupported is what Kubernetes' proxiers log on each sync.
	localhostUnsupported = "includes localhost but"
)

type addressRow struct {
	args     []string
	modes    []string
	served   []netip.Addr
	warnings int
}

func listOf(entries string, more ...string) []string {
	return append(more, "--nodeport-addresses="+entries)
}

var addressTable = []addressRow{
	{modes: allModes, served: []netip.Addr{loopback4, loopback6}},
	{args: listOf("primary"), modes: nativeModes},
	{args: listOf("primary,127.0.0.1/32"), modes: allModes, served: []netip.Addr{loopback4}},
	{args: listOf("localhost"), modes: nativeModes, served: []netip.Addr{loopback4, secondLoopback, loopback6}},
	{args: listOf("all"), modes: nativeModes, served: []netip.Addr{loopback4, secondLoopback, loopback6}},
	{args: listOf("126.0.0.0/7"), modes: nativeModes, served: []netip.Addr{loopback4, secondLoopback}},
	{args: listOf("127.9.0.0/16"), modes: nativeModes, warnings: 1},
	{args: listOf("127.0.1.1/32"), modes: nativeModes, served: []netip.Addr{debianHostName}},
	{args: listOf("192.0.2.0/24,::1/128"), modes: nativeModes, served: []netip.Addr{loopback6}},
	{args: []string{optOut}, modes: []string{iptables}},
	{args: []string{optOut}, modes: []string{nftables}, served: []netip.Addr{loopback4, loopback6}},
	{args: listOf("all", optOut), modes: []string{iptables}},
	{args: listOf("primary,127.0.0.1/32", optOut), modes: []string{iptables}, served: []netip.Addr{loopback4}},
}

var _ = describeModes("the address list", allModes, func(mode string) {
	for _, row := range addressTable {
		if slices.Contains(row.modes, mode) {
			It(fmt.Sprintf("%v serves %v, and other addresses as stock kube-proxy does", row.args, row.served), own, func(ctx context.Context) {
				checkAddressRow(ctx, newFixture(ctx, mode, cluster.DualStack), row)
			})
		}
	}
	if mode == ipvs {
		return
	}

	It("localhost serves 127.0.0.1, and the node's IP to no other host", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.startProxy(ctx, listOf("localhost")...)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		Expect(ask(ctx, f.addNeighbour(ctx), "tcp", s.at(f.local.IPv4()))).Error().To(beRefused())
	})

	for _, list := range []string{"primary,127.0.0.1/32", "0.0.0.0/0,127.0.0.1/8"} {
		It(list+" carries six downloads of 50 MiB at once, and reaches both nodes' pods", func(ctx context.Context) {
			const size = 50 * mebibyte
			f := newFixture(ctx, mode, cluster.IPv4Only)
			near, far, source := f.addBackend(ctx, f.local), f.addBackend(ctx, f.remote), f.addPod(ctx, f.remote)
			listener := source.listen()
			downloads, s := f.addServiceFor(ctx, source, atNodePort(registryNodePort)), f.addService(ctx)
			s.setEndpoints(ctx, near.endpoint(), far.endpoint())
			f.startProxy(ctx, listOf(list)...)
			f.awaitPool(ctx, "tcp", s.addr(), near, far)

			var transfers errgroup.Group
			sums := make([][]byte, 6)
			for i := range sums {
				st := f.connect(ctx, downloads, listener)
				Expect(st.allow(3 * *patience)).To(Succeed())
				transfers.Go(func() error {
					if _, err := io.Copy(st.server, noise(size)); err != nil {
						return err
					}
					return st.server.Close()
				})
				transfers.Go(func() (err error) {
					sums[i], err = checksum(st.client)
					return err
				})
			}
			Expect(transfers.Wait()).To(Succeed())
			Expect(sums).To(HaveEach(must(checksum(noise(size)))))
		})
	}
})

// checkAddressRow runs our kube-proxy on the local node, and stock on the remote one.
func checkAddressRow(ctx context.Context, f *fixture, row addressRow) {
	for _, node := range []*cluster.Node{f.local, f.remote} {
		addresses := fmt.Sprintf("address add %s/8 dev lo\naddress add %s dev eth0\naddress add %s dev eth0 nodad\n",
			secondLoopback, secondaryAddresses[0], secondaryAddresses[1])
		Expect(exitStatus(ctx, must(node.Start(cluster.Command{Path: "ip", Args: []string{"-batch", "-"}, Stdin: addresses})))).To(BeZero())
	}
	pod, neighbour := f.addBackend(ctx, f.addNode(ctx, remoteZone)), f.addNeighbour(ctx)
	s, checked := f.addServiceFor(ctx, pod), f.addServiceFor(ctx, pod, withHealthCheck)
	f.startOnBothNodes(ctx, f.underTest(row.args...), f.stock(row.args...))

	var served []netip.AddrPort
	for _, addr := range row.served {
		served = append(served, s.at(addr))
	}
	f.expectAnswer(ctx, "tcp", pod, served...)
	Expect(f.sockets(ctx, s.nodePort())).To(ConsistOf(socketNames("tcp", served...)))
	for _, addr := range []netip.Addr{loopback4, secondLoopback, debianHostName, loopback6} {
		if !slices.Contains(row.served, addr) {
			Expect(f.failing(ctx, "tcp", s.at(addr))()).To(beRefused(), "at %s", addr)
		}
	}
	Expect(f.local.Sysctl(routeLocalnet)).To(Equal("0"))
	Expect(logLines(f.proxy, localhostUnsupported)).To(BeEmpty())
	Expect(logLines(f.proxy, "covers none of the node's loopback addresses")).To(HaveLen(row.warnings))

	outcomes := func(node *cluster.Node) map[string]string {
		outcome := map[string]string{}
		for i, ip := range node.IPs {
			outcome[fmt.Sprint("primary ", i)] = outcomeOf(ask(ctx, neighbour, "tcp", s.at(ip)))
		}
		for _, ip := range secondaryAddresses {
			outcome[ip.String()] = outcomeOf(ask(ctx, node.Host, "tcp", s.at(ip)))
		}
		for i, ip := range slices.Concat(node.IPs, secondaryAddresses, f.loopbacks()) {
			health, err := getPage(ctx, node.Host, checked.healthCheckURL(ip))
			outcome[fmt.Sprint("health check ", i)] = outcomeOf(http.StatusText(health.Status), err)
		}
		return outcome
	}
	Eventually(func(g Gomega) {
		g.Expect(outcomes(f.local)).To(And(Equal(outcomes(f.remote)), Not(ContainElement(ContainSubstring("timeout")))))
	}).Should(Succeed())
}

// outcomeOf returns an answer, or the cause of an error without its addresses.
func outcomeOf(answer string, err error) string {
	if err == nil {
		return answer
	}
	return err.Error()[strings.LastIndex(err.Error(), ":")+1:]
}

var _ = describeModes("a list that covers loopback", []string{iptables}, func(mode string) {
	for _, logging := range []string{"--feature-gates=ContextualLogging=false", "--logging-format=json"} {
		It("logs no complaint on each sync with "+logging, func(ctx context.Context) {
			f := newFixture(ctx, mode, cluster.DualStack)
			// Stock kube-proxy shows that there is something to keep out of the log.
			stock := f.startOnBothNodes(ctx, f.underTest(listOf("localhost", logging, "--v=2")...), f.stock(listOf("localhost", optOut)...))
			Expect(logLines(stock, localhostUnsupported)).NotTo(BeEmpty())
			Expect(logLines(f.proxy, "SyncProxyRules complete")).NotTo(BeEmpty())
			Expect(logLines(f.proxy, localhostUnsupported)).To(BeEmpty())
			if strings.HasSuffix(logging, "json") {
				Expect(logLines(f.proxy, "")).To(HaveEach(HavePrefix("{")))
			}
		})
	}
}, own)

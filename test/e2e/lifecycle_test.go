//go:build linux

package e2e

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"time"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const drainTimeout = 10 * time.Second

var _ = describeModes("the process", nativeModes, func(mode string) {
	var f *fixture
	BeforeEach(func(ctx context.Context) { f = newFixture(ctx, mode, cluster.IPv4Only) })

	It("lets a download finish after SIGTERM, and exits as soon as it has", func(ctx context.Context) {
		f.startProxy(ctx)
		st, _, _ := f.openStream(ctx)
		Expect(f.proxy.Signal(syscall.SIGTERM)).To(Succeed())
		expectEarlyDrain(ctx, f.proxy, st)
	})

	It("does not end a stream cleanly when it is killed", func(ctx context.Context) {
		f.startProxy(ctx)
		st, _, _ := f.openStream(ctx)
		f.proxy.Kill()
		if !hasOurGates() && st.exchange() == nil {
			// A stream through the kernel does not end at all.
			return
		}
		Expect(howItEnds(st.client)).To(beReset())
		Expect(howItEnds(st.server)).To(beReset())
	})

	It("serves again at once after a restart, in spite of TIME_WAIT", func(ctx context.Context) {
		f.startProxy(ctx)
		st, s, pod := f.openStream(ctx)
		// The side that closes first is the one that waits.
		Expect(st.server.Close()).To(Succeed())
		Expect(howItEnds(st.client)).To(Succeed())
		Expect(st.client.Close()).To(Succeed())
		if hasOurGates() {
			Eventually(f.run).WithArguments(ctx, "ss", "-Htn", "state", "time-wait", fmt.Sprintf("sport = :%d", s.nodePort())).ShouldNot(BeEmpty())
		}
		f.stopProxy(ctx)

		pod = f.addBackend(ctx, pod.Node)
		s.setEndpoints(ctx, pod.endpoint())
		f.startProxy(ctx)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
	})

	It("stays calm, healthy and in sync when clients outnumber its descriptors", func(ctx context.Context) {
		k := f.underTest()
		k.MaxFiles = 256
		f.startKubeProxy(ctx, k)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())
		logged := len(logLines(f.proxy, ""))

		var held []net.Conn
		for i := range 500 {
			conn, err := f.local.Dial(ctx, "tcp", s.addr().String())
			if err == nil {
				held = append(held, closeLater(conn))
				_, err = askOver(conn)
			}
			Expect(err).To(Or(Succeed(), beReset()), "client %d", i)
		}
		if hasOurGates() {
			Expect(f.metric(ctx, "connections_total", "result=over_limit")()).To(BeNumerically(">", 500-256/2))
		}

		fresh := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, fresh.at(f.local.IPv4()))
		Expect(getPage(ctx, f.local.Host, "http://127.0.0.1:10256/healthz")).To(HaveField("Status", http.StatusOK))
		used := cpuTime(f.proxy)
		Consistently(func() time.Duration { return cpuTime(f.proxy) - used }, time.Second).Should(BeNumerically("<", 150*time.Millisecond))
		Expect(len(logLines(f.proxy, "")) - logged).To(BeNumerically("<=", 3))

		for _, conn := range held {
			Expect(conn.Close()).To(Succeed())
		}
		f.expectAnswer(ctx, "tcp", pod, s.addr(), fresh.addr())
	})
})

// This runs last: the EndpointSlice controller takes a while to come back.
var _ = describeModes("the process", nativeModes, func(mode string) {
	It("keeps serving while the API server is down", func(ctx context.Context) {
		f := newFixture(ctx, mode, cluster.IPv4Only)
		f.startProxy(ctx)
		st, _, _ := f.openStream(ctx)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())

		testCluster.StopAPIServer()
		DeferCleanup(testCluster.StartAPIServer)
		Eventually(f.anyMetric(ctx, "rest_client_requests_total", "code=<error>")).ShouldNot(BeZero())
		Consistently(f.asking(ctx, "tcp", s.addr()), time.Second).Should(Equal(pod.Name))
		Expect(st.exchange()).To(Succeed())
	})
}, SpecPriority(-1))

// expectEarlyDrain is for a process that has just been told to exit.
func expectEarlyDrain(ctx context.Context, process *cluster.Process, st stream) (status int) {
	GinkgoHelper()
	told := time.Now()
	Consistently(st.exchange, time.Second, 50*time.Millisecond).Should(Succeed())
	expectDelivery(st.server, st.client, mebibyte)
	Expect(errors.Join(st.client.Close(), st.server.Close())).To(Succeed())
	status = exitStatus(ctx, process)
	Expect(time.Since(told)).To(BeNumerically("<", drainTimeout-time.Second/2))
	return status
}

var _ = describeModes("the process", []string{iptables}, func(mode string) {
	var f *fixture
	BeforeEach(func(ctx context.Context) { f = newFixture(ctx, mode, cluster.IPv4Only) })

	It("drains, and then exits with an error, when its config file changes", func(ctx context.Context) {
		text := f.configText(f.local, gateInFile)
		config := configFlag(text)
		f.startKubeProxy(ctx, f.ours(config))
		st, _, _ := f.openStream(ctx)
		Expect(os.WriteFile(strings.TrimPrefix(config, "--config="), []byte(text+"# edited\n"), 0o644)).To(Succeed())
		Expect(expectEarlyDrain(ctx, f.proxy, st)).To(Equal(1))
		Expect(f.proxy.Log()).To(ContainSubstring("configuration file was updated"))
	})

	It("takes new clients while it drains, and resets what is left after 10 s", func(ctx context.Context) {
		f.startProxy(ctx)
		st, _, _ := f.openStream(ctx)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)
		f.expectAnswer(ctx, "tcp", pod, s.addr())

		told := time.Now()
		Expect(f.proxy.Signal(syscall.SIGTERM)).To(Succeed())
		Consistently(f.asking(ctx, "tcp", s.addr()), time.Second).Should(Equal(pod.Name))
		Expect(st.allow(drainTimeout * 3 / 2)).To(Succeed())
		Expect(howItEnds(st.client)).To(beReset())
		Expect(time.Since(told)).To(BeNumerically(">=", drainTimeout))
		Expect(howItEnds(st.server)).To(beReset())
		Expect(exitStatus(ctx, f.proxy)).To(BeZero())
	})

	It("opens nothing until it has listed both Services and EndpointSlices", func(ctx context.Context) {
		account := uniqueName("proxy")
		grant := func(resources string) {
			Expect(testCluster.Apply(ctx, fmt.Appendf(nil, limitedAccount, account, resources))).To(Succeed())
		}
		grant("nodes, services, servicecidrs, events")
		kubeconfig := must(testCluster.WriteKubeconfig(f.stack, must(testCluster.ServiceAccountToken(ctx, metav1.NamespaceDefault, account))))
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod)

		f.track(must(f.local.Start(f.local.KubeProxyCommand(f.underTest("--kubeconfig=" + kubeconfig)))))
		f.metricsAddress = cluster.KubeProxyMetricsAddress
		Eventually(f.anyMetric(ctx, "kubeproxy_sync_proxy_rules_service_changes_total")).ShouldNot(BeZero())
		Consistently(f.bindError, time.Second, 100*time.Millisecond).WithArguments(s.addr()).Should(Succeed())

		grant("nodes, services, servicecidrs, events, endpointslices")
		f.expectAnswer(ctx, "tcp", pod, s.addr())
	})
}, own)

// limitedAccount takes a name and a list of resources.
const limitedAccount = `
apiVersion: v1
kind: ServiceAccount
metadata: {name: %[1]s}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: %[1]s}
rules: [{apiGroups: ["*"], resources: [%[2]s], verbs: [get, list, watch, create]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: %[1]s}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: %[1]s}
subjects: [{kind: ServiceAccount, name: %[1]s, namespace: default}]
`

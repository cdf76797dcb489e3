//go:build linux

package node

import (
	"context"
	"fmt"
	"os/exec"
	"strconv"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

func stalledSpecs() {
	It("holds ten stalled downloads within 4 MiB each, restarts nothing, and still serves a pull", func(ctx context.Context) {
		const downloads = 10
		layer := must(imageOf("registry").Layers())[0]
		Expect(must(layer.Size())).To(BeNumerically(">", 16<<20))
		Expect(remote.WriteLayer(must(name.NewRepository(registryAtNodeIP+"/large", name.Insecure)), layer, remote.WithContext(ctx))).To(Succeed())
		pod := onlyPod(ctx)
		_, cgroup := addonProcess(ctx)

		// The kernel lets a buffer grow to its limit in a download that runs for a while. To
		// spare the emulator that, the add-on's sockets start there, and all others stay small.
		DeferCleanup(onNode, "killall wget || true; cd /proc/sys/net/ipv4; cat /run/tcp_rmem >tcp_rmem; cat /run/tcp_mem >tcp_mem")
		onNode(ctx, fmt.Sprintf(`cd /proc/sys/net/ipv4; cat tcp_rmem >/run/tcp_rmem; cat tcp_mem >/run/tcp_mem
			echo 1000000 1000000 1000000 >tcp_mem
			nsenter -t $(pidof docker-registry) -n sh -c 'echo 4096 65536 262144 >/proc/sys/net/ipv4/tcp_wmem'
			echo 1 >%[1]s/cgroup.freeze
			mkfifo /run/unread; exec 3<>/run/unread
			for i in $(seq %[2]d); do wget -qO- http://%[3]s/v2/large/blobs/%[4]s >&3 2>/dev/null & done
			until [ $(netstat -tn | grep -c ' %[3]s  *ESTABLISHED') -ge %[2]d ]; do sleep 1; done
			echo 4096 16777216 33554432 >tcp_rmem
			echo 0 >%[1]s/cgroup.freeze`, cgroup, downloads, registryAtLoopback, must(layer.Digest())))

		held := 0
		Eventually(func(g Gomega) {
			before := held
			held = socketMemory(ctx, cgroup)
			g.Expect(held).To(Equal(before))
			// If it stays under 1 MiB, the guest's small rmem_max has narrowed the window.
			g.Expect(held / downloads).To(BeNumerically(">", 1<<20))
		}).Should(Succeed())
		GinkgoWriter.Printf("Each download holds %d KiB of socket buffers\n", held/downloads>>10)
		Expect(held / downloads).To(BeNumerically("<=", 4<<20))
		expectPull(ctx)
		Expect(onNode(ctx, "pidof wget | wc -w")).To(Equal(fmt.Sprint(downloads)))
		Expect(addonPods(ctx)).To(ConsistOf(pod))
	})

	DescribeTable("stays within its memory limit, cuts nothing, and still serves a pull, beside 2,000 stalled", func(ctx context.Context, direction string) {
		const streams, limit = 2000, 512 << 20
		pod := onlyPod(ctx)
		_, cgroup := addonProcess(ctx)
		Expect(onNode(ctx, "cat "+cgroup+"/memory.max /proc/sys/net/core/rmem_max")).To(Equal(fmt.Sprint(limit, "\n212992")))
		Expect(testCluster.Apply(ctx, fmt.Appendf(nil, greedyManifest, direction))).To(Succeed())
		DeferCleanup(here, "kubectl delete service greedy-"+direction)

		// Otherwise the guest's own limit on TCP's memory would be reached before the pod's.
		DeferCleanup(func(ctx context.Context) {
			onNode(ctx, "while killall staller; do sleep 1; done; cat /run/tcp_mem >/proc/sys/net/ipv4/tcp_mem")
			Eventually(socketMemory).WithArguments(ctx, cgroup).Should(BeNumerically("<", 4<<20))
		})
		onNode(ctx, fmt.Sprintf(`cd /proc/sys/net/ipv4; cat tcp_mem >/run/tcp_mem; echo 1000000 1000000 1000000 >tcp_mem
			cp %[1]s /run/staller; ulimit -n 8192; : >/run/staller.log
			nsenter -t $(pidof docker-registry) -n /run/staller serve 5001 >>/run/staller.log 2>&1 &
			until echo p | timeout 2 nc 127.0.0.1 31998 | grep -q p; do sleep 1; done
			/run/staller %[2]s 127.0.0.1:31998 %[3]d >>/run/staller.log 2>&1 &`, inGuest(must(exec.LookPath("staller"))), direction, streams))
		Eventually(onNode).WithArguments(ctx, "sleep 2; cat /run/staller.log").ShouldNot(BeEmpty())
		Expect(onNode(ctx, "cat /run/staller.log")).To(Equal("stalled"))

		held := 0
		Eventually(func(g Gomega) {
			before := held
			held = socketMemory(ctx, cgroup)
			g.Expect(held).To(BeNumerically("~", before, 1<<20))
		}).Should(Succeed())
		GinkgoWriter.Printf("The streams hold %d MiB of socket buffers\n", held>>20)
		Expect(held).To(And(BeNumerically(">", streams*32<<10), BeNumerically("<=", limit/2)))
		expectPull(ctx)
		Expect(onNode(ctx, "cat /run/staller.log")).To(Equal("stalled"))
		Expect(onNode(ctx, "grep '^max ' "+cgroup+"/memory.events")).To(Equal("max 0"))
		Expect(here(ctx, "kubectl -n kube-system logs "+pod.Name)).To(MatchRegexp("small buffers.*default/greedy-" + direction))
		Expect(addonPods(ctx)).To(ConsistOf(pod))
	}, Entry("downloads", "download"), Entry("pushes", "push"))
}

// greedyManifest takes the end of the Service's name. It leads to another port of the registry's pod.
const greedyManifest = `
apiVersion: v1
kind: Service
metadata:
  name: greedy-%s
spec:
  type: NodePort
  selector: {app: registry}
  ports:
  - {port: 5001, nodePort: 31998}
`

// socketMemory waits a moment, and returns what the kernel then charges a cgroup for its sockets.
func socketMemory(ctx context.Context, cgroup string) int {
	GinkgoHelper()
	return must(strconv.Atoi(onNode(ctx, "sleep 3; awk '$1 == \"sock\" { print $2 }' "+cgroup+"/memory.stat")))
}

//go:build linux

package node

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/random"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/types"
	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
)

// slowManifest leads NodePort 31998 to a port of the guest's router, which is the suite's loopback.
const slowManifest = `
apiVersion: v1
kind: Service
metadata: {name: slow}
spec:
  type: NodePort
  ports: [{port: 5000, nodePort: 31998}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: slow
  labels: {kubernetes.io/service-name: slow}
addressType: IPv4
ports: [{name: "", port: %d}]
endpoints: [{addresses: [10.0.2.2]}]
`

// stallingWriter calls stall once a body has passed its first mebibyte.
type stallingWriter struct {
	http.ResponseWriter
	stall func()
}

func (w stallingWriter) Write(body []byte) (int, error) {
	head := min(len(body), 1<<20)
	n, _ := w.ResponseWriter.Write(body[:head])
	w.stall()
	rest, err := w.ResponseWriter.Write(body[head:])
	return n + rest, err
}

func rolloutSpecs() {
	It("finishes a slow pull at its first try through a rollout, whose old pod does not wait for it", func(ctx context.Context) {
		duringSlowPull(ctx, func() {
			old := onlyPod(ctx)
			here(ctx, "kubectl rollout restart "+addonDaemonSet)
			Eventually(addonPods).WithArguments(ctx).Should(ContainElement(And(HaveField("Ready", true), HaveField("Name", Not(Equal(old.Name))))))
			// A drain would take its whole minute.
			Eventually(addonPods, "30s").WithArguments(ctx).Should(HaveLen(1))
			expectHandedOver(ctx)
		})
	})
}

func expectHandedOver(ctx context.Context) {
	GinkgoHelper()
	Expect(here(ctx, "kubectl -n kube-system logs "+onlyPod(ctx).Name)).To(ContainSubstring("Took over from the predecessor"))
}

// duringSlowPull holds a kubelet's download half way while do runs. It must then end, at its first try.
func duringSlowPull(ctx context.Context, do func()) {
	layer := must(random.Layer(4<<20, types.DockerLayer))
	var downloads atomic.Int64
	resumed := make(chan struct{})
	resume, handler := sync.OnceFunc(func() { close(resumed) }), registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet && strings.HasSuffix(r.URL.Path, must(layer.Digest()).String()) {
			downloads.Add(1)
			w = stallingWriter{w, func() { <-resumed }}
		}
		handler.ServeHTTP(w, r)
	}))
	defer server.Close()
	defer resume()
	address := netip.MustParseAddrPort(server.Listener.Addr().String())
	Expect(remote.Write(must(name.NewTag(address.String()+"/slow")), must(mutate.AppendLayers(imageOf("busybox", "/bin/busybox", "true"), layer)))).To(Succeed())
	Expect(testCluster.Apply(ctx, fmt.Appendf(nil, slowManifest, address.Port()))).To(Succeed())
	DeferCleanup(here, "kubectl delete --now pod/slow service/slow")
	Eventually(askRegistry).WithArguments(ctx, "127.0.0.1:31998").Should(Succeed())

	here(ctx, "kubectl run slow --restart=Never --image=127.0.0.1:31998/slow")
	Eventually(downloads.Load).ShouldNot(BeZero())
	do()

	resume()
	Eventually(here).WithArguments(ctx, "kubectl get pod --no-headers slow").Should(MatchRegexp("Completed|Err"))
	Expect(warningsAbout(ctx, "slow")).NotTo(ContainSubstring("pull image"))
	Expect(downloads.Load()).To(BeEquivalentTo(1))
}

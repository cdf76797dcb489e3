//go:build linux

package e2e

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	. "github.com/onsi/ginkgo/v2"
	eventsv1 "k8s.io/api/events/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const routeLocalnet = "net.ipv4.conf.all.route_localnet"

// run runs a program on the local node, and returns its output. It must succeed.
func (f *fixture) run(ctx context.Context, program string, args ...string) string {
	GinkgoHelper()
	ctx, cancel := context.WithTimeout(ctx, *patience)
	defer cancel()
	return must(f.local.Run(ctx, program, args...))
}

// runKubeProxy runs, on the local node, a kube-proxy that ends by itself.
func (f *fixture) runKubeProxy(ctx context.Context, k cluster.KubeProxy) (status int, log string) {
	GinkgoHelper()
	process := f.track(must(f.local.Start(f.local.KubeProxyCommand(k))))
	return exitStatus(ctx, process), process.Log()
}

// exitStatus waits for a process to end.
func exitStatus(ctx context.Context, process *cluster.Process) int {
	GinkgoHelper()
	ctx, cancel := context.WithTimeout(ctx, *patience)
	defer cancel()
	return must(process.Wait(ctx))
}

// sockets lists what listens on a port of the local node, in a form like
// "tcp 127.0.0.1:30080". A port that refuses is not listening.
func (f *fixture) sockets(ctx context.Context, port int32) []string {
	GinkgoHelper()
	var sockets []string
	for line := range strings.Lines(f.run(ctx, "ss", "-Hlntu", fmt.Sprintf("sport = :%d", port))) {
		fields := strings.Fields(line)
		sockets = append(sockets, fields[0]+" "+fields[4])
	}
	return sockets
}

// logLines returns the lines of a process's log that contain text.
func logLines(process *cluster.Process, text string) []string {
	return slices.DeleteFunc(slices.Collect(strings.Lines(process.Log())), func(line string) bool { return !strings.Contains(line, text) })
}

// eventsAbout returns the Events that regard an object in the default namespace, or a Node.
func eventsAbout(ctx context.Context, name string) ([]eventsv1.Event, error) {
	list, err := testCluster.Client.EventsV1().Events(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: "regarding.name=" + name})
	if err != nil {
		return nil, err
	}
	// The API server's own repair loops race with the creation of a Service, and say so.
	return slices.DeleteFunc(list.Items, func(event eventsv1.Event) bool {
		return strings.HasSuffix(event.ReportingController, "allocator-repair-controller")
	}), nil
}

// descriptors returns what each open descriptor of a process is, such as "pipe:[7]".
func descriptors(process *cluster.Process) []string {
	GinkgoHelper()
	dir := fmt.Sprintf("/proc/%d/fd/", process.PID())
	var targets []string
	for _, entry := range must(os.ReadDir(dir)) {
		// It may have been closed since.
		if target, err := os.Readlink(dir + entry.Name()); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

// cpuTime returns the processor time that a process has used.
func cpuTime(process *cluster.Process) time.Duration {
	GinkgoHelper()
	const tick = 10 * time.Millisecond
	_, afterName, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", process.PID())))), ") ")
	fields := strings.Fields(afterName)
	return time.Duration(must(strconv.Atoi(fields[11]))+must(strconv.Atoi(fields[12]))) * tick
}

// page is an HTTP response.
type page struct {
	Status int
	Body   string
}

func getPage(ctx context.Context, from *cluster.Host, url string) (page, error) {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout())
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return page{}, err
	}
	response, err := from.HTTPClient().Do(request)
	if err != nil {
		return page{}, err
	}
	defer func() { _ = response.Body.Close() }()
	body, err := io.ReadAll(response.Body)
	return page{response.StatusCode, string(body)}, err
}

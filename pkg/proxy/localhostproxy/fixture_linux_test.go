package localhostproxy

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/events"
	"k8s.io/component-base/metrics"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/ktesting"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/nettest"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/relay"
)

const patience, never = nettest.Patience, nettest.Never

// Ports are handed out in turn, so that no test meets another's TIME_WAIT.
// Both ranges are below the ephemeral one.
var lastPodPort, lastNodePort uint16

// fixture is a running Proxy, the cluster that it is told about, and the pods
// and clients around it.
type fixture struct {
	*cluster
	t      testing.TB
	proxy  *Proxy
	config Config
	clock  nettest.Clock
	table  *ports.Table
	// dialer makes the test's TCP clients.
	dialer net.Dialer
	// namesChanges is unset to have each sync look at every entry, as the first does.
	namesChanges bool

	log      ktesting.Buffer
	recorder *events.FakeRecorder
	// baseline has the metrics as earlier tests left them.
	baseline map[string]float64

	// The test's own sockets and goroutines, which end with it.
	closers []io.Closer
	tasks   sync.WaitGroup
}

type settings struct {
	Config
	ports.Options
	verbosity int
	// shuffled is set for the order of endpoints that users get, in place of that in which they were made.
	shuffled bool
	// startPath gives the Proxy its data path.
	startPath func(*Proxy, ports.Options) (*ports.Table, error)
}

type option func(*settings)

func inFamily(family v1.IPFamily) option {
	return func(s *settings) {
		_, localhost := loopbackOf(family)
		s.Family, s.Addresses = family, []netip.Addr{localhost}
	}
}

func shuffled(s *settings) { s.shuffled = true }

func withUDP(s *settings) { s.Config.UDP = true }

// withoutParallelDials keeps a stalled machine from making an endpoint look silent.
func withoutParallelDials(s *settings) {
	s.Dial.ParallelDelay, s.Dial.Timeout = never, never
	neverHolding(s)
}

// neverHolding lets clients pile up before a silent pod, as a burst does within its first second.
func neverHolding(s *settings) { s.ProbePatience = never }

// start runs an IPv4 Proxy. When the test ends it checks that a shutdown leaves
// no goroutine, no descriptor and no gauge behind.
func start(t testing.TB, options ...option) *fixture {
	t.Helper()
	nettest.RequireNamespace(t)
	if lastPodPort < 20000 || lastPodPort > 29000 {
		lastPodPort = 20000
	}
	if lastNodePort < 30000 || lastNodePort > 32500 {
		lastNodePort = 30000
	}
	// The first relay opens pipes, which the process keeps.
	_, err := relay.New(relay.Options{}, nil, nil)
	check(t, err)
	goroutines, before := goleak.IgnoreCurrent(), descriptors(t)
	t.Cleanup(func() {
		goleak.VerifyNone(t, goroutines)
		for fd, file := range descriptors(t) {
			if before[fd] != file {
				t.Errorf("descriptor %d, %s, is still open", fd, file)
			}
		}
		if used, _ := streamMemory.Use(); used != 0 {
			t.Errorf("%d bytes of the streams' memory are in use after the shutdown", used)
		}
		for series, value := range gather(t) {
			name, _, _ := strings.Cut(series, " ")
			if value != 0 && (name == "listeners" || name == "active_connections" || name == "unserved_ports") {
				t.Errorf("%sis %v after the shutdown", series, value)
			}
		}
	})
	return startAnother(t, options...)
}

// startAnother runs one more Proxy in a test that has called start.
func startAnother(t testing.TB, options ...option) *fixture {
	t.Helper()
	f := &fixture{
		t:        t,
		dialer:   net.Dialer{Timeout: patience, KeepAlive: -1},
		recorder: &events.FakeRecorder{Events: make(chan string, 1000)},
		baseline: gather(t),
	}
	s := settings{Config: Config{NodeName: thisNode, Recorder: f.recorder}, Options: ports.DefaultOptions(streamMemory), startPath: (*Proxy).startTable}
	s.Clock = &f.clock
	inFamily(v1.IPv4Protocol)(&s)
	for _, option := range options {
		option(&s)
	}
	logger := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(s.verbosity)))
	f.cluster, f.config, f.log = newCluster(s.Family), s.Config, logger.GetSink().(ktesting.Underlier).GetBuffer()

	var err error
	f.proxy, err = newProxy(klog.NewContext(context.Background(), logger), s.Config)
	check(t, err)
	f.table, err = s.startPath(f.proxy, s.Options)
	check(t, err)
	if !s.shuffled {
		f.proxy.shuffle = func([]netip.AddrPort) {}
	}
	t.Cleanup(func() {
		stopNow(f.proxy)
		for _, closer := range f.closers {
			_ = closer.Close()
		}
		f.tasks.Wait()
		if t.Failed() {
			t.Logf("the %s proxy's log:\n%s", s.Family, f.log)
		}
	})
	return f
}

func stopNow(p *Proxy) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	Shutdown(ctx, p)
}

func inBothFamilies(t *testing.T, test func(t *testing.T, family option)) {
	for _, family := range []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol} {
		t.Run(string(family), func(t *testing.T) { test(t, inFamily(family)) })
	}
}

func nextNodePort() uint16 {
	lastNodePort++
	return lastNodePort
}

// service returns a Service with a name and a NodePort of its own.
func (f *fixture) service(edits ...edit) *v1.Service {
	port := nextNodePort()
	return newService(fmt.Sprintf("web-%d", port), port, edits...)
}

func (f *fixture) sync() {
	if !f.namesChanges {
		f.flush()
		f.proxy.syncWhole(f.cluster)
		return
	}
	services, endpoints := maps.Clone(f.services), maps.Clone(f.endpoints)
	f.flush()
	var changed []proxy.ServicePortName
	for _, names := range []proxy.ServicePortMap{services, f.services} {
		for name := range names {
			if services[name] != f.services[name] || !slices.Equal(endpoints[name], f.endpoints[name]) {
				changed = append(changed, name)
			}
		}
	}
	f.proxy.Sync(f.services, f.endpoints, f.topologyLabels, changed)
}

func (p *Proxy) syncWhole(c *cluster) {
	p.sync(&syncRun{services: c.services, endpoints: c.endpoints, topologyLabels: c.topologyLabels, whole: true})
}

// withBothSyncs runs a test on a fixture whose syncs look at every entry, and on one that names the changes.
func withBothSyncs(t *testing.T, test func(*testing.T, *fixture), options ...option) {
	for name, namesChanges := range map[string]bool{"whole": false, "named": true} {
		t.Run(name, func(t *testing.T) {
			f := start(t, options...)
			f.namesChanges = namesChanges
			test(t, f)
		})
	}
}

// set syncs a Service with the given endpoints, and returns its address.
func (f *fixture) set(service *v1.Service, pods ...pod) netip.AddrPort {
	f.put(service, pods...)
	f.sync()
	return f.addr(service)
}

// setUnprobed is set for a test of what clients' dials find. The port has one client of the
// good pod first, and a port that works is not probed.
func (f *fixture) setUnprobed(service *v1.Service, good pod, others ...pod) netip.AddrPort {
	f.who(f.set(service, good))
	return f.set(service, append(others, good)...)
}

// awaitProbes returns once an endpoint of every TCP port has answered, the port has heard of it,
// and the other probes have ended.
func (f *fixture) awaitProbes() {
	f.t.Helper()
	for socket, to := range f.proxy.claims() {
		if socket.Protocol == v1.ProtocolTCP {
			eventually(f.t, "an endpoint answers", func() bool { return !to.Pool.Condition().InDoubt })
			f.table.Review(to.Pool)
		}
	}
	nettest.Settle()
}

func (f *fixture) addr(service *v1.Service) netip.AddrPort {
	_, localhost := loopbackOf(f.config.Family)
	return nodePortOn(localhost, service)
}

// pause holds up the data path, so that a test can line up what it will find.
func (f *fixture) pause() (resume func()) {
	f.table.Pause()
	resume = sync.OnceFunc(f.table.Resume)
	f.t.Cleanup(resume)
	return resume
}

// advance moves the data path's clock.
func (f *fixture) advance(d time.Duration) {
	f.clock.Advance(d)
}

// background runs task, and returns a channel that is closed when it has ended.
func (f *fixture) background(task func()) <-chan struct{} {
	done := make(chan struct{})
	f.tasks.Go(func() {
		defer close(done)
		task()
	})
	return done
}

// logged returns the lines of the log that contain text.
func (f *fixture) logged(text string) []string {
	nettest.Settle()
	return f.loggedSoFar(text)
}

// loggedSoFar is logged without the wait for what is under way.
func (f *fixture) loggedSoFar(text string) []string {
	var lines []string
	for line := range strings.Lines(f.log.String()) {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

func (f *fixture) wantLogged(times int, text string) {
	f.t.Helper()
	if got := len(f.logged(text)); got != times {
		f.t.Errorf("%d lines of the log have %q, want %d", got, text, times)
	}
}

// ownRegistry spares each poll the process's metrics, which are slow to gather
// and take descriptors.
var ownRegistry = sync.OnceValue(func() metrics.Gatherer {
	registry := metrics.NewKubeRegistry()
	registry.MustRegister(listeners, listenerFailures, unservedPorts, connections, activeConnections,
		relayedBytes, dialFailures, dialDuration, syncDuration)
	registry.MustRegister(droppedDatagrams, evictedFlows)
	return registry
})

func gather(t testing.TB) map[string]float64 {
	return gatherFrom(t, ownRegistry())
}

// gatherFrom returns our series, each keyed like "name label=value label=value ".
// A histogram's value is its count, and its sum has a series of its own.
func gatherFrom(t testing.TB, gatherer metrics.Gatherer) map[string]float64 {
	families, err := gatherer.Gather()
	check(t, err)
	values := map[string]float64{}
	for _, family := range families {
		name, ours := strings.CutPrefix(family.GetName(), "kubeproxy_localhost_nodeport_")
		if !ours {
			continue
		}
		for _, m := range family.GetMetric() {
			series := name + " "
			for _, label := range m.GetLabel() {
				series += label.GetName() + "=" + label.GetValue() + " "
			}
			values[series] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
			if histogram := m.GetHistogram(); histogram != nil {
				values[strings.Replace(series, " ", "_sum ", 1)] = histogram.GetSampleSum()
			}
		}
	}
	return values
}

// metric returns how far the series of this family that match a query like
// "name label=value" have moved in this test.
func (f *fixture) metric(query string) int {
	f.t.Helper()
	terms := strings.Fields(query + " ip_family=" + string(f.config.Family))
	sum, found := 0.0, false
	for series, value := range gather(f.t) {
		matches := true
		for _, term := range terms {
			matches = matches && strings.Contains(" "+series, " "+term+" ")
		}
		if matches {
			sum, found = sum+value-f.baseline[series], true
		}
	}
	if !found {
		f.t.Fatalf("no series matches %q", query)
	}
	return int(sum)
}

// wantMetric waits, because a client can see an effect before it is counted.
func (f *fixture) wantMetric(query string, want int) {
	f.t.Helper()
	eventuallyEqual(f.t, query, want, func() int { return f.metric(query) })
}

func (f *fixture) wantAtLeast(query string, want int) {
	f.t.Helper()
	eventuallyEqual(f.t, query, want, func() int { return min(f.metric(query), want) })
}

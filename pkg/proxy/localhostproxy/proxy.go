package localhostproxy

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/pool"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

// dataPath is a ports.Table, which exists on Linux only.
type dataPath interface {
	Apply(ports.Plan)
	Review(...*pool.Pool)
	Bound() []link.Socket
	Drain() (open int, ended <-chan struct{})
	Release()
	Stop() (reset []link.Link)
}

// Proxy serves the NodePorts of one IP family. Its methods are safe for
// concurrent use. A nil Proxy serves nothing: Sync and Shutdown accept one,
// so that a proxier need not check.
type Proxy struct {
	config  Config
	logger  klog.Logger
	path    dataPath
	shuffle func([]netip.AddrPort)
	// changed is called after each sync, and each change of a port's state. It must not block.
	changed func()
	// knownFix, unless nil, may give a better fix for an unbound port than its error does. It must not block.
	knownFix func(ports.Port) string

	// syncMu orders syncs, and guards the fields below. Traffic does not wait for it.
	syncMu    sync.Mutex
	nodePorts *nodePorts
	// further, unless nil, asks for more sockets, and gets those that both ask for.
	further planner
	// topologyLabels is nil until the first sync.
	topologyLabels map[string]string
	// skipped is what the metrics show of the NodePorts that get no socket.
	skipped        map[v1.Protocol]int
	warnedAboutUDP bool
	released       bool
}

// New returns a Proxy, which opens no port before its first Sync and runs until
// [Shutdown]. It takes only its logger from ctx. Clients and syncs wait for that logger,
// so it must not block: see ApplyLogging in package localhosthook.
func New(ctx context.Context, config Config) (*Proxy, error) {
	p, err := newProxy(ctx, config)
	if err != nil {
		return nil, err
	}
	if err := p.startDataPath(); err != nil {
		return nil, fmt.Errorf("starting the %s localhost proxy: %w", config.Family, err)
	}
	return p, nil
}

// newProxy returns one that has no data path yet.
func newProxy(ctx context.Context, config Config) (*Proxy, error) {
	if config.Family != v1.IPv4Protocol && config.Family != v1.IPv6Protocol {
		return nil, fmt.Errorf("IP family %q is neither IPv4 nor IPv6", config.Family)
	}
	for _, addr := range config.Addresses {
		if !addr.IsLoopback() || familyOf(addr) != config.Family {
			return nil, fmt.Errorf("%s is not an %s loopback address", addr, config.Family)
		}
	}
	config.Addresses = slices.Clone(config.Addresses)
	registerMetrics()
	meterSkipped(config.Family, nil, nil)
	return &Proxy{
		config:    config,
		logger:    klog.LoggerWithValues(klog.FromContext(ctx), "ipFamily", config.Family),
		shuffle:   newShuffle(),
		changed:   func() {},
		nodePorts: &nodePorts{addresses: config.Addresses, targets: targets{}},
	}, nil
}

// Sync makes the open sockets and their endpoints match the given state, which must be
// whole even if the caller's own sync is partial. changed names the Service ports that have
// been added, replaced or removed in either map since the last sync. Only the first sync, or a
// change of sockets or of topology, costs time for the other entries. A Sync that changes
// nothing makes no system call.
//
// Sync keeps no reference to the maps or their slices. It compares their elements with ==,
// so these must be pointers to values that are replaced rather than edited, as those from
// the change trackers are.
func (p *Proxy) Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, topologyLabels map[string]string,
	changed []proxy.ServicePortName) {
	p.sync(&syncRun{services: services, endpoints: endpoints, topologyLabels: topologyLabels, changed: changed})
}

func (p *Proxy) sync(run *syncRun) {
	if p == nil {
		return
	}
	p.syncMu.Lock()
	defer p.syncMu.Unlock()
	if p.released {
		return
	}
	start := time.Now()
	run.config, run.shuffle = &p.config, p.shuffle
	run.emptied = map[*pool.Pool]pool.Route{}
	if p.topologyLabels == nil || !maps.Equal(run.topologyLabels, p.topologyLabels) {
		p.topologyLabels = map[string]string{}
		maps.Copy(p.topologyLabels, run.topologyLabels)
		run.whole, run.topologyChanged = true, true
	}

	p.nodePorts.update(run)
	if p.further != nil {
		p.further.update(run)
	}
	if run.replan {
		p.applyPlan()
	}
	if len(run.reviewed) > 0 {
		p.path.Review(run.reviewed...)
	}
	for emptied, route := range run.emptied {
		emptied.Update(route)
		p.path.Review(emptied)
	}
	p.changed()
	syncDuration.WithLabelValues(string(p.config.Family)).Observe(time.Since(start).Seconds())
}

// Sockets returns the sockets that are bound now, in no particular order.
func (p *Proxy) Sockets() []Socket {
	var sockets []Socket
	for _, s := range p.path.Bound() {
		sockets = append(sockets, socketOf(s))
	}
	return sockets
}

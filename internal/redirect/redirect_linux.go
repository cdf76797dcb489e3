package redirect

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// checkers is how many ports are checked at once. A silent one takes a second.
	checkers = 64
	// outsiderInterval is the time between two searches for processes that the hook does not cover.
	outsiderInterval = 10 * time.Second
)

// Proxy is what a Redirector needs of the localhost proxies.
type Proxy interface {
	Ports() []localhostproxy.Port
	Doubt(localhostproxy.Socket)
}

// kernel is a hook, or a test's stand-in.
type kernel interface {
	put(route) error
	remove(socket netip.AddrPort)
	check(ctx context.Context, socket, clusterIP netip.AddrPort) finding
	// findOutsider returns where a process listens that the hook does not cover, if any does.
	findOutsider() (netip.AddrPort, error)
	close()
}

// Redirector keeps the hook's routes in step with the ports.
type Redirector struct {
	logger klog.Logger
	proxy  Proxy
	// kernel is nil if there is a failure.
	kernel  kernel
	failure error
	// due has the sockets whose check is due.
	due             workqueue.TypedDelayingInterface[netip.AddrPort]
	synced, changed chan struct{}

	// following keeps an older list of ports from replacing a newer one.
	following sync.Mutex

	// mu guards the fields below, and the targets.
	mu      sync.Mutex
	targets map[netip.AddrPort]*target
	// proven is set once a check has passed, and blamed once one has failed through the hook's fault.
	proven, blamed bool
	outsider       netip.AddrPort
	closed         bool
}

// New attaches the hook. If it cannot, it says why, and the Redirector redirects nothing.
func New(logger klog.Logger, cgroupRoot string, proxy Proxy) *Redirector {
	r := newRedirector(logger, proxy)
	h, err := attach(cgroupRoot)
	if err != nil {
		logger.Error(err, "Cannot use the kernel redirect, and will relay instead")
		r.failure = err
		return r
	}
	logger.Info("Attached the kernel redirect", "cgroup", cgroupRoot)
	r.kernel = h
	return r
}

func newRedirector(logger klog.Logger, proxy Proxy) *Redirector {
	registerMetric()
	return &Redirector{
		logger: logger, proxy: proxy,
		due:    workqueue.NewTypedDelayingQueue[netip.AddrPort](),
		synced: make(chan struct{}, 1), changed: make(chan struct{}, 1),
	}
}

// Run follows and checks the ports until ctx is done. The routes then stay until Close.
func (r *Redirector) Run(ctx context.Context) {
	var workers sync.WaitGroup
	defer workers.Wait()
	defer r.due.ShutDown()
	if r.kernel == nil {
		return
	}
	for range checkers {
		workers.Go(func() { r.checkDue(ctx) })
	}
	workers.Go(func() { wait.Until(r.lookForOutsider, outsiderInterval, ctx.Done()) })
	r.followChanges(ctx)
}

func (r *Redirector) lookForOutsider() {
	outsider, err := r.kernel.findOutsider()
	if err != nil {
		r.logger.V(2).Info("Cannot tell whether the kernel redirect covers the node's processes", "err", err)
		return
	}
	r.mu.Lock()
	isNew := outsider.IsValid() && !r.outsider.IsValid()
	r.outsider = outsider
	r.mu.Unlock()
	if isNew {
		r.logger.Error(errors.New(r.Gap()), "The kernel redirect misses some of the node's processes, whose clients go to the relay")
	}
}

// Failure returns why there is no hook, or nil.
func (r *Redirector) Failure() error {
	return r.failure
}

// Gap says which of the node's processes the hook misses, or is empty if none is known.
func (r *Redirector) Gap() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.outsider.IsValid() {
		return ""
	}
	return fmt.Sprintf("the process that listens at %s is outside --cgroup-root, which should be the root of the node's cgroups", r.outsider)
}

// HasRoute reports whether the hook sends a socket's clients to the cluster IP now.
func (r *Redirector) HasRoute(socket localhostproxy.Socket) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.targets[socket.Address]
	return socket.Protocol == v1.ProtocolTCP && t != nil && t.isRouted()
}

// HasRoutes reports whether the hook redirects any socket's clients now.
func (r *Redirector) HasRoutes() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(r.targets)), (*target).isRouted)
}

// Redirects is HasRoute, unless some of the node's processes depend on the relay all the same.
func (r *Redirector) Redirects(socket localhostproxy.Socket) bool {
	return r.HasRoute(socket) && r.Gap() == ""
}

// WhyNot says in a sentence why clients of a port that serves are relayed. It is empty if
// they are not, or if the hook is not for the port's kind.
func (r *Redirector) WhyNot(port localhostproxy.Port) string {
	switch {
	case !isTCPOnLoopback(port) || port.State != localhostproxy.Serving || r.Redirects(port.Socket):
		return ""
	case r.failure != nil:
		return "The kernel redirect is not attached."
	case r.HasRoute(port.Socket):
		return "The kernel redirect misses some clients: " + r.Gap() + "."
	default:
		return "The kernel redirect leaves it out, because " + r.whyNoRoute(port) + "."
	}
}

func (r *Redirector) whyNoRoute(port localhostproxy.Port) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	t := r.targets[port.Address]
	switch {
	case !port.ClusterIP.IsValid():
		return "only one of the Service's traffic policies is Local"
	case r.closed:
		return "this process is ending"
	case t == nil || t.failure == nil:
		return port.ClusterIP.String() + " has not been checked yet"
	default:
		return t.failure.Error()
	}
}

func isTCPOnLoopback(port localhostproxy.Port) bool {
	return port.Protocol == v1.ProtocolTCP && port.Address.Addr().IsLoopback()
}

// Close follows Run, and removes the hook. Streams that it has redirected go on.
// A second call does nothing.
func (r *Redirector) Close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.kernel == nil || r.closed {
		return
	}
	r.kernel.close()
	for _, t := range r.targets {
		if t.isRouted() {
			meter(t.route.Socket.Addr(), -1)
		}
	}
	r.targets, r.closed = nil, true
}

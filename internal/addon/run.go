//go:build linux

package addon

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/events"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
	"github.com/localhostproxy/localhostproxy/internal/handover"
	"github.com/localhostproxy/localhostproxy/internal/publish"
	"github.com/localhostproxy/localhostproxy/internal/redirect"
	"github.com/localhostproxy/localhostproxy/internal/rootless"
	"github.com/localhostproxy/localhostproxy/internal/selfcheck"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostprovider"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// bindGrace outlasts a rollout, during which the old pod holds every port.
	bindGrace = 30 * time.Second
	// redirectOverlap is how long the redirect stays for a successor that has not taken its routes, and must make its own.
	redirectOverlap = time.Second
)

// addon is the parts of one process.
type addon struct {
	*options
	logger    klog.Logger
	api       *api
	byFamily  localhosthook.Proxies
	proxies   dualStack
	provider  *localhostprovider.Provider
	publisher *publish.Publisher
	checker   *selfcheck.Checker
	// peer and redirector are nil if they are off.
	redirector *redirect.Redirector
	peer       *handover.Peer
	draining   atomic.Bool
}

func run(ctx context.Context, opts *options) error {
	a := &addon{options: opts, logger: klog.FromContext(ctx)}
	a.logger.Info("Starting", "version", buildinfo.Version(), "node", opts.nodeName)
	if len(opts.unserved) > 0 {
		a.logger.Info("Some entries of --nodeport-addresses select no loopback address, and are left to kube-proxy", "entries", opts.unserved)
	}
	raiseCapabilities()
	localhosthook.FitMemory(a.logger)
	err := publish.CheckPrivilege(opts.published)
	if err != nil {
		return err
	}
	if a.api, err = newAPI(a.logger, opts); err != nil {
		return err
	}
	broadcaster := events.NewBroadcaster(&events.EventSinkImpl{Interface: a.api.client.EventsV1()})
	defer broadcaster.Shutdown()
	if err := broadcaster.StartRecordingToSinkWithContext(ctx); err != nil {
		return err
	}
	if err := a.assemble(ctx, broadcaster.NewRecorder(scheme.Scheme, name)); err != nil {
		return err
	}

	probes, err := serveProbes(opts.probeSocket, map[string]answer{
		string(probeReady): func() ([]byte, error) { return nil, a.whyNotReady() },
		// An answer needs the runtime's poller and scheduler, which is all that clients need.
		string(probeLive): func() ([]byte, error) { return nil, nil },
		statusRoute:       a.status,
	})
	if err != nil {
		return err
	}
	defer probes.close()
	return a.serve(ctx)
}

func (a *addon) assemble(ctx context.Context, recorder events.EventRecorder) error {
	var changed func()
	var redirecting selfcheck.Redirect
	var bequeathing handover.Redirect
	if a.kernelRedirect {
		a.redirector = redirect.New(a.logger, a.cgroupRoot, &a.proxies)
		changed, redirecting, bequeathing = a.redirector.Changed, a.redirector, a.redirector
	}
	a.byFamily = localhosthook.Proxies{}
	reconcilers := map[v1.IPFamily]localhostprovider.Reconciler{}
	proxies := map[v1.IPFamily]*localhostproxy.Addon{}
	for _, family := range families {
		config := localhostproxy.Config{
			Family: family, Addresses: a.addresses[family], NodeName: a.nodeName, UDP: a.udp, Recorder: recorder, BindGrace: bindGrace,
		}
		proxy, err := localhostproxy.NewAddon(ctx, config, changed)
		if err != nil {
			return err
		}
		a.byFamily.Add(a.logger, proxy.Proxy, config)
		proxies[family], reconcilers[family] = proxy, proxy
		if a.redirector != nil {
			reconcilers[family] = announcing{proxy, a.redirector.Synced}
		}
	}
	a.proxies = dualStack{proxies[v1.IPv4Protocol], proxies[v1.IPv6Protocol]}
	a.provider = localhostprovider.New(localhostprovider.Config{NodeName: a.nodeName, Reconcilers: reconcilers, ExtraServices: publish.Services(a.published)})
	a.publisher = publish.New(a.logger, publish.Config{
		Entries: a.published, UDP: a.udp, NodeName: a.nodeName, Recorder: recorder,
		Apply: func(sockets publish.Sockets) {
			a.proxies.Publish(sockets)
			a.provider.Sync()
		},
	})
	a.checker = selfcheck.New(a.logger, selfcheck.Config{
		Proxy: a.proxies, Redirect: redirecting, NodeName: a.nodeName, Recorder: recorder,
		Ports: func() []localhostproxy.Port {
			return slices.DeleteFunc(a.proxies.Ports(), func(port localhostproxy.Port) bool { return !takesClients(port) })
		},
		Unbound: func() []localhostproxy.Port {
			return slices.DeleteFunc(a.proxies.Ports(), func(port localhostproxy.Port) bool { return port.State != localhostproxy.BindFailed })
		},
	})
	if a.secret.Name != "" {
		a.peer = handover.New(a.logger, handover.Config{
			NodeName: a.nodeName, Proxies: []handover.Proxy{a.proxies.ipv4, a.proxies.ipv6}, Current: a.api.link.isCurrent,
			Redirect: bequeathing,
			LoadKey: func(ctx context.Context) ([]byte, error) {
				return handover.LoadKey(ctx, a.api.client.CoreV1().Secrets(a.secret.Namespace), a.secret.Name)
			},
		})
	}
	return nil
}

// whyNotReady does not wait for the ports: the old pod keeps them until we are ready.
func (a *addon) whyNotReady() error {
	if a.draining.Load() {
		return errors.New("draining")
	}
	if err := a.api.whyNotSynced(a.provider.Synced()); err != nil {
		return err
	}
	if a.peer != nil && !isClosed(a.peer.Ready()) {
		return errors.New("still loading the key for the hand-over")
	}
	return nil
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// serve returns after the drain.
func (a *addon) serve(ctx context.Context) error {
	serving, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var workers sync.WaitGroup
	workers.Go(func() { a.provider.Run(serving) })
	workers.Go(func() { a.publisher.Run(serving) })
	workers.Go(func() { a.checker.Run(serving) })
	workers.Go(func() { serveMetrics(serving, a.metrics, a.provider.Synced()) })
	workers.Go(func() { a.api.watch(serving, a.provider, a.publisher, publish.Services(a.published)) })
	if a.peer != nil {
		workers.Go(func() {
			select {
			case <-a.provider.Synced():
				a.peer.Run(serving)
			case <-serving.Done():
			}
		})
	}
	if a.redirector != nil {
		workers.Go(func() { a.redirector.Run(serving) })
	}
	var forwarder *rootless.Forwarder
	if a.rootlessKitSocket != "" {
		forwarder = rootless.New(a.logger, a.rootlessKitSocket)
		workers.Go(func() { fail(forwarder.Run(serving, a.provider.Synced(), a.proxies.Sockets)) })
	}

	untilFailure := func() error {
		<-serving.Done()
		return context.Cause(serving)
	}
	err := a.byFamily.Run(ctx, a.drainTimeout, untilFailure, func() {
		a.draining.Store(true)
		fail(nil)
		// The forwarder must have stopped before the ports go, or it would withdraw them.
		workers.Wait()
		a.letGo(ctx)
	})
	if forwarder != nil && !errors.Is(err, rootless.ErrUnreachable) {
		forwarder.WithdrawAbandoned(ctx)
	}
	return err
}

// letGo gives up the ports, and the connections too if a successor takes them.
func (a *addon) letGo(ctx context.Context) {
	handedOver := a.peer != nil && isClosed(a.provider.Synced()) && a.peer.HandOver(ctx)
	if a.redirector != nil {
		if handedOver && a.redirector.HasRoutes() {
			time.Sleep(redirectOverlap)
		}
		a.redirector.Close()
	}
	a.proxies.Release()
	if !handedOver {
		a.logger.Info("Released the ports")
	}
}

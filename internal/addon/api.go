//go:build linux

package addon

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy"
	"k8s.io/kubernetes/pkg/proxy/apis"
	"k8s.io/kubernetes/pkg/proxy/config"

	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
	"github.com/localhostproxy/localhostproxy/internal/kubeconfig"
)

const (
	accessRetry   = 2 * time.Second
	accessTimeout = 10 * time.Second
	// accessLogInterval is how often an unchanged failure is logged again.
	accessLogInterval = time.Minute
)

// api is the add-on's link to the API server.
type api struct {
	client   kubernetes.Interface
	host     string
	nodeName string
	// failure is why the watches have not started, or nil.
	failure atomic.Pointer[error]
	link    *linkState
}

func newAPI(logger klog.Logger, opts *options) (*api, error) {
	restConfig, err := kubeconfig.Load(opts.kubeconfig, "")
	if err != nil {
		return nil, err
	}
	restConfig.UserAgent = name + "/" + buildinfo.Version()
	restConfig.ContentType = runtime.ContentTypeProtobuf
	a := &api{host: restConfig.Host, nodeName: opts.nodeName, link: &linkState{logger: logger}}
	restConfig.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return &linkObserver{next: next, link: a.link}
	})
	a.client, err = kubernetes.NewForConfig(restConfig)
	return a, err
}

func (a *api) whyNotSynced(synced <-chan struct{}) error {
	if isClosed(synced) {
		return nil
	}
	if err := a.failure.Load(); err != nil {
		return *err
	}
	return errors.New("still listing Services and EndpointSlices")
}

// watch starts feeding the handlers, and returns once they are fed or ctx is done.
func (a *api) watch(ctx context.Context, provider proxy.Provider, publisher config.ServiceHandler, published []types.NamespacedName) {
	if !a.waitForAccess(ctx) {
		return
	}
	a.link.watching.Store(true)
	sieve := newSieve(provider, published)
	nodeInformers := a.informers(sieve.trim, source{
		client: a.client.CoreV1().RESTClient(), resource: "nodes", empty: &v1.Node{},
		fieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, a.nodeName).String(),
	})
	nodes := nodeInformers.Core().V1().Nodes()
	config.NewNodeTopologyConfig(ctx, nodes, 0, provider)
	nodeInformers.Start(ctx.Done())
	// The zone should be known before the first client comes.
	if !cache.WaitForCacheSync(ctx.Done(), nodes.Informer().HasSynced) {
		return
	}
	if _, err := nodes.Lister().Get(a.nodeName); err != nil {
		klog.FromContext(ctx).Error(err, "There is no Node of this name, so no endpoint may count as local; check --hostname-override", "node", a.nodeName)
	}

	serviceInformers := a.informers(sieve.trim, source{
		client: a.client.CoreV1().RESTClient(), resource: "services", empty: &v1.Service{},
		labelSelector: "!" + apis.LabelServiceProxyName,
	})
	services := config.NewServiceConfig(ctx, serviceInformers.Core().V1().Services(), 0)
	// The publisher goes first, so that a sync never sees a Service without its sockets.
	services.RegisterEventHandler(publisher)
	services.RegisterEventHandler(sieve)
	sliceInformers := a.informers(sieve.trim, source{
		client: a.client.DiscoveryV1().RESTClient(), resource: "endpointslices", empty: &discoveryv1.EndpointSlice{},
		labelSelector: "!" + v1.IsHeadlessService,
	})
	// This fails only for an informer that has been stopped.
	slices, _ := sliceInformers.Discovery().V1().EndpointSlices().Informer().AddEventHandler(sieve.sliceHandler())
	serviceInformers.Start(ctx.Done())
	sliceInformers.Start(ctx.Done())
	services.Run(ctx.Done())
	if cache.WaitFor(ctx, "", slices.HasSyncedChecker()) {
		provider.OnEndpointSlicesSynced()
	}
}

// informers returns a factory whose informer for the source's kind follows that source.
func (a *api) informers(trim cache.TransformFunc, from source) informers.SharedInformerFactory {
	factory := informers.NewSharedInformerFactoryWithOptions(a.client, 0, informers.WithTransform(trim))
	factory.InformerFor(from.empty, func(_ kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		return cache.NewSharedIndexInformer(from.listWatch(trim), from.empty, resync, cache.Indexers{})
	})
	return factory
}

// waitForAccess returns true once the watches can work. Informers would retry
// too, but say nothing of a server that refuses connections.
func (a *api) waitForAccess(ctx context.Context) bool {
	var logged string
	var loggedAt time.Time
	for {
		err := a.checkAccess(ctx)
		if err == nil || ctx.Err() != nil {
			a.failure.Store(nil)
			return err == nil
		}
		a.failure.Store(&err)
		if err.Error() != logged || time.Since(loggedAt) > accessLogInterval {
			klog.FromContext(ctx).Error(err, "Not serving yet; still trying")
			logged, loggedAt = err.Error(), time.Now()
		}
		select {
		case <-ctx.Done():
		case <-time.After(accessRetry):
		}
	}
}

func (a *api) checkAccess(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, accessTimeout)
	defer cancel()
	core, discovery := a.client.CoreV1().RESTClient(), a.client.DiscoveryV1().RESTClient()
	for _, r := range []struct {
		client   rest.Interface
		resource string
	}{{core, "services"}, {discovery, "endpointslices"}, {core, "nodes"}} {
		// Selecting by name keeps the answer small, whatever the cluster's size.
		request := func() *rest.Request {
			return r.client.Get().Resource(r.resource).Param("fieldSelector", fields.OneTermEqualSelector(metav1.ObjectNameField, a.nodeName).String()).Param("resourceVersion", "0")
		}
		err := request().Do(ctx).Error()
		if err == nil {
			// Cancelling ctx ends this watch.
			_, err = request().Param("watch", "true").Stream(ctx)
		}
		switch {
		case err == nil:
		case apierrors.IsForbidden(err):
			return fmt.Errorf("RBAC does not allow list and watch on %s; apply the ClusterRole and its binding in deploy/: %w", r.resource, err)
		case apierrors.IsUnauthorized(err):
			return fmt.Errorf("the API server at %s rejects our credentials; check the ServiceAccount token or --kubeconfig: %w", a.host, err)
		default:
			return fmt.Errorf("cannot reach the API server at %s: %w", a.host, err)
		}
	}
	return nil
}

package localhostproxy_test

import (
	"context"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// A proxier makes one Proxy, and syncs it right after updating its own maps.
func Example() {
	// What a proxier has already.
	var (
		ctx             = context.Background()
		logger          = klog.FromContext(ctx)
		kubeProxyConfig = &kubeproxyconfig.KubeProxyConfiguration{NodePortAddresses: []string{"primary", "localhost"}}
		serviceChanges  = proxy.NewServiceChangeTracker(v1.IPv4Protocol, nil, nil)
		endpointChanges = proxy.NewEndpointsChangeTracker(v1.IPv4Protocol, "node-a", nil, nil)
		services        = proxy.ServicePortMap{}
		endpoints       = proxy.EndpointsMap{}
		topologyLabels  = map[string]string{v1.LabelTopologyZone: "east"}
	)

	// At start-up.
	config, err := localhostproxy.ConfigFor(logger, kubeProxyConfig, v1.IPv4Protocol)
	if err != nil {
		logger.Error(err, "Cannot select loopback addresses")
		return
	}
	config.NodeName = "node-a"
	localhost, err := localhostproxy.New(ctx, config)
	if err != nil {
		logger.Error(err, "Cannot serve NodePorts on localhost")
		return
	}

	// On each sync. The two updates say which Services have changed.
	services.Update(serviceChanges)
	endpoints.Update(endpointChanges)
	var changed []proxy.ServicePortName
	localhost.Sync(services, endpoints, topologyLabels, changed)

	// On SIGTERM.
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	localhostproxy.Shutdown(ctx, localhost)
}

package app

import (
	"context"

	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/features"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/kubernetes/pkg/proxy/localhosthook"
)

// setUpLocalhostProxies must run while s.Config.NodePortAddresses is as the
// operator gave it. It leaves there the list that the proxiers' rules follow.
func (s *ProxyServer) setUpLocalhostProxies(logger klog.Logger) {
	gates := utilfeature.DefaultFeatureGate
	if !gates.Enabled(features.LocalhostNodePortUserspaceProxy) {
		return
	}
	if s.Config.Mode == kubeproxyconfig.ProxyModeKernelspace {
		logger.Info("LocalhostNodePortUserspaceProxy has no effect on Windows")
		return
	}
	if gates.Enabled(features.KubeProxyNFTablesLocalhostNodePorts) {
		logger.Info("KubeProxyNFTablesLocalhostNodePorts is not used, because LocalhostNodePortUserspaceProxy is enabled")
	}
	s.localhostProxies = localhosthook.NewSet(s.Config, gates.Enabled(features.LocalhostNodePortUDPProxy))
	s.Config.NodePortAddresses = s.localhostProxies.BackendAddresses()
}

// runLoopAndDrain is runLoop, followed by a wait for the connections that go
// through this process and would die with it.
func (o *Options) runLoopAndDrain(ctx context.Context, proxies *localhosthook.Set) error {
	return proxies.Run(ctx, func() error {
		err := o.runLoop(ctx)
		// The config file may change again during the drain. A watcher that was
		// left blocked on errCh would panic when Run closes it.
		go func() {
			for range o.errCh {
			}
		}()
		return err
	})
}

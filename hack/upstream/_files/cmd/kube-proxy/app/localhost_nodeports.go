package app

import (
	"context"

	"k8s.io/apimachinery/pkg/util/validation/field"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/features"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/kubernetes/pkg/proxy/localhosthook"
)

// applyLogging keeps the log from blocking, if localhost clients would have to wait for it.
func applyLogging(config *logsapi.LoggingConfiguration, gates featuregate.FeatureGate, path *field.Path) error {
	if gates.Enabled(features.LocalhostNodePortUserspaceProxy) {
		return localhosthook.ApplyLogging(config, gates)
	}
	return logsapi.ValidateAndApplyAsField(config, gates, path)
}

// setUpLocalhostProxies must run while s.Config.NodePortAddresses is as the
// operator gave it. It leaves there the list that the proxiers' rules follow.
func (s *ProxyServer) setUpLocalhostProxies(logger klog.Logger) {
	enabled := utilfeature.DefaultFeatureGate.Enabled
	if s.Config.Mode == kubeproxyconfig.ProxyModeKernelspace {
		if enabled(features.LocalhostNodePortUserspaceProxy) {
			logger.Info("LocalhostNodePortUserspaceProxy has no effect on Windows")
		}
		return
	}
	s.localhostProxies = localhosthook.NewSet(logger, s.Config, enabled)
	if s.localhostProxies != nil {
		s.Config.NodePortAddresses = s.localhostProxies.BackendAddresses()
	}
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

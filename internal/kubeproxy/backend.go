//go:build linux

package kubeproxy

import (
	"context"
	"fmt"
	"sync"

	v1 "k8s.io/api/core/v1"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	logsapi "k8s.io/component-base/logs/api/v1"
	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/kubernetes/pkg/proxy/iptables"
	"k8s.io/kubernetes/pkg/proxy/ipvs"
	utilipset "k8s.io/kubernetes/pkg/proxy/ipvs/ipset"
	utilipvs "k8s.io/kubernetes/pkg/proxy/ipvs/util"
	"k8s.io/kubernetes/pkg/proxy/metaproxier"
	"k8s.io/kubernetes/pkg/proxy/nftables"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
	utiliptables "k8s.io/kubernetes/pkg/util/iptables"
	"k8s.io/utils/ptr"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
)

// backend is Kubernetes' own proxier for the configured mode.
type backend struct {
	proxier proxy.Provider
	// loopbackNATGone is closed once no rule of an earlier kube-proxy can send
	// IPv4 loopback traffic past our sockets.
	loopbackNATGone chan struct{}
}

// removeOtherModesRules is best effort: the backends log what they cannot remove.
func removeOtherModesRules(ctx context.Context, mode kubeproxyconfig.ProxyMode) {
	if mode == kubeproxyconfig.ProxyModeNFTables {
		iptables.CleanupLeftovers(ctx)
		ipvs.CleanupLeftovers(ctx)
	} else {
		nftables.CleanupLeftovers(ctx)
	}
}

func (s *server) newBackend(ctx context.Context, opts *options, hooks map[v1.IPFamily]*localhosthook.Hook,
	tcpNodePorts func(v1.IPFamily) []uint16) (*backend, error) {
	logger := klog.FromContext(ctx)
	b := &backend{loopbackNATGone: make(chan struct{})}
	markNATGone := sync.OnceFunc(func() { close(b.loopbackNATGone) })
	newIPTables := func(family v1.IPFamily) utiliptables.Interface {
		ipt := utiliptables.New(utiliptables.Protocol(family))
		if family == v1.IPv4Protocol {
			return restoreNotifier{ipt, markNATGone}
		}
		return ipt
	}

	var newProxier func(v1.IPFamily, proxyutil.LocalTrafficDetector) (proxy.Provider, error)
	switch s.Config.Mode {
	case kubeproxyconfig.ProxyModeIPTables:
		if opts.modeUnset {
			s.warn(logger, "KubeProxyDefaultMode", "No proxy mode is set, so iptables is used. The default becomes nftables in Kubernetes 1.40: to stay on iptables, set mode in the config file, or --proxy-mode.")
		}
		// This keeps the proxier from setting route_localnet and from translating
		// loopback. It then complains on each sync if the list covers loopback.
		config := s.Config.DeepCopy()
		config.IPTables.LocalhostNodePorts = ptr.To(false)
		if !utilfeature.DefaultFeatureGate.Enabled(logsapi.ContextualLogging) {
			// The proxier takes its logger once, and ignores the context's without this.
			klog.EnableContextualLogging(true)
			defer klog.EnableContextualLogging(false)
		}
		ctx := klog.NewContext(ctx, withoutMessages(logger, "--nodeport-addresses includes localhost but"))
		newProxier = func(family v1.IPFamily, detector proxyutil.LocalTrafficDetector) (proxy.Provider, error) {
			ipt := loopbackRules{newIPTables(family), hooks[family], func() []uint16 { return tcpNodePorts(family) }}
			return iptables.NewProxier(ctx, config, family, ipt, utilsysctl.New(), detector, s.NodeName, s.NodeIPs[family], s.Recorder, s.HealthzServer, opts.initOnly)
		}
	case kubeproxyconfig.ProxyModeIPVS:
		kernel, sets := utilipvs.New(), utilipset.New()
		if err := ipvs.CanUseIPVSProxier(ctx, kernel, sets, s.Config.IPVS.Scheduler); err != nil {
			return nil, fmt.Errorf("this node cannot run ipvs mode: %w", err)
		}
		s.warn(logger, "IPVSDeprecation", "ipvs mode is deprecated: Kubernetes turns it off by default in 1.40 and removes it in 1.43. Move to nftables mode.")
		newProxier = func(family v1.IPFamily, detector proxyutil.LocalTrafficDetector) (proxy.Provider, error) {
			return ipvs.NewProxier(ctx, s.Config, family, newIPTables(family), kernel, sets, utilsysctl.New(), detector, s.NodeName, s.NodeIPs[family], s.Recorder, s.HealthzServer, opts.initOnly)
		}
	case kubeproxyconfig.ProxyModeNFTables:
		// Only iptables mode translates loopback, and its rules have been removed.
		markNATGone()
		newProxier = func(family v1.IPFamily, detector proxyutil.LocalTrafficDetector) (proxy.Provider, error) {
			return nftables.NewProxier(ctx, s.Config, family, detector, s.NodeName, s.NodeIPs[family], s.Recorder, s.HealthzServer, opts.initOnly)
		}
	default:
		return nil, fmt.Errorf("proxy mode %q does not run on Linux", s.Config.Mode)
	}

	proxiers := map[v1.IPFamily]proxy.Provider{}
	for _, family := range s.families {
		var err error
		if proxiers[family], err = newProxier(family, s.localTrafficDetector(logger, family)); err != nil {
			return nil, fmt.Errorf("creating the %s proxier for %s: %w", s.Config.Mode, family, err)
		}
	}
	if b.proxier = proxiers[s.PrimaryIPFamily]; len(proxiers) > 1 {
		b.proxier = metaproxier.NewMetaProxier(proxiers[v1.IPv4Protocol], proxiers[v1.IPv6Protocol])
	}
	return b, nil
}

// warn logs a start-up warning, and records it as an Event on the Node.
func (s *server) warn(logger klog.Logger, reason, message string) {
	logger.Error(nil, message)
	s.Recorder.Eventf(s.NodeRef, nil, v1.EventTypeWarning, reason, "StartKubeProxy", "%s", message)
}

func (s *server) localTrafficDetector(logger klog.Logger, family v1.IPFamily) proxyutil.LocalTrafficDetector {
	detect := s.Config.DetectLocal
	var cidrs []string
	switch s.Config.DetectLocalMode {
	case kubeproxyconfig.LocalModeBridgeInterface:
		return proxyutil.NewDetectLocalByBridgeInterface(detect.BridgeInterface)
	case kubeproxyconfig.LocalModeInterfaceNamePrefix:
		return proxyutil.NewDetectLocalByInterfaceNamePrefix(detect.InterfaceNamePrefix)
	case kubeproxyconfig.LocalModeClusterCIDR:
		cidrs = detect.ClusterCIDRs
	case kubeproxyconfig.LocalModeNodeCIDR:
		cidrs = s.podCIDRs
	}
	if own := proxyutil.MapCIDRsByIPFamily(cidrs)[family]; len(own) > 0 {
		return proxyutil.NewDetectLocalByCIDR(own[0].String())
	}
	if family == s.PrimaryIPFamily {
		logger.Info("Traffic from pods cannot be told apart: there is no CIDR for it", "detectLocalMode", s.Config.DetectLocalMode, "ipFamily", family)
	}
	return proxyutil.NewNoOpLocalDetector()
}

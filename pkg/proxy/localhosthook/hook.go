// Package localhosthook is what kube-proxy needs around package localhostproxy:
// the feature gates' meaning, start-up and drain, a log that never blocks, and what
// the kernel must not do to loopback.
//
// The server makes one [Set], and each proxier starts one [Hook] from it. With
// the feature gate off both are nil, and their methods do nothing.
package localhosthook

import (
	"context"
	"net/netip"
	"os"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/events"
	"k8s.io/component-base/featuregate"
	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// The program must have registered these gates.
const (
	// gate serves TCP NodePorts on loopback from userspace, in every mode and
	// without route_localnet.
	gate featuregate.Feature = "LocalhostNodePortUserspaceProxy"
	// udpGate does the same for UDP.
	udpGate featuregate.Feature = "LocalhostNodePortUDPProxy"
)

// drainTimeout is well inside a pod's default grace period of 30 seconds.
const drainTimeout = 10 * time.Second

// maxDumps bounds the tries to clear conntrack. On a busy node, every dump may be interrupted.
const maxDumps = 5

// Set holds the localhost proxies of one kube-proxy. It is not safe for
// concurrent use: every Start comes before Run.
type Set struct {
	config  *kubeproxyconfig.KubeProxyConfiguration
	udp     bool
	proxies proxies
}

// NewSet returns nil unless the feature gate is enabled. It keeps a copy of config, whose
// NodePortAddresses must still be as the operator gave them: defaulting and
// expansion make "primary" and an unset list look alike.
func NewSet(logger klog.Logger, config *kubeproxyconfig.KubeProxyConfiguration, enabled func(featuregate.Feature) bool) *Set {
	if !enabled(gate) {
		return nil
	}
	if alpha := features.KubeProxyNFTablesLocalhostNodePorts; enabled(alpha) {
		logger.Info("Two feature gates ask for localhost NodePorts; only one of them is used", "used", gate, "ignored", alpha)
	}
	warnOfRouteLocalnet(logger, utilsysctl.New())
	fitMemory(logger, os.DirFS("/"))
	return &Set{
		config:  config.DeepCopy(),
		udp:     enabled(udpGate),
		proxies: proxies{},
	}
}

// BackendAddresses returns the list that the proxiers' rules follow, before its
// keywords are expanded. It is what they get without the feature. Adding
// loopback to it would narrow a family that has no entry, and so matches every
// address. The Set must not be nil.
func (s *Set) BackendAddresses() []string {
	if s.config.Mode == kubeproxyconfig.ProxyModeNFTables && len(s.config.NodePortAddresses) == 0 {
		return []string{kubeproxyconfig.NodePortAddressesPrimary}
	}
	return s.config.NodePortAddresses
}

// Start returns the Hook for the proxier of one family. It has a proxy behind it
// only if the address list selects some of that family's loopback.
func (s *Set) Start(ctx context.Context, family v1.IPFamily, nodeName string, recorder events.EventRecorder) (*Hook, error) {
	if s == nil {
		return nil, nil
	}
	logger := klog.FromContext(ctx)
	config, err := localhostproxy.ConfigFor(logger, s.config, family)
	if err != nil {
		return nil, err
	}
	hook := &Hook{logger: logger, family: family, addresses: config.Addresses, nodePorts: nodePortIndex{}}
	if len(config.Addresses) == 0 {
		logger.Info("No loopback address is selected to serve NodePorts", "ipFamily", family)
		return hook, nil
	}
	config.NodeName, config.Recorder = nodeName, recorder
	config.UDP = s.udp
	config.HandshakeMark = handshakeMark(s.config)
	hook.mark, hook.guarded = config.HandshakeMark, guardedRanges(s.config, config.Addresses)
	hook.proxy, err = localhostproxy.New(ctx, config)
	if err != nil {
		return nil, err
	}
	s.proxies.add(logger, hook.proxy, config)
	hook.sockets = hook.proxy.Sockets
	if s.udp && family == v1.IPv4Protocol {
		hook.dumpsLeft = maxDumps
	}
	return hook, nil
}

// Run calls serve. Once that has returned or the process is told to stop, it gives the open
// connections ten seconds to end. The ports serve until then. After a signal the result is nil.
func (s *Set) Run(ctx context.Context, serve func() error) error {
	if s == nil {
		return serve()
	}
	err := awaitStop(ctx, serve)
	s.proxies.drain(ctx, drainTimeout, err)
	return err
}

// Hook is one proxier's handle on the feature. The proxier's lock guards it.
type Hook struct {
	logger    klog.Logger
	family    v1.IPFamily
	addresses []netip.Addr
	// proxy is nil if there are no addresses.
	proxy     *localhostproxy.Proxy
	nodePorts nodePortIndex
	// mark and guarded are for WriteGuard.
	mark    uint32
	guarded []netip.Prefix

	// sockets is the proxy's method of that name.
	sockets func() []localhostproxy.Socket
	// dumpsLeft is how many more conntrack dumps ClearKernelFlows may use.
	dumpsLeft int
}

// Sync passes the proxier's state on. It must follow every update of the two
// maps, with that update's results. See [localhostproxy.Proxy.Sync].
func (h *Hook) Sync(services proxy.ServicePortMap, endpoints proxy.EndpointsMap, topologyLabels map[string]string,
	serviceUpdate proxy.UpdateServiceMapResult, endpointUpdate proxy.UpdateEndpointsMapResult) {
	if h != nil && h.proxy != nil {
		changed := h.nodePorts.update(services, serviceUpdate.UpdatedServices, endpointUpdate.UpdatedServices)
		h.proxy.Sync(services, endpoints, topologyLabels, changed)
	}
}

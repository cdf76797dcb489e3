//go:build linux

package kubeproxy

import (
	"context"
	"fmt"
	"net"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/events"
	"k8s.io/component-base/configz"
	"k8s.io/component-base/metrics"
	nodeutil "k8s.io/component-helpers/node/util"
	"k8s.io/klog/v2"
	"k8s.io/kube-proxy/config/v1alpha1"
	"k8s.io/kubernetes/cmd/kube-proxy/app"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/kubernetes/pkg/proxy/apis/config/scheme"
	"k8s.io/kubernetes/pkg/proxy/conntrack"
	"k8s.io/kubernetes/pkg/proxy/healthcheck"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
	netutils "k8s.io/utils/net"

	"github.com/localhostproxy/localhostproxy/internal/kubeconfig"
)

// server is Kubernetes' ProxyServer, with what it would keep in private.
type server struct {
	app.ProxyServer
	// families has the IP families that get a proxier, the primary one first.
	families []v1.IPFamily
	podCIDRs []string
}

// newServer fills in all of the server but its proxier.
func newServer(ctx context.Context, opts *options) (*server, error) {
	logger := klog.FromContext(ctx)
	s := &server{ProxyServer: app.ProxyServer{Config: opts.config.DeepCopy()}}
	config := s.Config
	if err := publishConfigz(opts.config); err != nil {
		return nil, fmt.Errorf("setting up /configz: %w", err)
	}
	if config.ShowHiddenMetricsForVersion != "" {
		metrics.SetShowHidden()
	}

	var err error
	if s.NodeName, err = nodeutil.GetHostname(config.HostnameOverride); err != nil {
		return nil, err
	}
	if s.Client, err = newClient(config, opts.master); err != nil {
		return nil, err
	}
	if s.NodeManager, err = proxy.NewNodeManager(ctx, s.Client, s.NodeName, config); err != nil {
		return nil, err
	}
	s.podCIDRs = s.NodeManager.PodCIDRs()
	s.PrimaryIPFamily, s.NodeIPs = chooseNodeIPs(s.NodeManager.NodeIPs(), netutils.ParseIPSloppy(config.BindAddress))
	if s.NodeIPs[s.PrimaryIPFamily].IsLoopback() {
		logger.Info("This node's IP is unknown, so loopback stands in for it; --bind-address sets it")
	}
	// The backend gets the list that it would get with the gate off, so that the
	// gate changes nothing for the node's other addresses.
	config.NodePortAddresses = expandKeywords(config.NodePortAddresses, s.NodeIPs)

	s.NodeRef = &v1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: s.NodeName}
	s.Broadcaster = events.NewBroadcaster(&events.EventSinkImpl{Interface: s.Client.EventsV1()})
	s.Recorder = s.Broadcaster.NewRecorder(scheme.Scheme, "kube-proxy")
	if config.HealthzBindAddress != "" {
		s.HealthzServer = healthcheck.NewProxyHealthServer(config.HealthzBindAddress, 2*config.SyncPeriod.Duration, s.NodeManager)
	}
	if err := conntrack.SetSysctls(ctx, &config.Linux.Conntrack); err != nil {
		return nil, fmt.Errorf("applying the conntrack settings: %w", err)
	}

	const suspect = "The kube-proxy configuration looks wrong"
	if err := s.checkNodePortAddresses(); err != nil {
		logger.Error(err, suspect)
	}
	if s.families, err = usableFamilies(logger, config.Mode, s.PrimaryIPFamily); err != nil {
		return nil, err
	}
	logger.Info("Proxying for this node", "nodeIPs", s.NodeIPs, "ipFamilies", s.families, "mode", config.Mode)
	if fatal, err := s.checkFamilies(); fatal {
		return nil, fmt.Errorf("invalid configuration: %w", err)
	} else if err != nil {
		logger.Error(err, suspect)
	}
	return s, nil
}

func publishConfigz(config *kubeproxyconfig.KubeProxyConfiguration) error {
	external, err := scheme.Scheme.ConvertToVersion(config, v1alpha1.SchemeGroupVersion)
	if err != nil {
		return err
	}
	page, err := configz.New(kubeproxyconfig.GroupName)
	if err != nil {
		return err
	}
	return page.Set(external)
}

func newClient(config *kubeproxyconfig.KubeProxyConfiguration, master string) (kubernetes.Interface, error) {
	connection := config.ClientConnection
	rest, err := kubeconfig.Load(connection.Kubeconfig, master)
	if err != nil {
		return nil, err
	}
	rest.ContentType, rest.AcceptContentTypes = connection.ContentType, connection.AcceptContentTypes
	rest.QPS, rest.Burst = connection.QPS, int(connection.Burst)
	return kubernetes.NewForConfig(rest)
}

// chooseNodeIPs returns the primary family and the node's IP in each family.
// The bind address beats the Node's first IP, and loopback stands in for none.
func chooseNodeIPs(fromNode []net.IP, bindAddress net.IP) (v1.IPFamily, map[v1.IPFamily]net.IP) {
	ranked := []net.IP{netutils.ParseIPSloppy("127.0.0.1"), net.IPv6loopback}
	ranked = slices.Concat(fromNode, ranked)
	if bindAddress != nil && !bindAddress.IsUnspecified() {
		ranked = slices.Insert(ranked, 0, bindAddress)
	}
	byFamily := map[v1.IPFamily]net.IP{}
	for _, ip := range slices.Backward(ranked) {
		byFamily[proxyutil.GetIPFamilyFromIP(ip)] = ip
	}
	return proxyutil.GetIPFamilyFromIP(ranked[0]), byFamily
}

// expandKeywords turns nodePortAddresses into CIDRs, which is all that a backend reads.
func expandKeywords(entries []string, nodeIPs map[v1.IPFamily]net.IP) []string {
	var primary []string
	for _, family := range []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol} {
		if ip := nodeIPs[family]; !ip.IsLoopback() {
			primary = append(primary, ip.String()+map[v1.IPFamily]string{v1.IPv4Protocol: "/32", v1.IPv6Protocol: "/128"}[family])
		}
	}
	keywords := map[string][]string{
		kubeproxyconfig.NodePortAddressesPrimary:   primary,
		kubeproxyconfig.NodePortAddressesLocalhost: {"127.0.0.0/8", "::1/128"},
		kubeproxyconfig.NodePortAddressesAll:       {proxyutil.IPv4ZeroCIDR, proxyutil.IPv6ZeroCIDR},
	}
	var cidrs []string
	for _, entry := range entries {
		if meaning, isKeyword := keywords[entry]; isKeyword {
			cidrs = append(cidrs, meaning...)
		} else {
			cidrs = append(cidrs, entry)
		}
	}
	return cidrs
}

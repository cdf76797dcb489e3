package selfcheck

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"time"

	v1 "k8s.io/api/core/v1"
	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/features"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// configURL is where kube-proxy shows its settings, unless its metrics are at another address.
	configURL     = "http://127.0.0.1:10249/configz"
	configTimeout = 2 * time.Second
	maxConfigSize = 1 << 20
)

// node is what is known of the rules on this one.
type node struct {
	// routeLocalnet must be on for a rule to lead loopback's clients to a pod.
	routeLocalnet bool
	// mode is empty if kube-proxy cannot be asked, and the fields below say nothing then.
	mode kubeproxyconfig.ProxyMode
	// takesLoopback is set if iptables mode's settings have it translate 127.0.0.0/8.
	takesLoopback bool
	// rejectsLoopback is set if nftables mode has its own feature for localhost on.
	rejectsLoopback bool
}

// settings is the part of kube-proxy's configuration that bears on loopback.
type settings struct {
	Mode              kubeproxyconfig.ProxyMode
	FeatureGates      map[string]bool
	NodePortAddresses []string
	IPTables          struct{ LocalhostNodePorts *bool }
}

// inspectNode makes do without whatever it cannot read.
func inspectNode(ctx context.Context) node {
	value, _ := utilsysctl.New().GetSysctl("net/ipv4/conf/all/route_localnet")
	n := node{routeLocalnet: value == 1}
	if s, err := askKubeProxy(ctx); err == nil {
		n.note(s)
	}
	return n
}

func (n *node) note(s settings) {
	n.mode = s.Mode
	switch s.Mode {
	case kubeproxyconfig.ProxyModeIPTables:
		// Our own kube-proxy serves what iptables mode would translate.
		config := &kubeproxyconfig.KubeProxyConfiguration{Mode: s.Mode, NodePortAddresses: s.NodePortAddresses}
		config.IPTables.LocalhostNodePorts = s.IPTables.LocalhostNodePorts
		selected, _ := localhostproxy.ConfigFor(klog.Logger{}, config, v1.IPv4Protocol)
		n.takesLoopback = len(selected.Addresses) > 0
	case kubeproxyconfig.ProxyModeNFTables:
		n.rejectsLoopback = s.FeatureGates[string(features.KubeProxyNFTablesLocalhostNodePorts)]
	}
}

func askKubeProxy(ctx context.Context) (settings, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, configURL, nil)
	if err != nil {
		return settings{}, err
	}
	client := http.Client{
		Timeout:   configTimeout,
		Transport: &http.Transport{DisableKeepAlives: true},
		// Any program may hold that port.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	response, err := client.Do(request)
	if err != nil {
		return settings{}, err
	}
	defer func() { _ = response.Body.Close() }()
	var page struct {
		Settings settings `json:"kubeproxy.config.k8s.io"`
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxConfigSize)).Decode(&page)
	return page.Settings, err
}

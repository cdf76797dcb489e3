//go:build linux

package kubeproxy

import (
	"errors"
	"fmt"
	"net"

	v1 "k8s.io/api/core/v1"
	utilerrors "k8s.io/apimachinery/pkg/util/errors"
	utilsysctl "k8s.io/component-helpers/node/util/sysctl"
	"k8s.io/klog/v2"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
	utiliptables "k8s.io/kubernetes/pkg/util/iptables"
	netutils "k8s.io/utils/net"
)

// The checks in this file warn and fail in the same cases as stock kube-proxy's.

// usableFamilies returns the families that the node can proxy, primary first.
func usableFamilies(logger klog.Logger, mode kubeproxyconfig.ProxyMode, primary v1.IPFamily) ([]v1.IPFamily, error) {
	if err := checkSupport(mode, primary); err != nil {
		return nil, fmt.Errorf("this node cannot proxy its primary IP family %q: %w", primary, err)
	}
	other := proxyutil.OtherIPFamily(primary)
	if err := checkSupport(mode, other); err != nil {
		logger.Info("Leaving out an IP family", "ipFamily", other, "reason", err)
		return []v1.IPFamily{primary}, nil
	}
	return []v1.IPFamily{primary, other}, nil
}

func checkSupport(mode kubeproxyconfig.ProxyMode, family v1.IPFamily) error {
	if family == v1.IPv6Protocol {
		if disabled, err := utilsysctl.New().GetSysctl("net/ipv6/conf/all/disable_ipv6"); err != nil || disabled == 1 {
			return errors.New("the kernel has IPv6 turned off")
		}
	}
	if mode != kubeproxyconfig.ProxyModeNFTables {
		if err := utiliptables.New(utiliptables.Protocol(family)).Present(); err != nil {
			return fmt.Errorf("iptables does not work: %w", err)
		}
	}
	return nil
}

// checkNodePortAddresses notices a family that is open on every address
// because the list says nothing about it.
func (s *server) checkNodePortAddresses() error {
	config := s.Config
	if len(config.NodePortAddresses) == 0 {
		return errors.New("nodePortAddresses is unset, so every address of the node serves NodePorts; --nodeport-addresses=primary,localhost narrows that")
	}
	expected := []v1.IPFamily{s.PrimaryIPFamily}
	for _, cidrs := range [][]string{config.DetectLocal.ClusterCIDRs, config.IPVS.ExcludeCIDRs, s.podCIDRs} {
		if len(proxyutil.MapCIDRsByIPFamily(cidrs)) > 1 {
			expected = append(expected, proxyutil.OtherIPFamily(s.PrimaryIPFamily))
		}
	}
	listed := proxyutil.MapCIDRsByIPFamily(config.NodePortAddresses)
	for _, family := range expected {
		if len(listed[family]) == 0 {
			return fmt.Errorf("nodePortAddresses has no %s entry though the cluster uses that family, so every %[1]s address of the node serves NodePorts", family)
		}
	}
	return nil
}

// checkFamilies notices settings that are all in the family that is not the
// primary one. That is fatal where local traffic is detected by them.
func (s *server) checkFamilies() (fatal bool, err error) {
	config, singleStack := s.Config, len(s.families) == 1
	other := proxyutil.OtherIPFamily(s.PrimaryIPFamily)
	onlyOtherCIDRs := func(cidrs []string) bool {
		return len(cidrs) > 0 && len(proxyutil.MapCIDRsByIPFamily(cidrs)[other]) == len(cidrs)
	}
	isOtherIP := func(text string) bool {
		ip := netutils.ParseIPSloppy(text)
		return ip != nil && proxyutil.GetIPFamilyFromIP(ip) == other
	}
	bindsOther := func(hostPort string) bool {
		host, _, _ := net.SplitHostPort(hostPort)
		return isOtherIP(host) && !netutils.ParseIPSloppy(host).IsUnspecified()
	}

	var problems []error
	for _, c := range []struct {
		setting      string
		wrong, fatal bool
	}{
		{"clusterCIDRs", onlyOtherCIDRs(config.DetectLocal.ClusterCIDRs), singleStack && config.DetectLocalMode == kubeproxyconfig.LocalModeClusterCIDR},
		{"node.spec.podCIDRs", onlyOtherCIDRs(s.podCIDRs), config.DetectLocalMode == kubeproxyconfig.LocalModeNodeCIDR},
		{"winkernel.sourceVip", isOtherIP(config.Winkernel.SourceVip), false},
		{"ipvs.excludeCIDRs", singleStack && onlyOtherCIDRs(config.IPVS.ExcludeCIDRs), false},
		{"healthzBindAddress", singleStack && bindsOther(config.HealthzBindAddress), false},
		{"metricsBindAddress", singleStack && bindsOther(config.MetricsBindAddress), false},
	} {
		if !c.wrong {
			continue
		}
		problems = append(problems, fmt.Errorf("%s is %s only, but the node's primary family is %s", c.setting, other, s.PrimaryIPFamily))
		fatal = fatal || c.fatal
	}
	return fatal, utilerrors.NewAggregate(problems)
}

//go:build linux

package kubeproxy

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	proxyconfig "k8s.io/kubernetes/pkg/proxy/config"
	utilnode "k8s.io/kubernetes/pkg/util/node"
)

// takeOverNode follows the Node in place of Kubernetes' server, which does not if it has
// no NodeManager. That manager ends the process on some changes, with no drain. Here
// the same changes call fail.
func (s *server) takeOverNode(ctx context.Context, fail func(error)) error {
	manager := s.NodeManager
	s.NodeManager = nil
	changed := func(node *v1.Node) {
		if err := s.whyRestart(manager, node); err != nil {
			fail(err)
		} else {
			// The health server asks the manager for the Node's taints.
			manager.OnNodeChange(node)
		}
	}
	proxyconfig.NewNodeTopologyConfig(ctx, manager.NodeInformer(), s.Config.ConfigSyncPeriod.Duration, s.Proxier)
	_, err := manager.NodeInformer().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc:    func(node any) { changed(node.(*v1.Node)) },
		UpdateFunc: func(_, node any) { changed(node.(*v1.Node)) },
		DeleteFunc: func(any) { fail(errors.New("the Node has been deleted")) },
	})
	return err
}

func (s *server) whyRestart(started *proxy.NodeManager, node *v1.Node) error {
	if s.Config.DetectLocalMode == kubeproxyconfig.LocalModeNodeCIDR && !slices.Equal(started.PodCIDRs(), node.Spec.PodCIDRs) {
		return fmt.Errorf("the Node's PodCIDRs changed from %v to %v, which takes a restart", started.PodCIDRs(), node.Spec.PodCIDRs)
	}
	if ips, _ := utilnode.GetNodeHostIPs(node); !slices.EqualFunc(started.NodeIPs(), ips, net.IP.Equal) {
		return fmt.Errorf("the Node's IPs changed from %v to %v, which takes a restart", started.NodeIPs(), ips)
	}
	return nil
}

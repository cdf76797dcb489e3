package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// NodeConfig describes a node to add.
type NodeConfig struct {
	// Name must differ from that of every open host.
	Name string
	// Stack is DualStack if empty.
	Stack Stack
	// Zone, unless empty, is the node's topology.kubernetes.io/zone label.
	Zone string
}

// Node is a [Host] that routes for its pods and has a ready Node object.
type Node struct {
	*Host
	// PodCIDRs is in the order of IPs.
	PodCIDRs []netip.Prefix
	// Kubeconfig is the path of kube-proxy's kubeconfig on this node. Its
	// user has the role system:node-proxier.
	Kubeconfig string

	cluster   *Cluster
	podRanges ranges

	podsMu sync.Mutex
	pods   []*Pod // Closed ones too: a pod's place here gives its address.
}

// AddNode adds a node that has no rules and runs nothing.
func (c *Cluster) AddNode(ctx context.Context, config NodeConfig) (*Node, error) {
	stack := cmp.Or(config.Stack, DualStack)
	h, podRanges, err := c.network.join(ctx, config.Name, stack, true)
	if err != nil {
		return nil, err
	}
	n := &Node{Host: h, PodCIDRs: podRanges.in(stack), cluster: c, podRanges: podRanges}
	if err := n.register(ctx, config.Zone); err != nil {
		return nil, errors.Join(fmt.Errorf("adding node %s: %w", n.Name, err), h.Close())
	}
	return n, nil
}

func (n *Node) register(ctx context.Context, zone string) (err error) {
	if err := errors.Join(n.SetSysctl("net.ipv4.ip_forward", "1"), n.SetSysctl("net.ipv6.conf.all.forwarding", "1")); err != nil {
		return err
	}
	if n.Kubeconfig, err = n.cluster.WriteKubeconfig(n.Stack, n.cluster.credentials.kubeProxyToken); err != nil {
		return err
	}
	object := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name, Labels: map[string]string{v1.LabelHostname: n.Name, v1.LabelOSStable: "linux"}},
		Spec:       v1.NodeSpec{PodCIDR: n.PodCIDRs[0].String(), PodCIDRs: asStrings(n.PodCIDRs)},
		Status:     v1.NodeStatus{Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue}}},
	}
	if zone != "" {
		object.Labels[v1.LabelTopologyZone] = zone
	}
	for _, ip := range n.IPs {
		object.Status.Addresses = append(object.Status.Addresses, v1.NodeAddress{Type: v1.NodeInternalIP, Address: ip.String()})
	}
	_, err = n.cluster.Client.CoreV1().Nodes().Create(ctx, object, metav1.CreateOptions{})
	return err
}

// Close closes the node's pods and its host, and deletes their objects.
func (n *Node) Close() error {
	n.podsMu.Lock()
	defer n.podsMu.Unlock()
	var errs []error
	for _, pod := range n.pods {
		errs = append(errs, pod.Close())
	}
	return errors.Join(append(errs,
		n.Host.Close(),
		ignoreNotFound(n.cluster.Client.CoreV1().Nodes().Delete(context.Background(), n.Name, metav1.DeleteOptions{})))...)
}

func ignoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Cluster is a running control plane and the network that hosts join. It needs
// no closing: it ends with the process.
type Cluster struct {
	// Client and Config are the administrator's, with no rate limit.
	Client kubernetes.Interface
	Config *rest.Config
	// Kubeconfig is the path of the administrator's kubeconfig. It works in
	// this process and in every host that has IPv4.
	Kubeconfig string

	network      *network
	credentials  *credentials
	controlPlane *Process

	mu        sync.Mutex
	apiServer *Process
}

// Start starts the control plane, with no nodes, and waits until it is ready. A
// process can start one cluster, after [Isolate]. ctx bounds only the start.
func Start(ctx context.Context) (*Cluster, error) {
	if !isolated {
		return nil, errors.New("cluster.Isolate must be called first, or the cluster would change this machine's network")
	}
	c := &Cluster{}
	var err error
	if c.network, err = newNetwork(); err != nil {
		return nil, fmt.Errorf("making the cluster's network: %w", err)
	}
	if c.credentials, err = newCredentials(); err != nil {
		return nil, fmt.Errorf("making the cluster's credentials: %w", err)
	}
	if c.Kubeconfig, err = c.WriteKubeconfig(DualStack, c.credentials.adminToken); err != nil {
		return nil, err
	}
	if c.Config, err = clientcmd.BuildConfigFromFlags("", c.Kubeconfig); err != nil {
		return nil, err
	}
	c.Config.QPS = -1
	if c.Client, err = kubernetes.NewForConfig(c.Config); err != nil {
		return nil, err
	}
	if err := c.startControlPlane(ctx); err != nil {
		return nil, err
	}
	return c, nil
}

// AddHost adds a neighbour: a host on the nodes' network that is not a node.
func (c *Cluster) AddHost(ctx context.Context, name string, stack Stack) (*Host, error) {
	h, _, err := c.network.join(ctx, name, stack, false)
	return h, err
}

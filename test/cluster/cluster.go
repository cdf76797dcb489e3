package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"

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
	controlPlane controlPlane
}

// controlPlane hides whether the API server runs here or outside the guest.
type controlPlane interface {
	startAPIServer(ctx context.Context, flags ...string) error
	stopAPIServer()
	logs() []Log
}

var errAPIServerRunning = errors.New("the API server is already running")

// Start starts the control plane, with no nodes, and waits until it is ready. A
// process can start one cluster, after [Isolate]. ctx bounds only the start.
func Start(ctx context.Context) (*Cluster, error) {
	return start(ctx, false)
}

// StartForKubelet is [Start] with the controller manager and the scheduler, and
// with the API server's usual admission. Its nodes must be real ones.
func StartForKubelet(ctx context.Context) (*Cluster, error) {
	return start(ctx, true)
}

func start(ctx context.Context, forKubelet bool) (*Cluster, error) {
	if !isolated {
		return nil, errors.New("cluster.Isolate must be called first, or the cluster would change this machine's network")
	}
	c := &Cluster{}
	var err error
	if c.network, err = newNetwork(); err != nil {
		return nil, fmt.Errorf("making the cluster's network: %w", err)
	}
	if dir := os.Getenv(outerStateEnv); dir != "" {
		outer := &outerControlPlane{stateDir: dir}
		if err := c.connect(outer.credentials); err != nil {
			return nil, err
		}
		c.controlPlane = outer
		return c, outer.startAPIServer(ctx)
	}
	if err := c.connect(newCredentials); err != nil {
		return nil, err
	}
	local := &localControlPlane{gateway: c.network.gateway, client: c.Client, forKubelet: forKubelet}
	c.controlPlane = local
	return c, local.start(ctx, c.Kubeconfig)
}

// connect makes the administrator's client.
func (c *Cluster) connect(getCredentials func() (*credentials, error)) (err error) {
	if c.credentials, err = getCredentials(); err != nil {
		return fmt.Errorf("getting the cluster's credentials: %w", err)
	}
	if c.Kubeconfig, err = c.WriteKubeconfig(DualStack, c.credentials.adminToken); err != nil {
		return err
	}
	if c.Config, err = clientcmd.BuildConfigFromFlags("", c.Kubeconfig); err != nil {
		return err
	}
	c.Config.QPS = -1
	c.Client, err = kubernetes.NewForConfig(c.Config)
	return err
}

// StopAPIServer kills the API server, as a crash would.
func (c *Cluster) StopAPIServer() { c.controlPlane.stopAPIServer() }

// StartAPIServer starts the API server again after [Cluster.StopAPIServer],
// over the same data, and waits until it is ready. Its clients, the
// EndpointSlice controller among them, return when their own back-off ends.
// It gets flags beside its usual ones, for this start only.
func (c *Cluster) StartAPIServer(ctx context.Context, flags ...string) error {
	return c.controlPlane.startAPIServer(ctx, flags...)
}

// ControlPlane returns the logs of the latest API server, and of the programs
// beside it.
func (c *Cluster) ControlPlane() []Log { return c.controlPlane.logs() }

// Gateway returns the host that this process and the control plane run in.
func (c *Cluster) Gateway() *Host { return c.network.gateway }

// AddHost adds a neighbour: a host on the nodes' network that is not a node.
func (c *Cluster) AddHost(ctx context.Context, name string, stack Stack) (*Host, error) {
	h, _, err := c.network.join(ctx, name, stack, false)
	return h, err
}

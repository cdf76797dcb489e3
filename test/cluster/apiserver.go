package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	apiServerPort = 6443
	etcdAddress   = "127.0.0.1:2379"
)

func (c *Cluster) startControlPlane(ctx context.Context) (err error) {
	gateway := c.network.gateway
	c.controlPlane, err = gateway.Start(Command{Path: "control-plane", Args: []string{
		"-data-dir=" + stateDir + "/etcd",
		"-etcd-address=" + etcdAddress,
		"-kubeconfig=" + c.Kubeconfig,
	}})
	if err != nil {
		return err
	}
	err = c.controlPlane.Await(ctx, func(ctx context.Context) error {
		conn, err := gateway.Dial(ctx, "tcp", etcdAddress)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if err != nil {
		return err
	}
	return c.StartAPIServer(ctx)
}

// StartAPIServer starts the API server again after [Cluster.StopAPIServer],
// over the same data, and waits until it is ready. Its clients, the
// EndpointSlice controller among them, return when their own back-off ends.
func (c *Cluster) StartAPIServer(ctx context.Context) error {
	apiServer, err := c.launchAPIServer()
	if err != nil {
		return err
	}
	return apiServer.Await(ctx, func(ctx context.Context) error {
		if err := c.Client.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		// It exists once the default Namespace and the Service ranges do.
		_, err := c.Client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
		return err
	})
}

func (c *Cluster) launchAPIServer() (*Process, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.apiServer != nil {
		select {
		case <-c.apiServer.Done():
		default:
			return nil, errors.New("the API server is already running")
		}
	}
	apiServer, err := c.network.gateway.Start(Command{Path: "kube-apiserver", Args: []string{
		"--etcd-servers=http://" + etcdAddress,
		"--bind-address=::",
		fmt.Sprintf("--secure-port=%d", apiServerPort),
		"--advertise-address=" + c.network.gateway.IPv4().String(),
		"--endpoint-reconciler-type=none",
		"--tls-cert-file=" + servingCertFile,
		"--tls-private-key-file=" + servingKeyFile,
		"--token-auth-file=" + tokenFile,
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + signingKeyFile,
		"--service-account-signing-key-file=" + signingKeyFile,
		"--service-cluster-ip-range=" + serviceCIDRs,
		// No controller makes default ServiceAccounts, or lifts taints.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
		"--enable-priority-and-fairness=false",
		"--allow-privileged",
	}})
	if err != nil {
		return nil, err
	}
	c.apiServer = apiServer
	return apiServer, nil
}

// StopAPIServer kills the API server, as a crash would.
func (c *Cluster) StopAPIServer() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.apiServer.Kill()
}

// APIServerMetrics scrapes the API server. Open watches are in
// apiserver_longrunning_requests, with verb=WATCH.
func (c *Cluster) APIServerMetrics(ctx context.Context) (Metrics, error) {
	text, err := c.Client.Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(ctx)
	if err != nil {
		return nil, fmt.Errorf("scraping the API server: %w", err)
	}
	return parseMetrics(bytes.NewReader(text))
}

// ControlPlane returns, for their logs, the latest API server and the process
// that holds etcd and the EndpointSlice controller.
func (c *Cluster) ControlPlane() []*Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return []*Process{c.apiServer, c.controlPlane}
}

package cluster

import (
	"context"
	"fmt"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

const (
	apiServerPort = 6443
	etcdAddress   = "127.0.0.1:2379"
)

// localControlPlane runs its programs on the gateway.
type localControlPlane struct {
	gateway *Host
	client  kubernetes.Interface
	// forKubelet runs Kubernetes' controller manager and scheduler, in place of
	// the EndpointSlice controller alone.
	forKubelet bool
	helpers    []Log

	mu        sync.Mutex
	apiServer *Process
}

func (l *localControlPlane) start(ctx context.Context, kubeconfig string) error {
	if err := l.startEtcd(ctx, kubeconfig); err != nil {
		return err
	}
	if err := l.startAPIServer(ctx); err != nil || !l.forKubelet {
		return err
	}
	common := []string{"--kubeconfig=" + kubeconfig, "--leader-elect=false", "--secure-port=0"}
	for _, command := range []Command{
		{Path: "kube-controller-manager", Args: append(common, "--root-ca-file="+servingCertFile)},
		{Path: "kube-scheduler", Args: common},
	} {
		process, err := l.gateway.Start(command)
		if err != nil {
			return err
		}
		l.helpers = append(l.helpers, process)
	}
	return nil
}

func (l *localControlPlane) startEtcd(ctx context.Context, kubeconfig string) error {
	args := []string{"-data-dir=" + stateDir + "/etcd", "-etcd-address=" + etcdAddress}
	if !l.forKubelet {
		args = append(args, "-kubeconfig="+kubeconfig)
	}
	etcd, err := l.gateway.Start(Command{Path: "control-plane", Args: args})
	if err != nil {
		return err
	}
	l.helpers = append(l.helpers, etcd)
	return etcd.Await(ctx, func(ctx context.Context) error {
		conn, err := l.gateway.Dial(ctx, "tcp", etcdAddress)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

func (l *localControlPlane) startAPIServer(ctx context.Context, flags ...string) error {
	apiServer, err := l.launchAPIServer(flags)
	if err != nil {
		return err
	}
	return apiServer.Await(ctx, func(ctx context.Context) error {
		if err := l.client.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		// It exists once the default Namespace and the Service ranges do.
		_, err := l.client.CoreV1().Services(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
		return err
	})
}

func (l *localControlPlane) launchAPIServer(flags []string) (*Process, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.apiServer != nil {
		select {
		case <-l.apiServer.Done():
		default:
			return nil, errAPIServerRunning
		}
	}
	args := []string{
		"--etcd-servers=http://" + etcdAddress,
		"--bind-address=::",
		fmt.Sprintf("--secure-port=%d", apiServerPort),
		"--advertise-address=" + l.gateway.IPv4().String(),
		"--tls-cert-file=" + servingCertFile,
		"--tls-private-key-file=" + servingKeyFile,
		"--token-auth-file=" + tokenFile,
		"--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + signingKeyFile,
		"--service-account-signing-key-file=" + signingKeyFile,
		"--service-cluster-ip-range=" + serviceCIDRs,
		"--enable-priority-and-fairness=false",
		"--allow-privileged",
		"--kubelet-preferred-address-types=InternalIP",
	}
	if !l.forKubelet {
		// No controller makes default ServiceAccounts, or lifts taints.
		args = append(args, "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition", "--endpoint-reconciler-type=none")
	}
	apiServer, err := l.gateway.Start(Command{Path: "kube-apiserver", Args: append(args, flags...)})
	if err != nil {
		return nil, err
	}
	l.apiServer = apiServer
	return apiServer, nil
}

func (l *localControlPlane) stopAPIServer() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.apiServer.Kill()
}

func (l *localControlPlane) logs() []Log {
	l.mu.Lock()
	defer l.mu.Unlock()
	return append([]Log{l.apiServer}, l.helpers...)
}

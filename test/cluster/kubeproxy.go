package cluster

import (
	"context"
	"fmt"
	"strings"
)

const (
	// OurKubeProxy is ./cmd/kube-proxy, as hack/lib.sh names it on PATH.
	OurKubeProxy = "kube-proxy"
	// KubeProxyMetricsAddress is kube-proxy's default, for [Host.Metrics].
	KubeProxyMetricsAddress = "127.0.0.1:10249"
)

// StockKubeProxy is Kubernetes' own, built from the same dependency. A suite may
// name another release's here, before it starts any.
var StockKubeProxy = "kube-proxy-stock"

// KubeProxy describes a kube-proxy to run on a node.
type KubeProxy struct {
	// Binary is [OurKubeProxy], [StockKubeProxy] or the path of another.
	Binary string
	// Mode, unless empty, is the value of --proxy-mode.
	Mode string
	// Args follow the node's own flags, and so override them. No feature gate
	// is on unless it is here. kube-proxy ignores most flags beside --config,
	// so a config file must itself set conntrack.maxPerCore to 0 and
	// clientConnection.kubeconfig to [Node.Kubeconfig].
	Args []string
	// Env, MaxFiles and PipeLog are as in [Command].
	Env      []string
	MaxFiles int
	PipeLog  bool
}

// KubeProxyCommand returns the command that [Node.StartKubeProxy] runs. Pass it
// to [Host.Start] for a run that is not expected to sync, such as --cleanup.
func (n *Node) KubeProxyCommand(k KubeProxy) Command {
	args := []string{
		"--kubeconfig=" + n.Kubeconfig,
		"--hostname-override=" + n.Name,
		"--cluster-cidr=" + strings.Join(asStrings(podNetwork.in(n.Stack)), ","),
		// The default would write a machine-wide setting.
		"--conntrack-max-per-core=0",
	}
	if k.Mode != "" {
		args = append(args, "--proxy-mode="+k.Mode)
	}
	return Command{Path: k.Binary, Args: append(args, k.Args...), Env: k.Env, MaxFiles: k.MaxFiles, PipeLog: k.PipeLog}
}

// StartKubeProxy starts a kube-proxy, and waits until its metrics, at
// [KubeProxyMetricsAddress], show a rules sync in each of the node's families.
func (n *Node) StartKubeProxy(ctx context.Context, k KubeProxy) (*Process, error) {
	p, err := n.Start(n.KubeProxyCommand(k))
	if err != nil {
		return nil, err
	}
	if err := p.Await(ctx, n.rulesSynced); err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

func (n *Node) rulesSynced(ctx context.Context) error {
	metrics, err := n.Metrics(ctx, KubeProxyMetricsAddress)
	if err != nil {
		return err
	}
	for _, ip := range n.IPs {
		family := "IPv6"
		if ip.Is4() {
			family = "IPv4"
		}
		if metrics.Sum("kubeproxy_sync_proxy_rules_last_timestamp_seconds", "ip_family="+family) == 0 {
			return fmt.Errorf("no %s rules sync has succeeded", family)
		}
	}
	return nil
}

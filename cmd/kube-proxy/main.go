//go:build linux

// Command kube-proxy is Kubernetes' kube-proxy with the feature gate
// LocalhostNodePortUserspaceProxy.
package main

import (
	"os"

	"k8s.io/component-base/cli"
	// These register the JSON log format and metrics that stock kube-proxy has.
	_ "k8s.io/component-base/logs/json/register"
	_ "k8s.io/component-base/metrics/prometheus/clientgo"
	_ "k8s.io/component-base/metrics/prometheus/version"

	"github.com/localhostproxy/localhostproxy/internal/kubeproxy"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
)

func main() {
	status := cli.Run(kubeproxy.NewCommand(os.Args[1:]))
	localhosthook.FlushLog()
	os.Exit(status)
}

//go:build linux

// Command localhost-nodeport-proxy serves NodePorts on a node's loopback
// addresses, beside any kube-proxy.
package main

import (
	"fmt"
	"os"

	"k8s.io/component-base/cli"
	// This registers the JSON log format.
	_ "k8s.io/component-base/logs/json/register"

	"github.com/localhostproxy/localhostproxy/internal/addon"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
)

func main() {
	err := cli.RunNoErrOutput(addon.NewCommand())
	localhosthook.FlushLog()
	if err != nil {
		// The kubelet quotes a probe's output, so it should be a plain sentence.
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

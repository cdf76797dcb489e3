//go:build linux

// Command localhost-nodeport-proxy serves NodePorts on a node's loopback
// addresses, beside any kube-proxy.
package main

import (
	"os"

	"k8s.io/component-base/cli"

	"github.com/localhostproxy/localhostproxy/internal/addon"
)

func main() {
	os.Exit(cli.Run(addon.NewCommand()))
}

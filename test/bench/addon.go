package main

import (
	"context"
	"os"
	"path/filepath"
	"slices"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const addonName = "localhost-nodeport-proxy"

// addonProcess is an add-on that runs with the administrator's credentials.
type addonProcess struct {
	*cluster.Process
	// socket is the flag that names its probe socket.
	socket string
}

// startAddon returns once the add-on is ready.
func startAddon(ctx context.Context, c *cluster.Cluster, node *cluster.Node, args ...string) (*addonProcess, error) {
	dir, err := os.MkdirTemp("", "addon")
	if err != nil {
		return nil, err
	}
	a := &addonProcess{socket: "--probe-socket=" + filepath.Join(dir, "socket")}
	a.Process, err = node.Start(cluster.Command{
		Path: addonName, Args: slices.Concat([]string{"--kubeconfig=" + c.Kubeconfig, "--hostname-override=" + node.Name, a.socket}, args),
	})
	if err != nil {
		return nil, err
	}
	_, err = node.Run(ctx, addonName, a.socket, "--probe=started")
	return a, err
}

const handoverSecret = "{apiVersion: v1, kind: Secret, metadata: {name: handover}}"

// handoverFlags are for an add-on that cuts whatever it cannot hand over. They need handoverSecret.
var handoverFlags = []string{"--handover-secret=default/handover", "--drain-timeout=1ms"}

// startOwnAddon starts the add-on that relays for a rig, or its successor.
func (r *rig) startOwnAddon(ctx context.Context) (err error) {
	if err := r.cluster.Apply(ctx, []byte(handoverSecret)); err != nil {
		return err
	}
	r.addonProcess, err = startAddon(ctx, r.cluster, r.node, handoverFlags...)
	return err
}

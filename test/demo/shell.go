package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const welcome = `
You are inside node-a of a throwaway cluster, which ends when you exit.

  curl 127.0.0.1:%[1]d '[::1]:%[1]d'       reach pod web through loopback
  kubectl get nodes,pods,services -o wide
  kubectl run two --image=any -l app=web   add a pod to the Service
  kubectl apply -f FILE                    try a Service of your own
  ip netns exec node-b COMMAND             run something in another node or a pod
  less $KUBE_PROXY_LOG                     read this node's kube-proxy log

There is no kubelet, so no image runs and a Deployment makes no pods. Every Pod
that you create answers HTTP on its TCP container ports, or else on %[2]d.

`

const webPod = `
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec: {containers: [{name: web, image: any}]}
`

// openShell runs bash inside one of two nodes that have the gate on.
func openShell(ctx context.Context, c *cluster.Cluster, mode string) error {
	gates := gate + "=true"
	a, proxy, err := addProxiedNode(ctx, c, "node-a", mode, gates)
	if err != nil {
		return err
	}
	b, _, err := addProxiedNode(ctx, c, "node-b", mode, gates)
	if err != nil {
		return err
	}
	go newPodRunner(c, b, a).run(ctx)
	if err := c.Apply(ctx, []byte(webPod)); err != nil {
		return err
	}
	if err := awaitWeb(ctx, a, proxy); err != nil {
		return err
	}

	bash := exec.Command("bash", "--norc")
	bash.Stdin, bash.Stdout, bash.Stderr = os.Stdin, os.Stdout, os.Stderr
	bash.Env = append(os.Environ(),
		"KUBECONFIG="+c.Kubeconfig,
		"KUBE_PROXY_LOG="+proxy.LogFile(),
		// Nothing is left in the user's home.
		"KUBECACHEDIR="+filepath.Join(os.TempDir(), "kubectl"),
		"HISTFILE=",
		`PS1=node-a:\W\$ `)
	fmt.Printf(welcome, nodePort, podPort)
	// Ctrl-C is now the shell's.
	signal.Notify(make(chan os.Signal, 1), os.Interrupt)
	err = a.Do(bash.Run)
	if _, ran := errors.AsType[*exec.ExitError](err); ran {
		return nil // That was the status of the user's last command.
	}
	return err
}

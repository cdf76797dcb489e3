package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// podRunner stands in for the scheduler and the kubelets: each Pod object
// becomes a host that answers with its name.
type podRunner struct {
	cluster *cluster.Cluster
	nodes   []*cluster.Node
	// started holds what to close for each Pod, those that failed included, so
	// that a failure is reported once.
	started map[types.UID][]io.Closer
}

func newPodRunner(c *cluster.Cluster, nodes ...*cluster.Node) *podRunner {
	return &podRunner{cluster: c, nodes: nodes, started: map[types.UID][]io.Closer{}}
}

func (r *podRunner) run(ctx context.Context) {
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if err := r.sync(ctx); err != nil {
			fmt.Fprintln(os.Stderr, "\nerror:", err)
		}
	}, 200*time.Millisecond)
}

func (r *podRunner) sync(ctx context.Context) error {
	list, err := r.cluster.Client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	wanted := slices.DeleteFunc(list.Items, func(p v1.Pod) bool { return p.DeletionTimestamp != nil })
	var errs []error
	// Close first: a new Pod may have an old one's name.
	for uid, closers := range r.started {
		if !slices.ContainsFunc(wanted, func(p v1.Pod) bool { return p.UID == uid }) {
			for _, closer := range closers {
				errs = append(errs, closer.Close())
			}
			delete(r.started, uid)
		}
	}
	for _, object := range wanted {
		if _, ok := r.started[object.UID]; !ok {
			if r.started[object.UID], err = r.start(ctx, &object); err != nil {
				errs = append(errs, fmt.Errorf("cannot start Pod %s/%s: %w", object.Namespace, object.Name, err))
			}
		}
	}
	return errors.Join(errs...)
}

func (r *podRunner) start(ctx context.Context, object *v1.Pod) ([]io.Closer, error) {
	node, err := r.schedule(ctx, object)
	if err != nil {
		return nil, err
	}
	hostName := object.Name
	if object.Namespace != metav1.NamespaceDefault {
		hostName += "." + object.Namespace
	}
	pod, err := node.AddPod(ctx, cluster.PodConfig{Name: hostName})
	if err != nil {
		return nil, err
	}
	closers := []io.Closer{pod}
	for _, port := range tcpPorts(object) {
		server, err := serveGreeting(pod, object.Name, port)
		if err != nil {
			return closers, err
		}
		closers = append(closers, server)
	}
	return closers, pod.Adopt(ctx, object)
}

// schedule returns the node that a Pod names, or binds it to the next in turn.
func (r *podRunner) schedule(ctx context.Context, object *v1.Pod) (*cluster.Node, error) {
	if name := object.Spec.NodeName; name != "" {
		i := slices.IndexFunc(r.nodes, func(n *cluster.Node) bool { return n.Name == name })
		if i < 0 {
			return nil, fmt.Errorf("there is no node %q", name)
		}
		return r.nodes[i], nil
	}
	node := r.nodes[len(r.started)%len(r.nodes)]
	return node, r.cluster.Client.CoreV1().Pods(object.Namespace).Bind(ctx, &v1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: object.Name},
		Target:     v1.ObjectReference{Kind: "Node", Name: node.Name},
	}, metav1.CreateOptions{})
}

func tcpPorts(object *v1.Pod) []int32 {
	var ports []int32
	for _, container := range object.Spec.Containers {
		for _, port := range container.Ports {
			if port.Protocol == v1.ProtocolTCP && !slices.Contains(ports, port.ContainerPort) {
				ports = append(ports, port.ContainerPort)
			}
		}
	}
	if len(ports) == 0 {
		return []int32{podPort}
	}
	return ports
}

package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/vishvananda/netlink"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"
)

// PodConfig describes a pod to add.
type PodConfig struct {
	// Name must differ from that of every open host.
	Name string
	// Labels, unless nil, gives the pod a running Pod object, which Services
	// can select. Without one, list the pod's IPs in an EndpointSlice.
	Labels map[string]string

	// The rest describes the Pod object.

	// Namespace must exist. It is "default" if empty.
	Namespace string
	// Ports gives names to ports, for a Service's targetPort.
	Ports []v1.ContainerPort
	// Unready makes the pod start unready.
	Unready bool
}

// Pod is a [Host] behind a node, with the node's families. It runs nothing
// until the caller listens or starts a program in it.
type Pod struct {
	*Host
	Node *Node

	api          corev1.PodInterface
	objectName   string
	deleteObject func() error
}

// AddPod adds a pod with addresses that no pod has had before. A node has
// addresses for 253.
func (n *Node) AddPod(ctx context.Context, config PodConfig) (*Pod, error) {
	n.podsMu.Lock()
	defer n.podsMu.Unlock()
	number := firstHost + 1 + len(n.pods)
	if number > maxPods {
		return nil, fmt.Errorf("pod %s: node %s has used all its pod addresses", config.Name, n.Name)
	}
	h, err := newHost(config.Name, n.Stack, n.podRanges.hosts(n.Stack, number))
	if err != nil {
		return nil, err
	}
	p := &Pod{
		Host:         h,
		Node:         n,
		api:          n.cluster.Client.CoreV1().Pods(cmp.Or(config.Namespace, metav1.NamespaceDefault)),
		objectName:   config.Name,
		deleteObject: func() error { return nil },
	}
	n.pods = append(n.pods, p)
	err = p.connect(ctx)
	if err == nil && config.Labels != nil {
		err = p.register(ctx, config)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("adding pod %s: %w", p.Name, err), p.Close())
	}
	return p, nil
}

// connect routes the pod through its node, as a point-to-point CNI plugin does.
func (p *Pod) connect(ctx context.Context) error {
	routers := p.Node.podRanges.hosts(p.Stack, firstHost)
	err := p.Node.Do(func() error {
		link, err := plug(ctx, p.Host, 0)
		if err != nil {
			return err
		}
		p.unplug = func() error { return p.Node.Do(func() error { return netlink.LinkDel(link) }) }
		var errs []error
		for i, router := range routers {
			errs = append(errs, addPointToPoint(link, router, p.IPs[i]))
		}
		return errors.Join(errs...)
	})
	if err != nil {
		return err
	}
	return p.Do(func() error {
		link, err := netlink.LinkByName(uplink)
		if err != nil {
			return err
		}
		var errs []error
		for i, router := range routers {
			errs = append(errs, addPointToPoint(link, p.IPs[i], router), netlink.RouteAdd(route(everywhere.in(p.Stack)[i], router)))
		}
		return errors.Join(errs...)
	})
}

func (p *Pod) register(ctx context.Context, config PodConfig) error {
	object, err := p.api.Create(ctx, &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: p.Name, Labels: config.Labels},
		Spec: v1.PodSpec{
			NodeName:   p.Node.Name,
			Containers: []v1.Container{{Name: "main", Image: "none", Ports: config.Ports}},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	return p.reportRunning(ctx, object, !config.Unready)
}

// Adopt makes a pod that was added without labels stand for a Pod object that
// someone else created and bound to its node. Call it before sharing the pod.
func (p *Pod) Adopt(ctx context.Context, object *v1.Pod) error {
	p.api, p.objectName = p.Node.cluster.Client.CoreV1().Pods(object.Namespace), object.Name
	return p.reportRunning(ctx, object.DeepCopy(), true)
}

// reportRunning does the kubelet's part.
func (p *Pod) reportRunning(ctx context.Context, object *v1.Pod, ready bool) error {
	// Only once: by a second Close, the name may be another pod's.
	p.deleteObject = sync.OnceValue(func() error {
		return ignoreNotFound(p.api.Delete(context.Background(), p.objectName, *metav1.NewDeleteOptions(0)))
	})
	// The status is ours alone, so no other change can conflict with it.
	object.ResourceVersion = ""
	object.Status.Phase = v1.PodRunning
	object.Status.Conditions = []v1.PodCondition{{Type: v1.PodReady, Status: conditionStatus(ready)}}
	object.Status.PodIP = p.IPs[0].String()
	for _, ip := range p.IPs {
		object.Status.PodIPs = append(object.Status.PodIPs, v1.PodIP{IP: ip.String()})
	}
	for _, container := range object.Spec.Containers {
		object.Status.ContainerStatuses = append(object.Status.ContainerStatuses, v1.ContainerStatus{
			Name: container.Name, Ready: ready, State: v1.ContainerState{Running: &v1.ContainerStateRunning{}},
		})
	}
	_, err := p.api.UpdateStatus(ctx, object, metav1.UpdateOptions{})
	return err
}

func conditionStatus(holds bool) v1.ConditionStatus {
	if holds {
		return v1.ConditionTrue
	}
	return v1.ConditionFalse
}

// SetReady sets the Ready condition of the Pod object.
func (p *Pod) SetReady(ctx context.Context, ready bool) error {
	patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":%q,"status":%q}]}}`, v1.PodReady, conditionStatus(ready))
	_, err := p.api.Patch(ctx, p.objectName, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "status")
	return err
}

// Terminate begins the Pod object's graceful deletion. The pod stays
// terminating, and reachable, until it is closed.
func (p *Pod) Terminate(ctx context.Context) error {
	return p.api.Delete(ctx, p.objectName, *metav1.NewDeleteOptions(3600))
}

// Close deletes the Pod object, if there is one, and closes the host.
func (p *Pod) Close() error {
	return errors.Join(p.deleteObject(), p.Host.Close())
}

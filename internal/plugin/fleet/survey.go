package fleet

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/internal/status"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	// AnswerTimeout is the usual time for one pod's answer.
	AnswerTimeout = 15 * time.Second
	// nodesAtOnce bounds the streams through the API server.
	nodesAtOnce = 100
	// checkTime is how long a pod's self-check may take to find a fault.
	checkTime   = 30 * time.Second
	askInterval = 2 * time.Second
)

// Question is what a survey asks.
type Question struct {
	// Ports, if there are any, are all that counts, and each must serve.
	Ports []uint16
	// AllowKubeProxy passes ports that are taken or intercepted.
	AllowKubeProxy bool
	Timeout        time.Duration
}

// Survey is the result. Its JSON is an interface: fields may only be added.
type Survey struct {
	Healthy bool   `json:"healthy"`
	Nodes   []Node `json:"nodes"`
}

// Node is one node's result.
type Node struct {
	Name    string `json:"name"`
	Healthy bool   `json:"healthy"`
	// Problem says why it is not.
	Problem string `json:"problem,omitempty"`
	// Pod is the one that gave Status.
	Pod string `json:"pod,omitempty"`
	// Status is the pod's own JSON, whole.
	Status json.RawMessage `json:"status,omitempty"`
	// Rollout says why a newer pod has not taken over.
	Rollout string `json:"rollout,omitempty"`

	// report has the ports that were asked for, and faults those that fail the node.
	report status.Report
	faults []status.Port
}

// Survey asks some of a view's nodes, in parallel.
func (c *Cluster) Survey(ctx context.Context, view *View, nodes []v1.Node, q Question) Survey {
	results := make([]Node, len(nodes))
	var group errgroup.Group
	group.SetLimit(nodesAtOnce)
	for i, node := range nodes {
		group.Go(func() error {
			results[i] = c.surveyNode(ctx, view, node, q)
			results[i].Name = node.Name
			results[i].Healthy = results[i].Problem == ""
			return nil
		})
	}
	_ = group.Wait()
	return Survey{Nodes: results, Healthy: !slices.ContainsFunc(results, func(n Node) bool { return !n.Healthy })}
}

// surveyNode is content with one good pod. In a rollout the oldest holds the ports until it
// goes, so if none is good, the oldest that answers has the cause.
func (c *Cluster) surveyNode(ctx context.Context, view *View, node v1.Node, q Question) Node {
	pods := view.Pods[node.Name]
	if Silent(node) {
		return Node{Problem: "its kubelet has stopped reporting"}
	}
	if len(pods) == 0 {
		return Node{Problem: view.WhyNoPod(node)}
	}
	var result Node
	for i, pod := range pods {
		answer := c.surveyPod(ctx, view, pod, q)
		if answer.Problem == "" {
			if newest := pods[len(pods)-1]; newest.UID != pod.UID && !Ready(newest) {
				answer.Rollout = view.WhyNotReady(newest)
			}
			return answer
		}
		if i == 0 || result.Status == nil || result.report.Draining {
			result = answer
		}
	}
	return result
}

func (c *Cluster) surveyPod(ctx context.Context, view *View, pod v1.Pod, q Question) Node {
	running := slices.ContainsFunc(pod.Status.ContainerStatuses, func(s v1.ContainerStatus) bool {
		return s.Name == proxyContainer(pod).Name && s.State.Running != nil
	})
	if !running {
		return Node{Problem: view.WhyNotReady(pod)}
	}
	// A new pod's ports count as serving until they have been checked.
	deadline := time.Now().Add(checkTime)
	for {
		n := c.judgePod(ctx, pod, q)
		if n.Problem != "" || !n.report.Checking || q.AllowKubeProxy || time.Now().After(deadline) {
			return n
		}
		time.Sleep(askInterval)
	}
}

func (c *Cluster) judgePod(ctx context.Context, pod v1.Pod, q Question) Node {
	n := Node{Pod: pod.Name}
	answer, err := c.ask(ctx, pod, q.Timeout)
	if err == nil {
		err = json.Unmarshal(answer, &n.report)
	}
	if err != nil {
		return Node{Problem: withDetail("asking pod "+pod.Name, err.Error())}
	}
	n.Status = answer
	if len(q.Ports) > 0 {
		n.report.Ports = slices.DeleteFunc(n.report.Ports, func(p status.Port) bool { return !slices.Contains(q.Ports, p.Address.Port()) })
	}
	n.faults = slices.DeleteFunc(slices.Clone(n.report.Ports), q.passes)
	n.Problem = q.problem(n)
	return n
}

func (q Question) passes(port status.Port) bool {
	switch port.State {
	case localhostproxy.Serving, localhostproxy.ProtocolDisabled, localhostproxy.ProtocolUnsupported:
		return true
	case localhostproxy.NoEndpoints, localhostproxy.EndpointsFailing:
		// That is the Service's trouble, and not the node's.
		return len(q.Ports) == 0
	case localhostproxy.BindFailed, status.Intercepted:
		return q.AllowKubeProxy
	}
	return false
}

func (q Question) problem(n Node) string {
	switch {
	case !n.report.Synced:
		return withDetail("the add-on has not synced", n.report.Cause)
	case n.report.Draining:
		return "the add-on is shutting down"
	case len(n.faults) > 0:
		return fmt.Sprintf("ports with a fault: %d of %d", len(n.faults), len(n.report.Ports))
	}
	for _, number := range q.Ports {
		serves := func(p status.Port) bool { return p.Address.Port() == number && p.State == localhostproxy.Serving }
		if !slices.ContainsFunc(n.report.Ports, serves) {
			return fmt.Sprintf("port %d is not served: no Service has it, or its protocol is off", number)
		}
	}
	return ""
}

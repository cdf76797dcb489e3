package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
)

// View is what the API server knows of the add-on at one time.
type View struct {
	Nodes      []v1.Node
	DaemonSets []appsv1.DaemonSet
	// Pods are by node, the oldest first.
	Pods map[string][]v1.Pod

	// warnings has the last one for each object.
	warnings map[types.UID]string
}

// Look takes a label selector for the nodes.
func (c *Cluster) Look(ctx context.Context, selector string) (*View, error) {
	daemonSets, err := c.Client.AppsV1().DaemonSets(c.Namespace).List(ctx, Ours)
	if err != nil {
		return nil, err
	}
	nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: selector})
	if err != nil {
		return nil, err
	}
	pods, err := c.Client.CoreV1().Pods(c.Namespace).List(ctx, Ours)
	if err != nil {
		return nil, err
	}
	v := &View{Nodes: nodes.Items, DaemonSets: daemonSets.Items, Pods: map[string][]v1.Pod{}, warnings: map[types.UID]string{}}
	slices.SortFunc(pods.Items, func(a, b v1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	for _, pod := range pods.Items {
		v.Pods[nodeOf(pod)] = append(v.Pods[nodeOf(pod)], pod)
	}
	// Events only add detail, so the right to list them is not needed.
	if events, err := c.Client.CoreV1().Events(c.Namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=Warning"}); err == nil {
		slices.SortFunc(events.Items, func(a, b v1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
		for _, event := range events.Items {
			v.warnings[event.InvolvedObject.UID] = event.Message
		}
	}
	return v, nil
}

// nodeOf also knows the node of a DaemonSet's pod that has not been scheduled.
func nodeOf(pod v1.Pod) string {
	if affinity := pod.Spec.Affinity; pod.Spec.NodeName == "" && affinity != nil && affinity.NodeAffinity != nil {
		required := cmp.Or(affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution, &v1.NodeSelector{})
		for _, term := range required.NodeSelectorTerms {
			for _, field := range term.MatchFields {
				return strings.Join(field.Values, ",")
			}
		}
	}
	return pod.Spec.NodeName
}

// Selected returns the nodes to which a DaemonSet gives such a pod.
func (v *View) Selected(pod v1.PodSpec) []v1.Node {
	return slices.DeleteFunc(slices.Clone(v.Nodes), func(node v1.Node) bool { return !selects(pod, node) })
}

func selects(pod v1.PodSpec, node v1.Node) bool {
	matches, _ := nodeaffinity.NewRequiredNodeAffinity(pod.NodeSelector, pod.Affinity).Match(&node)
	_, repelled := corev1.FindMatchingUntoleratedTaint(logr.Discard(), node.Spec.Taints, pod.Tolerations, func(taint *v1.Taint) bool {
		// A DaemonSet tolerates the taints of a node's conditions by itself.
		return taint.Effect != v1.TaintEffectPreferNoSchedule && !strings.HasPrefix(taint.Key, "node.kubernetes.io/")
	}, true)
	return matches && !repelled
}

// Silent reports whether a node's kubelet has stopped reporting. One that is only
// not ready may be waiting for the add-on.
func Silent(node v1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool {
		return c.Type == v1.NodeReady && c.Status == v1.ConditionUnknown
	})
}

// Ready is false of a pod that is being deleted.
func Ready(pod v1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
	})
}

// WhyNoPod is for a node that has none.
func (v *View) WhyNoPod(node v1.Node) string {
	if len(v.DaemonSets) == 0 {
		return "the add-on is not installed"
	}
	for _, daemonSet := range v.DaemonSets {
		if selects(daemonSet.Spec.Template.Spec, node) {
			return withDetail("it has no pod of the add-on yet", v.warnings[daemonSet.UID])
		}
	}
	return fmt.Sprintf("no DaemonSet of the add-on selects it. Install again with an archive that has %s, and with a nodeSelector, affinity and tolerations that fit it",
		Line(node.Labels[v1.LabelArchStable]))
}

// WhyNotReady is for a pod that is not.
func (v *View) WhyNotReady(pod v1.Pod) string {
	if pod.DeletionTimestamp != nil {
		return "pod " + pod.Name + " is being deleted"
	}
	for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if container.Ready {
			continue
		}
		if ended := cmp.Or(container.State.Terminated, container.LastTerminationState.Terminated); ended != nil && ended.ExitCode != 0 {
			// The message is the end of its log.
			lines := strings.Split(strings.TrimSpace(ended.Message), "\n")
			return withDetail(fmt.Sprintf("in pod %s, %s exited with %d", pod.Name, container.Name, ended.ExitCode), lines[len(lines)-1])
		}
		if waiting := container.State.Waiting; waiting != nil && waiting.Message != "" {
			return withDetail("pod "+pod.Name+" is in "+Line(waiting.Reason), waiting.Message)
		}
	}
	return withDetail("pod "+pod.Name+" is starting", v.warnings[pod.UID])
}

func withDetail(text, detail string) string {
	if detail == "" {
		return text
	}
	return text + ": " + Line(detail)
}

// Line makes one line of text from the cluster, on which a terminal does not act.
func Line(text string) string {
	return strings.Join(strings.FieldsFunc(text, func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) }), " ")
}

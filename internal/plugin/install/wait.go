package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

const (
	pollInterval = 500 * time.Millisecond
	// pollPerNode slows the polls in a large cluster, since each lists its nodes.
	pollPerNode = 10 * time.Millisecond
	// settling is how long a ready pod may take to bind the ports that another has released.
	settling = 5 * time.Second
	// imageReport is how long a node may take to report an image. A kubelet lists them
	// every 30 s, and posts the list within 10 s more.
	imageReport = time.Minute
)

// backlog is what a wait still waits for.
type backlog struct {
	// size is 0 once there is nothing, and falls with progress.
	size int
	text string
	// fix follows the text when the wait gives up.
	fix string
}

// await tells of each change, and gives up when the backlog has not shrunk for long. It
// outlasts errors, since an API server may restart during a rollout.
func (in *Installer) await(ctx context.Context, measure func(*fleet.View) (backlog, error)) error {
	last, interval, deadline := backlog{size: math.MaxInt}, pollInterval, time.Now().Add(in.patience)
	for {
		var now backlog
		view, err := in.Look(ctx, "")
		if err == nil {
			interval = pollInterval + time.Duration(len(view.Nodes))*pollPerNode
			now, err = measure(view)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err != nil {
			now = backlog{size: last.size, text: "Waiting: " + fleet.Line(err.Error())}
		}
		if now.text != last.text && now.text != "" {
			in.say("%s", now.text)
		}
		if now.size == 0 {
			return nil
		}
		if now.size < last.size {
			deadline = time.Now().Add(in.patience)
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("no progress in %s. %s%s", in.patience, cmp.Or(now.text, "The DaemonSet controller does not react."), now.fix)
		}
		last = now
		select {
		case <-ctx.Done():
		case <-time.After(interval):
		}
	}
}

// awaitImageLists returns a pod's nodes once no base image is missing for want of a list.
// A kubelet can be set to report none, so when the time is up it returns them as they are.
func (in *Installer) awaitImageLists(ctx context.Context, pod v1.PodSpec) ([]v1.Node, error) {
	var nodes []v1.Node
	deadline := time.Now().Add(min(imageReport, in.patience))
	err := in.await(ctx, func(view *fleet.View) (backlog, error) {
		nodes = view.Selected(pod)
		if !preflight.NeedsImageList(nodes) || time.Now().After(deadline) {
			return backlog{}, nil
		}
		return backlog{size: 1, text: "Waiting for the nodes to report their images, which takes a new node up to a minute"}, nil
	})
	return nodes, err
}

// awaitRollout waits until each of a DaemonSet's nodes has one pod of it, which is current
// and ready. It passes over silent nodes, which the last survey names.
func (in *Installer) awaitRollout(ctx context.Context, name string) error {
	return in.await(ctx, func(view *fleet.View) (backlog, error) {
		i := slices.IndexFunc(view.DaemonSets, func(d appsv1.DaemonSet) bool { return d.Name == name })
		if i < 0 {
			return backlog{}, errors.New("the DaemonSet " + name + " is gone")
		}
		daemonSet := &view.DaemonSets[i]
		revisions, err := in.revisions(ctx, daemonSet)
		if err != nil {
			return backlog{}, err
		}
		if daemonSet.Status.ObservedGeneration < daemonSet.Generation || len(revisions) == 0 {
			return backlog{size: math.MaxInt}, nil
		}
		return rolloutBacklog(view, daemonSet, revisions[0].Labels[appsv1.DefaultDaemonSetUniqueLabelKey]), nil
	})
}

func rolloutBacklog(view *fleet.View, daemonSet *appsv1.DaemonSet, revision string) backlog {
	onDelete := daemonSet.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType
	nodes := slices.DeleteFunc(view.Selected(daemonSet.Spec.Template.Spec), fleet.Silent)
	waiting, detail := 0, ""
	for _, node := range nodes {
		pods := slices.DeleteFunc(slices.Clone(view.Pods[node.Name]), func(pod v1.Pod) bool { return !metav1.IsControlledBy(&pod, daemonSet) })
		current := slices.IndexFunc(pods, func(pod v1.Pod) bool {
			return pod.DeletionTimestamp == nil && (onDelete || pod.Labels[appsv1.DefaultDaemonSetUniqueLabelKey] == revision)
		})
		why := ""
		switch {
		case len(pods) == 0:
			why = view.WhyNoPod(node)
		case current < 0:
			// It waits for its turn.
		case !fleet.Ready(pods[current]):
			why = view.WhyNotReady(pods[current])
		case len(pods) > 1:
			why = "the old pod is handing over"
		default:
			continue
		}
		waiting++
		if detail == "" && why != "" {
			detail = "; " + node.Name + ": " + why
		}
	}
	text := fmt.Sprintf("%s: %d of %d nodes ready%s", daemonSet.Name, len(nodes)-waiting, len(nodes), detail)
	if onDelete {
		text += "; with OnDelete, an old pod stays until you delete it"
	}
	return backlog{size: waiting, text: text}
}

// awaitDepartures waits for the pods that are being deleted, or whose DaemonSet is gone.
func (in *Installer) awaitDepartures(ctx context.Context) error {
	return in.await(ctx, func(view *fleet.View) (backlog, error) {
		var leaving []v1.Pod
		for _, node := range slices.DeleteFunc(view.Nodes, fleet.Silent) {
			for _, pod := range view.Pods[node.Name] {
				kept := slices.ContainsFunc(view.DaemonSets, func(d appsv1.DaemonSet) bool { return metav1.IsControlledBy(&pod, &d) })
				if pod.DeletionTimestamp != nil || !kept && metav1.GetControllerOf(&pod) != nil {
					leaving = append(leaving, pod)
				}
			}
		}
		if len(leaving) == 0 {
			return backlog{}, nil
		}
		pod := leaving[0]
		return backlog{
			size: len(leaving),
			text: fmt.Sprint("Waiting for old pods to end: ", len(leaving)),
			fix:  fmt.Sprintf("\nIf the node %s cannot end its pod, run: kubectl -n %s delete pod --force %s", pod.Spec.NodeName, pod.Namespace, pod.Name),
		}, nil
	})
}

// awaitServing asks the pods themselves, since one that is ready may have no port.
func (in *Installer) awaitServing(ctx context.Context, p *plan, allowKubeProxy bool) (fleet.Survey, error) {
	question := fleet.Question{AllowKubeProxy: allowKubeProxy, Timeout: fleet.AnswerTimeout}
	deadline := time.Now().Add(settling)
	for first := true; ; first = false {
		view, err := in.Look(ctx, "")
		if err != nil {
			return fleet.Survey{}, err
		}
		nodes := view.Selected(p.pod)
		if len(nodes) == 0 {
			in.say("Warning: no node fits the values nodeSelector, affinity and tolerations yet.")
		}
		survey := in.Survey(ctx, view, nodes, question)
		if survey.Healthy || !first && time.Now().After(deadline) {
			return survey, nil
		}
		time.Sleep(time.Second)
	}
}

package install

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/util/retry"

	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

const (
	fieldManager        = "kubectl-localhost-nodeport"
	restartedAnnotation = "kubectl.kubernetes.io/restartedAt"
	rbacGroup           = "rbac.authorization.k8s.io"
	monitoringGroup     = "monitoring.coreos.com"
)

// kind is one that the chart can render.
type kind struct {
	group, name string
	clusterWide bool
	// optional is set if the default values need none. The cluster may then not know the kind.
	optional bool
}

var (
	daemonSets = kind{group: "apps", name: "DaemonSet"}
	configMaps = kind{name: "ConfigMap"}
	secrets    = kind{name: "Secret"}

	// kinds are in the order of an uninstall.
	kinds = []kind{
		daemonSets,
		configMaps,
		secrets,
		{name: "ResourceQuota", optional: true},
		{group: rbacGroup, name: "RoleBinding"},
		{group: rbacGroup, name: "Role"},
		{group: rbacGroup, name: "ClusterRoleBinding", clusterWide: true},
		{group: rbacGroup, name: "ClusterRole", clusterWide: true},
		{group: monitoringGroup, name: "PodMonitor", optional: true},
		{group: monitoringGroup, name: "PrometheusRule", optional: true},
		{name: "ServiceAccount"},
	}
)

func (k kind) resource() schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: k.group, Version: "v1", Resource: strings.ToLower(k.name) + "s"}
}

func (k kind) scope(namespace string) string {
	if k.clusterWide {
		return ""
	}
	return namespace
}

func (k kind) right(namespace string, verbs ...string) preflight.Right {
	return preflight.Right{Resource: k.resource().GroupResource(), Namespace: k.scope(namespace), Verbs: verbs}
}

// list returns no content, which would be megabytes or secret.
func (in *Installer) list(ctx context.Context, k kind, selector string) ([]metav1.PartialObjectMetadata, error) {
	list, err := in.metadata.Resource(k.resource()).Namespace(k.scope(in.Namespace)).List(ctx, metav1.ListOptions{LabelSelector: selector})
	if k.optional && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err)) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return list.Items, nil
}

func (in *Installer) delete(ctx context.Context, k kind, name string) error {
	err := in.metadata.Resource(k.resource()).Namespace(k.scope(in.Namespace)).Delete(ctx, name, metav1.DeleteOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("deleting %s %s: %w", k.name, name, err)
	}
	return nil
}

// apply leaves alone what the chart does not set, such as the Secret's key.
func (in *Installer) apply(ctx context.Context, object *unstructured.Unstructured, dryRun []string) error {
	i := slices.IndexFunc(kinds, func(k kind) bool { return k.name == object.GetKind() })
	if i < 0 {
		return fmt.Errorf("the chart has a %s, which the plugin does not know", object.GetKind())
	}
	options := metav1.ApplyOptions{FieldManager: fieldManager, Force: true, DryRun: dryRun}
	_, err := in.dynamic.Resource(kinds[i].resource()).Namespace(object.GetNamespace()).Apply(ctx, object.GetName(), object, options)
	if apierrors.IsNotFound(err) && kinds[i].group == monitoringGroup {
		return fmt.Errorf("the cluster knows no %s; install the Prometheus Operator first, or turn that value off", object.GetKind())
	} else if err != nil {
		return fmt.Errorf("applying %s %s: %w", object.GetKind(), object.GetName(), err)
	}
	return nil
}

// replace makes a DaemonSet's spec the chart's. To apply it would keep what Helm or
// kubectl had set before, such as a capability.
func (in *Installer) replace(ctx context.Context, daemonSet manifest.DaemonSet, values manifest.Values, dryRun []string) error {
	valuesJSON, err := json.Marshal(values)
	if err != nil {
		return err
	}
	applied := daemonSet.Rendered.DeepCopy()
	applied.SetAnnotations(map[string]string{valuesAnnotation: string(valuesJSON)})
	appliedJSON, err := json.Marshal(applied)
	if err != nil {
		return err
	}
	// With the second, "kubectl apply" of the release's manifest removes the loader, and the values.
	annotations := map[string]string{valuesAnnotation: string(valuesJSON), v1.LastAppliedConfigAnnotation: string(appliedJSON)}

	client := in.Client.AppsV1().DaemonSets(in.Namespace)
	err = retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		next := daemonSet.DeepCopy()
		next.Annotations = annotations
		old, err := client.Get(ctx, next.Name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			_, err = client.Create(ctx, next, metav1.CreateOptions{FieldManager: fieldManager, DryRun: dryRun})
			return err
		} else if err != nil {
			return err
		}
		// Dropping it would restart the pods once more.
		if restarted, found := old.Spec.Template.Annotations[restartedAnnotation]; found {
			metav1.SetMetaDataAnnotation(&next.Spec.Template.ObjectMeta, restartedAnnotation, restarted)
		}
		old.Spec, old.Labels = next.Spec, next.Labels
		for key, value := range annotations {
			metav1.SetMetaDataAnnotation(&old.ObjectMeta, key, value)
		}
		_, err = client.Update(ctx, old, metav1.UpdateOptions{FieldManager: fieldManager, DryRun: dryRun})
		return err
	})
	if err != nil {
		return fmt.Errorf("applying DaemonSet %s: %w", daemonSet.Name, err)
	}
	return nil
}

// leftover is an object that other values, or another architecture, have left.
type leftover struct {
	kind kind
	name string
}

func (in *Installer) leftovers(ctx context.Context, p *plan) ([]leftover, error) {
	var found []leftover
	for _, k := range kinds {
		objects, err := in.list(ctx, k, manifest.Selector)
		if err != nil {
			return nil, err
		}
		for _, object := range objects {
			// With another name, it is a part, or a user's own.
			if !p.Has(k.name, object.Name) && (k == daemonSets || object.Name == manifest.Name) {
				found = append(found, leftover{k, object.Name})
			}
		}
	}
	return found, nil
}

func (in *Installer) pruneObjects(ctx context.Context, p *plan) error {
	leftovers, err := in.leftovers(ctx, p)
	if err != nil {
		return err
	}
	for _, object := range leftovers {
		in.say("Deleting %s %s", object.kind.name, object.name)
		if err := in.delete(ctx, object.kind, object.name); err != nil {
			return err
		}
	}
	return nil
}

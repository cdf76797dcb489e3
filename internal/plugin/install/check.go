package install

import (
	"context"
	"errors"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

// installRights leaves out the kinds that only some values need. Their dry run finds those.
func installRights(namespace string) []preflight.Right {
	rights := []preflight.Right{
		{Resource: schema.GroupResource{Resource: "nodes"}, Verbs: []string{"list"}},
		{Resource: schema.GroupResource{Resource: "pods"}, Namespace: namespace, Verbs: []string{"list", "create"}},
		{Resource: schema.GroupResource{Resource: "pods"}, Subresource: "exec", Namespace: namespace, Verbs: []string{"create"}},
		{Resource: schema.GroupResource{Group: "apps", Resource: "controllerrevisions"}, Namespace: namespace, Verbs: []string{"list"}},
	}
	for _, k := range kinds {
		switch {
		case k == daemonSets || k == configMaps:
			rights = append(rights, k.right(namespace, "get", "list", "create", "update", "delete"))
		case !k.optional:
			rights = append(rights, k.right(namespace, "list", "create", "patch", "delete"))
		}
	}
	return rights
}

func uninstallRights(namespace string) []preflight.Right {
	rights := []preflight.Right{
		{Resource: schema.GroupResource{Resource: "nodes"}, Verbs: []string{"list"}},
		{Resource: schema.GroupResource{Resource: "pods"}, Namespace: namespace, Verbs: []string{"list"}},
	}
	for _, k := range kinds {
		if !k.optional {
			rights = append(rights, k.right(namespace, "list", "delete"))
		}
	}
	return rights
}

// check reports all that it finds at once.
func (in *Installer) check(ctx context.Context, p *plan, o Options) error {
	admission := preflight.Admission(ctx, in.Client, in.Namespace, p.Template(), p.Has("ResourceQuota", manifest.Name))
	if err := errors.Join(admission, in.checkKubeProxy(ctx, p, o.AllowKubeProxy)); err != nil {
		return err
	}
	dryRun := []string{metav1.DryRunAll}
	for _, object := range p.Others {
		// A binding's check may look for its role, which the dry run has not made.
		if err := in.apply(ctx, object, dryRun); err != nil && !apierrors.IsNotFound(err) {
			return err
		}
	}
	for _, daemonSet := range p.DaemonSets {
		if err := in.replace(ctx, daemonSet, p.values, dryRun); err != nil {
			return err
		}
	}
	return nil
}

func (in *Installer) checkKubeProxy(ctx context.Context, p *plan, onlyWarn bool) error {
	faults, err := preflight.KubeProxy(ctx, in.Client, p.pod.Containers[0].Args)
	if err != nil {
		in.say("kube-proxy's settings were not checked: %v", err)
	}
	if len(faults) > 0 && !onlyWarn {
		return errors.New(strings.Join(faults, "\n") +
			"\n  If clients use loopback now, install first, with --ignore-kube-proxy, and change kube-proxy afterwards.")
	}
	for _, fault := range faults {
		in.say("Warning: %s", fault)
	}
	return nil
}

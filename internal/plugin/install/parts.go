package install

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// partsInLine is how many uploads share a line of progress.
const partsInLine = 12

// findStored returns the cargo's parts that the cluster has intact. It gives a damaged one
// a new name, because a kubelet does not read an immutable ConfigMap again.
func (in *Installer) findStored(ctx context.Context, cargo *manifest.Cargo) (map[string]*v1.ConfigMap, error) {
	// One that was made anew by hand may have lost its labels.
	existing, err := in.list(ctx, configMaps, "")
	if err != nil {
		return nil, err
	}
	stored, names := map[string]*v1.ConfigMap{}, map[string]string{}
	for usual, content := range cargo.Parts() {
		for _, object := range existing {
			if !strings.HasPrefix(object.Name, usual) {
				continue
			}
			configMap, err := in.Client.CoreV1().ConfigMaps(in.Namespace).Get(ctx, object.Name, metav1.GetOptions{})
			if err != nil {
				return nil, err
			}
			if bytes.Equal(configMap.BinaryData[manifest.PartKey], content) {
				names[usual], stored[object.Name] = object.Name, configMap
				break
			}
			in.say("The ConfigMap %s is damaged, and will not be used", object.Name)
			names[usual] = usual + "-" + rand.String(5)
		}
	}
	cargo.Names = names
	return stored, nil
}

func (in *Installer) upload(ctx context.Context, p *plan) error {
	client := in.Client.CoreV1().ConfigMaps(in.Namespace)
	var missing []*v1.ConfigMap
	for _, part := range p.Parts {
		stored := p.stored[part.Name]
		if stored == nil {
			missing = append(missing, part)
		} else if !maps.Equal(stored.Labels, part.Labels) {
			stored.Labels = part.Labels
			if _, err := client.Update(ctx, stored, metav1.UpdateOptions{FieldManager: fieldManager}); err != nil {
				return fmt.Errorf("labelling ConfigMap %s: %w", part.Name, err)
			}
		}
	}
	for i, part := range missing {
		if i%partsInLine == 0 {
			in.say("Uploading ConfigMaps %d to %d of %d", i+1, min(i+partsInLine, len(missing)), len(missing))
		}
		if _, err := client.Create(ctx, part, metav1.CreateOptions{FieldManager: fieldManager}); err != nil {
			return fmt.Errorf("uploading ConfigMap %s: %w", part.Name, err)
		}
	}
	return nil
}

// pruneParts keeps those of the plan, of every pod, and of each DaemonSet now and after one undo.
func (in *Installer) pruneParts(ctx context.Context, p *plan) error {
	needed, err := in.partsInUse(ctx)
	if err != nil {
		return err
	}
	for _, part := range p.Parts {
		needed.Insert(part.Name)
	}
	parts, err := in.list(ctx, configMaps, manifest.PartSelector)
	if err != nil {
		return err
	}
	parts = slices.DeleteFunc(parts, func(part metav1.PartialObjectMetadata) bool { return needed.Has(part.Name) })
	if len(parts) > 0 {
		in.say("Deleting the ConfigMaps that no rollback needs: %d", len(parts))
	}
	for _, part := range parts {
		if err := in.delete(ctx, configMaps, part.Name); err != nil {
			return err
		}
	}
	return nil
}

func (in *Installer) partsInUse(ctx context.Context) (sets.Set[string], error) {
	view, err := in.Look(ctx, "")
	if err != nil {
		return nil, err
	}
	used := sets.New[string]()
	for _, pods := range view.Pods {
		for _, pod := range pods {
			used.Insert(manifest.PartsOf(pod.Spec)...)
		}
	}
	for _, daemonSet := range view.DaemonSets {
		used.Insert(manifest.PartsOf(daemonSet.Spec.Template.Spec)...)
		revisions, err := in.revisions(ctx, &daemonSet)
		if err != nil {
			return nil, err
		}
		for _, revision := range revisions[:min(len(revisions), 2)] {
			var earlier appsv1.DaemonSet
			if err := json.Unmarshal(revision.Data.Raw, &earlier); err != nil {
				return nil, fmt.Errorf("reading ControllerRevision %s: %w", revision.Name, err)
			}
			used.Insert(manifest.PartsOf(earlier.Spec.Template.Spec)...)
		}
	}
	return used, nil
}

// revisions returns the newest first.
func (in *Installer) revisions(ctx context.Context, daemonSet *appsv1.DaemonSet) ([]appsv1.ControllerRevision, error) {
	list, err := in.Client.AppsV1().ControllerRevisions(in.Namespace).List(ctx, fleet.Ours)
	if err != nil {
		return nil, err
	}
	revisions := slices.DeleteFunc(list.Items, func(r appsv1.ControllerRevision) bool { return !metav1.IsControlledBy(&r, daemonSet) })
	slices.SortFunc(revisions, func(a, b appsv1.ControllerRevision) int { return cmp.Compare(b.Revision, a.Revision) })
	return revisions, nil
}

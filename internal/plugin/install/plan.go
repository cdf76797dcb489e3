package install

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

// plan is what an install will make.
type plan struct {
	*manifest.Manifest
	values manifest.Values
	// pod selects the nodes to serve, whatever their architecture.
	pod v1.PodSpec
	// stored has the parts that are in the cluster already, and intact, by name.
	stored map[string]*v1.ConfigMap
	// running is the DaemonSet that has the usual name now. It is empty if there is none.
	running appsv1.DaemonSet
}

// stages groups the DaemonSets that may change together. If the first one gives up
// nodes, it comes last, because its pods there go as soon as it is changed.
func (p *plan) stages() [][]manifest.DaemonSet {
	if p.running.Name == "" || archOf(p.running.Spec.Template) == archOf(p.Template()) {
		return [][]manifest.DaemonSet{p.DaemonSets}
	}
	return [][]manifest.DaemonSet{p.DaemonSets[1:], p.DaemonSets[:1]}
}

// archOf is empty for pods that run on any architecture.
func archOf(pod v1.PodTemplateSpec) string {
	return pod.Spec.NodeSelector[v1.LabelArchStable]
}

// Render returns the objects without asking a cluster, so a carried program needs its BaseImage.
func Render(namespace string, o Options) (*manifest.Manifest, error) {
	plain, err := manifest.Render(namespace, o.Values, nil)
	if err != nil || o.Images == nil {
		return plain, err
	}
	cargo, err := o.cargo(plain.Template().Spec, nil, "")
	if err != nil {
		return nil, err
	}
	return manifest.Render(namespace, o.Values, cargo)
}

func (in *Installer) plan(ctx context.Context, o Options) (*plan, error) {
	view, err := in.Look(ctx, "")
	if err != nil {
		return nil, err
	}
	p := &plan{values: o.Values}
	if i := slices.IndexFunc(view.DaemonSets, func(d appsv1.DaemonSet) bool { return d.Name == manifest.Name }); i >= 0 {
		p.running = view.DaemonSets[i]
	}
	if o.ReuseValues {
		if p.values, err = in.lastValues(p.running); err != nil {
			return nil, err
		}
	}
	if p.Manifest, err = manifest.Render(in.Namespace, p.values, nil); err != nil {
		return nil, err
	}
	p.pod = p.Template().Spec
	if o.Images != nil {
		if err := in.planCargo(ctx, p, o, view.Selected(p.pod)); err != nil {
			return nil, err
		}
	}
	if o.ReuseValues {
		return p, in.checkNothingLost(ctx, p)
	}
	return p, nil
}

// planCargo changes a plan for an image into one for a carried program.
func (in *Installer) planCargo(ctx context.Context, p *plan, o Options, nodes []v1.Node) error {
	cargo, err := o.cargo(p.pod, nodes, archOf(p.running.Spec.Template))
	if err != nil {
		return err
	}
	if cargo.BaseImage == "" {
		if cargo.BaseImage, err = in.findBaseImage(ctx, p.pod); err != nil {
			return err
		}
	}
	for _, image := range cargo.Images {
		in.say("Version %s for %s will start in the image %s", fleet.Line(image.Version), image.Arch, cargo.BaseImage)
	}
	if p.stored, err = in.findStored(ctx, cargo); err != nil {
		return err
	}
	p.Manifest, err = manifest.Render(in.Namespace, p.values, cargo)
	return err
}

func (in *Installer) findBaseImage(ctx context.Context, pod v1.PodSpec) (string, error) {
	nodes, err := in.awaitImageLists(ctx, pod)
	if err != nil {
		return "", err
	}
	image, sure, err := preflight.BaseImage(nodes)
	if err == nil && !sure {
		in.say("Warning: the nodes report no pause image in common. A node that joins later must have %s, or be able to pull it; --base-image names another.", image)
	}
	return image, err
}

// cargo picks the images. The usual name stays with the architecture that has it, or else
// goes to the one with the most nodes, or else to the first that was asked for.
func (o Options) cargo(pod v1.PodSpec, nodes []v1.Node, first string) (*manifest.Cargo, error) {
	available := slices.Sorted(maps.Keys(o.Images))
	arches := available
	if only := pod.NodeSelector[v1.LabelArchStable]; only != "" {
		arches = []string{only}
	} else if len(o.Arches) > 0 {
		arches = nil
		for _, arch := range o.Arches {
			if !slices.Contains(arches, arch) {
				arches = append(arches, arch)
			}
		}
	}
	for _, arch := range arches {
		if !slices.Contains(available, arch) {
			return nil, fmt.Errorf("the archive has no image for %q, but only for %s", arch, strings.Join(available, " and "))
		}
	}

	weights := map[string]int{first: len(nodes) + 1}
	for _, node := range nodes {
		arch := node.Labels[v1.LabelArchStable]
		if !slices.Contains(arches, arch) {
			return nil, fmt.Errorf("the node %s is %s, and the archive or --arch has only %s. Add that architecture, or leave such nodes out with the value nodeSelector",
				node.Name, cmp.Or(arch, "of no known architecture"), strings.Join(arches, " and "))
		}
		weights[arch]++
	}
	slices.SortStableFunc(arches, func(a, b string) int { return weights[b] - weights[a] })

	cargo := &manifest.Cargo{BaseImage: o.BaseImage}
	for _, arch := range arches {
		cargo.Images = append(cargo.Images, o.Images[arch])
	}
	return cargo, nil
}

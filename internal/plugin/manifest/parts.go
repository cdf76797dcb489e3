package manifest

import (
	"fmt"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/internal/loader"
	"github.com/localhostproxy/localhostproxy/internal/plugin/archive"
)

const (
	// PartKey is the one key of a part's ConfigMap.
	PartKey = "part"
	// PartSelector selects those ConfigMaps.
	PartSelector = Selector + "," + componentLabel + "=" + partComponent

	componentLabel = "app.kubernetes.io/component"
	partComponent  = "program"
)

// Cargo is what travels to the nodes in ConfigMaps.
type Cargo struct {
	BaseImage string
	// Images has one DaemonSet each. The first one's has the usual name.
	Images []archive.Image
	// Names has other names for some parts, by their usual ones.
	Names map[string]string
}

// Parts returns each part by the name of its ConfigMap.
func (c Cargo) Parts() map[string][]byte {
	parts := map[string][]byte{}
	for _, image := range c.Images {
		for _, file := range [][]byte{image.Join, image.Unpack, image.Layer} {
			for part := range slices.Chunk(file, v1.MaxSecretSize) {
				parts[c.name(part)] = part
			}
		}
	}
	return parts
}

func (c Cargo) name(part []byte) string {
	name := loader.PartName(part)
	if other, found := c.Names[name]; found {
		return other
	}
	return name
}

// names are for Helm, whose lists have no type.
func (c Cargo) names(file []byte) []any {
	var names []any
	for part := range slices.Chunk(file, v1.MaxSecretSize) {
		names = append(names, c.name(part))
	}
	return names
}

// values returns the chart's value "carried".
func (c Cargo) values() (map[string]any, error) {
	var programs []any
	for _, image := range c.Images {
		if len(image.Join) > v1.MaxSecretSize {
			return nil, fmt.Errorf("the loader for %s has %d bytes, and does not fit a ConfigMap; build the archive with the Go release in go.mod", image.Arch, len(image.Join))
		}
		programs = append(programs, map[string]any{
			"arch":   image.Arch,
			"digest": image.Digest,
			"join":   c.name(image.Join),
			"unpack": c.names(image.Unpack),
			"layer":  c.names(image.Layer),
		})
	}
	return map[string]any{"baseImage": c.BaseImage, "programs": programs}, nil
}

// configMaps are not the chart's, since Helm could not store them.
func (c Cargo) configMaps(like metav1.ObjectMeta) []*v1.ConfigMap {
	labels := maps.Clone(like.Labels)
	labels[componentLabel] = partComponent
	parts := c.Parts()
	var configMaps []*v1.ConfigMap
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		configMaps = append(configMaps, &v1.ConfigMap{
			TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"},
			ObjectMeta: metav1.ObjectMeta{Name: name, Namespace: like.Namespace, Labels: labels},
			Immutable:  new(true),
			BinaryData: map[string][]byte{PartKey: parts[name]},
		})
	}
	return configMaps
}

// PartsOf returns the names of the ConfigMaps that a pod starts from.
func PartsOf(pod v1.PodSpec) []string {
	var names []string
	for _, volume := range pod.Volumes {
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			if source.ConfigMap != nil {
				names = append(names, source.ConfigMap.Name)
			}
		}
	}
	return names
}

// Package manifest renders the add-on's objects from its chart, with Helm's library.
package manifest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"helm.sh/helm/v4/pkg/chart/common"
	chartutil "helm.sh/helm/v4/pkg/chart/common/util"
	chartarchive "helm.sh/helm/v4/pkg/chart/loader/archive"
	chart "helm.sh/helm/v4/pkg/chart/v2"
	chartloader "helm.sh/helm/v4/pkg/chart/v2/loader"
	"helm.sh/helm/v4/pkg/engine"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/localhostproxy/localhostproxy/charts"
	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
	"github.com/localhostproxy/localhostproxy/internal/loader"
)

const (
	// Name is that of the chart, and of each of its objects.
	Name = loader.Program
	// Selector selects the add-on's objects, however it was installed.
	Selector = "app.kubernetes.io/name=" + Name
)

// Manifest is every object of an installation.
type Manifest struct {
	// Parts are the ConfigMaps of a carried program.
	Parts []*v1.ConfigMap
	// Others are what the pods need beside those.
	Others []*unstructured.Unstructured
	// DaemonSets has at least one. The first has the usual name.
	DaemonSets []DaemonSet
}

// DaemonSet is one in two forms.
type DaemonSet struct {
	*appsv1.DaemonSet
	// Rendered has only the fields that the chart sets.
	Rendered *unstructured.Unstructured
}

// Render returns the objects for a cargo, or with none, for the image that the values name.
func Render(namespace string, values Values, cargo *Cargo) (*Manifest, error) {
	values = maps.Clone(values)
	delete(values, "carried")
	if cargo != nil {
		carried, err := cargo.values()
		if err != nil {
			return nil, err
		}
		values["carried"] = carried
	}
	files, err := renderChart(namespace, values)
	if err != nil {
		return nil, err
	}
	m := &Manifest{}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if path.Ext(name) != ".yaml" {
			continue
		}
		if err := m.add(files[name]); err != nil {
			return nil, fmt.Errorf("with these values, %s is not valid: %w", name, err)
		}
	}
	if cargo != nil {
		m.Parts = cargo.configMaps(m.DaemonSets[0].ObjectMeta)
	}
	return m, nil
}

func renderChart(namespace string, values Values) (map[string]string, error) {
	c, err := loadChart()
	if err != nil {
		return nil, err
	}
	// As in a released chart. A version with build metadata is no release, and no tag.
	if version := buildinfo.Version(); !strings.Contains(version, "+") {
		c.Metadata.AppVersion = version
	}
	top, err := chartutil.ToRenderValues(c, values, common.ReleaseOptions{Name: Name, Namespace: namespace}, nil)
	if err != nil {
		return nil, err
	}
	return engine.Render(c, top)
}

func loadChart() (*chart.Chart, error) {
	var files []*chartarchive.BufferedFile
	err := fs.WalkDir(charts.Files, Name, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		data, err := charts.Files.ReadFile(name)
		files = append(files, &chartarchive.BufferedFile{Name: strings.TrimPrefix(name, Name+"/"), Data: data})
		return err
	})
	if err != nil {
		return nil, err
	}
	return chartloader.LoadFiles(files)
}

func (m *Manifest) add(text string) error {
	decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text))
	for {
		var document runtime.RawExtension
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if len(document.Raw) == 0 {
			continue
		}
		object := &unstructured.Unstructured{}
		if err := object.UnmarshalJSON(document.Raw); err != nil {
			return err
		}
		if object.GetKind() != "DaemonSet" {
			m.Others = append(m.Others, object)
			continue
		}
		daemonSet := DaemonSet{DaemonSet: &appsv1.DaemonSet{}, Rendered: object}
		if err := yaml.UnmarshalStrict(document.Raw, daemonSet.DaemonSet); err != nil {
			return err
		}
		m.DaemonSets = append(m.DaemonSets, daemonSet)
	}
}

// Template is the first DaemonSet's. The others' differ only in their architecture.
func (m *Manifest) Template() v1.PodTemplateSpec { return m.DaemonSets[0].Spec.Template }

// Has reports whether an object, other than a part, is in the manifest.
func (m *Manifest) Has(kind, name string) bool {
	if kind == "DaemonSet" {
		return slices.ContainsFunc(m.DaemonSets, func(d DaemonSet) bool { return d.Name == name })
	}
	return slices.ContainsFunc(m.Others, func(o *unstructured.Unstructured) bool { return o.GetKind() == kind && o.GetName() == name })
}

// Print writes the objects as YAML, each after those that it needs.
func (m *Manifest) Print(out io.Writer) error {
	var objects []runtime.Object
	for _, part := range m.Parts {
		objects = append(objects, part)
	}
	for _, other := range m.Others {
		objects = append(objects, other)
	}
	for _, daemonSet := range m.DaemonSets {
		objects = append(objects, daemonSet.Rendered)
	}
	var printer printers.YAMLPrinter
	for _, object := range objects {
		if err := printer.PrintObj(object, out); err != nil {
			return err
		}
	}
	return nil
}

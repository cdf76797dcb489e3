package install

import (
	"context"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// valuesAnnotation is on each DaemonSet, and has the values that were given.
const valuesAnnotation = "localhost-nodeport-proxy/values"

// storedValues is empty unless the plugin made a DaemonSet, and neither Helm nor kubectl has taken it over since.
func storedValues(running appsv1.DaemonSet) string {
	byHelm := running.Labels["app.kubernetes.io/managed-by"] == "Helm"
	// An apply on the server's side leaves the values, but replaces this record.
	byKubectl := !strings.Contains(running.Annotations[v1.LastAppliedConfigAnnotation], valuesAnnotation)
	if byHelm || byKubectl {
		return ""
	}
	return running.Annotations[valuesAnnotation]
}

func (in *Installer) lastValues(running appsv1.DaemonSet) (manifest.Values, error) {
	values, stored := manifest.Values{}, storedValues(running)
	if stored == "" || stored == "{}" {
		return values, nil
	}
	in.say("Keeping the values of the last install: %s", fleet.Line(stored))
	if err := json.Unmarshal([]byte(stored), &values); err != nil {
		return nil, fmt.Errorf("those values cannot be read, so give them again: %w", err)
	}
	return values, nil
}

// checkNothingLost is for a DaemonSet whose values the plugin may not know.
func (in *Installer) checkNothingLost(ctx context.Context, p *plan) error {
	if p.running.Name == "" || storedValues(p.running) != "" {
		return nil
	}
	now, next := p.running.Spec.Template, p.Template()
	lost := settingsOf(now).Difference(settingsOf(next))
	if now.Spec.Affinity != nil && !equality.Semantic.DeepEqual(now.Spec.Affinity, next.Spec.Affinity) {
		lost.Insert("its affinity")
	}
	leftovers, err := in.leftovers(ctx, p)
	if err != nil {
		return err
	}
	for _, object := range leftovers {
		if object.kind != daemonSets {
			lost.Insert("its " + object.kind.name)
		}
	}
	if len(lost) == 0 {
		return nil
	}
	return fmt.Errorf("the add-on was installed in another way, and would lose: %s. Give its values with -f or --set, or drop them with --reset-values",
		fleet.Line(strings.Join(sets.List(lost), ", ")))
}

// settingsOf leaves out the image, and the requests, whose defaults differ between releases.
func settingsOf(template v1.PodTemplateSpec) sets.Set[string] {
	pod := template.Spec
	settings := sets.New("the priority class " + pod.PriorityClassName)
	for key := range template.Labels {
		settings.Insert("the pod label " + key)
	}
	for key := range template.Annotations {
		// Those are kubectl's notes, such as the time of a restart.
		if !strings.HasPrefix(key, "kubectl.kubernetes.io/") {
			settings.Insert("the pod annotation " + key)
		}
	}
	for key, value := range pod.NodeSelector {
		settings.Insert("the node selector " + key + "=" + value)
	}
	for _, toleration := range pod.Tolerations {
		settings.Insert(fmt.Sprintf("the toleration of %q", toleration.Key))
	}
	for _, container := range pod.Containers {
		settings.Insert(container.Args...)
		settings.Insert("the memory limit " + container.Resources.Limits.Memory().String())
		for _, variable := range container.Env {
			settings.Insert("the variable " + variable.Name)
		}
		if security := container.SecurityContext; security != nil && security.Capabilities != nil {
			for _, capability := range security.Capabilities.Add {
				settings.Insert("the capability " + string(capability))
			}
		}
	}
	return settings
}

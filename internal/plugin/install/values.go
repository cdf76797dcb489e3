package install

import (
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// valuesAnnotation is on each DaemonSet, and has the values that were given.
const valuesAnnotation = "localhost-nodeport-proxy/values"

// storedValues is empty unless the plugin made a DaemonSet, and Helm has not adopted it since.
func storedValues(running appsv1.DaemonSet) string {
	if running.Labels["app.kubernetes.io/managed-by"] == "Helm" {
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
func checkNothingLost(running appsv1.DaemonSet, next v1.PodSpec) error {
	if running.Name == "" || storedValues(running) != "" {
		return nil
	}
	lost := settingsOf(running.Spec.Template.Spec).Difference(settingsOf(next))
	if len(lost) == 0 {
		return nil
	}
	return fmt.Errorf("the add-on was installed in another way, and would lose: %s. Give its values with -f or --set, or drop them with --reset-values",
		fleet.Line(strings.Join(sets.List(lost), ", ")))
}

// settingsOf leaves out the image, and the requests, whose defaults differ between releases.
func settingsOf(pod v1.PodSpec) sets.Set[string] {
	settings := sets.New("the priority class " + pod.PriorityClassName)
	for key, value := range pod.NodeSelector {
		settings.Insert("the node selector " + key + "=" + value)
	}
	for _, toleration := range pod.Tolerations {
		settings.Insert(fmt.Sprintf("the toleration of %q", toleration.Key))
	}
	if pod.Affinity != nil {
		settings.Insert("its affinity")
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

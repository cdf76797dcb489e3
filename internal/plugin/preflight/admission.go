package preflight

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/localhostproxy/localhostproxy/internal/loader"
)

// Admission has the API server admit a pod in a dry run. It takes a DaemonSet whose
// pods it would refuse, and only an Event would then tell. withQuota says that a
// ResourceQuota for the pod's priority class is about to be made.
func Admission(ctx context.Context, client kubernetes.Interface, namespace string, template v1.PodTemplateSpec, withQuota bool) error {
	pod := &v1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.GenerateName = loader.Program + "-"
	// Its own may not be there yet.
	pod.Spec.ServiceAccountName = ""
	admitted, err := client.CoreV1().Pods(namespace).Create(ctx, pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	if err == nil {
		if image := admitted.Spec.Containers[0].Image; image != pod.Spec.Containers[0].Image && NeedsLoopback(image) {
			return fmt.Errorf("in the namespace %[1]s, a webhook changes the pods' image to %[2]s, which a node can pull only through the add-on.\n"+
				"  Fix: install in kube-system, or if the webhook is Zarf's: kubectl label namespace %[1]s zarf.dev/agent=ignore", namespace, image)
		}
		return nil
	}

	fix := "change the policy that it names, or the chart's values"
	switch message := err.Error(); {
	case apierrors.IsNotFound(err):
		fix = "kubectl create namespace " + namespace
	case strings.Contains(message, "violates PodSecurity"):
		fix = "kubectl label --overwrite namespace " + namespace + " pod-security.kubernetes.io/enforce=privileged"
	case strings.Contains(message, "insufficient quota to match these scopes"):
		if withQuota {
			return nil
		}
		fix = "add --set resourceQuota.enabled=true"
	}
	return fmt.Errorf("the namespace %s would not admit the add-on's pods: %w\n  Fix: %s", namespace, err, fix)
}

package preflight

import (
	"context"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
)

// Right is some verbs on one resource.
type Right struct {
	Resource    schema.GroupResource
	Subresource string
	// Namespace is empty for a resource of the whole cluster.
	Namespace string
	Verbs     []string
}

// Rights returns an error that lists all those that the user lacks.
func Rights(ctx context.Context, client kubernetes.Interface, rights []Right) error {
	var lines []string
	for _, right := range rights {
		var missing []string
		for _, verb := range right.Verbs {
			allowed, err := right.allows(ctx, client, verb)
			if err != nil {
				return fmt.Errorf("asking for your rights: %w", err)
			}
			if !allowed {
				missing = append(missing, verb)
			}
		}
		if len(missing) > 0 {
			lines = append(lines, "  "+strings.Join(missing, ", ")+" "+right.target())
		}
	}
	if len(lines) > 0 {
		return fmt.Errorf("you lack these rights, so nothing was changed:\n%s", strings.Join(lines, "\n"))
	}
	return nil
}

func (r Right) allows(ctx context.Context, client kubernetes.Interface, verb string) (bool, error) {
	review := &authorizationv1.SelfSubjectAccessReview{}
	review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
		Namespace: r.Namespace, Verb: verb, Group: r.Resource.Group, Resource: r.Resource.Resource, Subresource: r.Subresource,
	}
	review, err := client.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}

func (r Right) target() string {
	target := r.Resource.String()
	if r.Subresource != "" {
		target += "/" + r.Subresource
	}
	if r.Namespace != "" {
		target += " in " + r.Namespace
	}
	return target
}

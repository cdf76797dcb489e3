// Package fleet looks at the add-on on every node of a cluster, however it was installed.
package fleet

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// Ours lists the add-on's objects.
var Ours = metav1.ListOptions{LabelSelector: manifest.Selector}

// Cluster is a connection to a cluster, and the add-on's place there.
type Cluster struct {
	Config    *rest.Config
	Client    kubernetes.Interface
	Namespace string
}

// Connect finds the add-on's namespace. asked is the one that the user has named, if any.
func Connect(ctx context.Context, config *rest.Config, asked string) (*Cluster, error) {
	config = rest.CopyConfig(config)
	// The callers bound their own requests, and the server has its own limits.
	config.QPS = -1
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Config: config, Client: client, Namespace: cmp.Or(asked, metav1.NamespaceSystem)}
	found, err := namespacesOfAddon(ctx, client)
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, fmt.Errorf("looking for the add-on: %w", err)
	}
	switch {
	case len(found) == 0 || slices.Contains(found, c.Namespace):
	case len(found) == 1 && asked == "":
		c.Namespace = found[0]
	default:
		return nil, fmt.Errorf("the add-on is installed in %s, and not in %s. A cluster has only one: give its namespace with -n, or uninstall it first",
			strings.Join(found, " and "), c.Namespace)
	}
	return c, nil
}

func namespacesOfAddon(ctx context.Context, client kubernetes.Interface) ([]string, error) {
	found := sets.New[string]()
	daemonSets, err := client.AppsV1().DaemonSets(metav1.NamespaceAll).List(ctx, Ours)
	if err != nil {
		return nil, err
	}
	for _, daemonSet := range daemonSets.Items {
		found.Insert(daemonSet.Namespace)
	}
	if len(found) > 0 {
		return sets.List(found), nil
	}
	// An install makes this early, and an uninstall deletes it last, so it shows where one was interrupted.
	accounts, err := client.CoreV1().ServiceAccounts(metav1.NamespaceAll).List(ctx, Ours)
	if err != nil {
		return nil, err
	}
	for _, account := range accounts.Items {
		found.Insert(account.Namespace)
	}
	return sets.List(found), nil
}

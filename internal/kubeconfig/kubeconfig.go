// Package kubeconfig finds the API server the way kube-proxy does.
package kubeconfig

import (
	"fmt"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Load reads the kubeconfig file at path, with its server replaced by master if
// that is set. Given neither, it uses the pod's ServiceAccount.
func Load(path, master string) (*rest.Config, error) {
	if path != "" || master != "" {
		return clientcmd.BuildConfigFromFlags(master, path)
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("no --kubeconfig was given, and this is not a pod with a ServiceAccount: %w", err)
	}
	return config, nil
}

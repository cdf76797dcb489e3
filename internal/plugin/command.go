// Package plugin is the command line of "kubectl localhost-nodeport".
package plugin

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	// kubectl has these, so a kubeconfig may need them.
	_ "k8s.io/client-go/plugin/pkg/client/auth"

	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/install"
)

const (
	defaultPatience = 5 * time.Minute
	patienceUsage   = "How long to wait without progress."
)

// NewCommand returns the plugin's command.
func NewCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:           "kubectl-localhost_nodeport",
		Long:          "Installs the add-on that makes localhost:<NodePort> work on every node, and shows how it fares.",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl localhost-nodeport"},
		Version:       buildinfo.Version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	cmd.CompletionOptions.DisableDefaultCmd = true
	kube := genericclioptions.NewConfigFlags(true)
	kube.AddFlags(cmd.PersistentFlags())
	cmd.PersistentFlags().Lookup("namespace").Usage = "The add-on's namespace. By default it is the one that has the add-on, or else kube-system."
	cmd.AddCommand(newInstallCommand(kube), newStatusCommand(kube), newUninstallCommand(kube))
	return cmd
}

// connect ignores the namespace of the kubeconfig's context, which is for applications.
func connect(ctx context.Context, kube *genericclioptions.ConfigFlags) (*fleet.Cluster, error) {
	config, err := kube.ToRESTConfig()
	if err != nil {
		return nil, err
	}
	return fleet.Connect(ctx, config, *kube.Namespace)
}

func newInstaller(cmd *cobra.Command, kube *genericclioptions.ConfigFlags, patience time.Duration) (*install.Installer, error) {
	cluster, err := connect(cmd.Context(), kube)
	if err != nil {
		return nil, err
	}
	return install.New(cluster, cmd.ErrOrStderr(), patience)
}

func newUninstallCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove the add-on, however it was installed, and wait until its pods are gone",
		Args:  cobra.NoArgs,
	}
	patience := cmd.Flags().Duration("timeout", defaultPatience, patienceUsage)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		installer, err := newInstaller(cmd, kube, *patience)
		if err != nil {
			return err
		}
		return installer.Uninstall(cmd.Context())
	}
	return cmd
}

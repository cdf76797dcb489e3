package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/localhostproxy/localhostproxy/internal/plugin/archive"
	"github.com/localhostproxy/localhostproxy/internal/plugin/install"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

// installFlags is the command line as typed.
type installFlags struct {
	kube        *genericclioptions.ConfigFlags
	options     install.Options
	sources     manifest.Sources
	archive     string
	fromImage   bool
	resetValues bool
	dryRun      bool
	patience    time.Duration
}

func newInstallCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	f := installFlags{kube: kube}
	cmd := &cobra.Command{
		Use:   "install --archive FILE",
		Short: "Install or upgrade the add-on, and wait until every node serves",
		Long: "Installs or upgrades the add-on, and waits until every node serves. The program travels in ConfigMaps,\n" +
			"so no node pulls or imports its image. With no values given, those of the last install are kept.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	fs := cmd.Flags()
	fs.StringVar(&f.archive, "archive", "", "The release's localhost-nodeport-proxy_VERSION_oci.tar.")
	fs.BoolVar(&f.fromImage, "from-image", false, "Carry nothing, and run the image that the values name. The nodes must have it, or be able to pull it.")
	fs.StringVar(&f.options.BaseImage, "base-image", "", "The image to start the program in. By default it is one that every node has, such as the pause image.")
	fs.StringSliceVar(&f.options.Arches, "arch", nil, "The architectures to carry. By default they are all of the archive's, so that any node that joins is served.")
	fs.StringSliceVarP(&f.sources.Files, "values", "f", nil, "A YAML file of the chart's values, or - for standard input. May be repeated.")
	fs.StringArrayVar(&f.sources.Set, "set", nil, "Values, as for Helm: udp=true,logging.verbosity=2. May be repeated.")
	fs.StringArrayVar(&f.sources.Strings, "set-string", nil, "Like --set, but each value is a string.")
	fs.StringArrayVar(&f.sources.JSON, "set-json", nil, "Like --set, but each value is JSON.")
	fs.BoolVar(&f.resetValues, "reset-values", false, "Do not keep the values of the last install.")
	fs.BoolVar(&f.options.AllowKubeProxy, "ignore-kube-proxy", false, "Go on although kube-proxy's settings keep clients away, and do not fail for ports that are taken or intercepted.")
	fs.BoolVar(&f.dryRun, "dry-run", false, "Print the objects, for kubectl apply --server-side, and change nothing. With --base-image or --from-image, no cluster is asked.")
	fs.DurationVar(&f.patience, "timeout", defaultPatience, patienceUsage)
	for _, flag := range []string{"archive", "base-image", "arch"} {
		cmd.MarkFlagsMutuallyExclusive("from-image", flag)
	}
	return cmd
}

func (f *installFlags) run(cmd *cobra.Command) error {
	if err := f.read(cmd); err != nil {
		return err
	}
	if f.dryRun {
		objects, err := f.render(cmd)
		if err != nil {
			return err
		}
		return objects.Print(cmd.OutOrStdout())
	}
	installer, err := newInstaller(cmd, f.kube, f.patience)
	if err != nil {
		return err
	}
	survey, err := installer.Install(cmd.Context(), f.options)
	if err != nil {
		return err
	}
	return errors.Join(survey.Print(cmd.OutOrStdout()), survey.Err())
}

// read completes the options from the files that the flags name.
func (f *installFlags) read(cmd *cobra.Command) (err error) {
	if f.archive == "" && !f.fromImage {
		return errors.New("give the release's localhost-nodeport-proxy_VERSION_oci.tar with --archive")
	}
	if f.options.BaseImage != "" {
		if err := preflight.CheckBaseImage(f.options.BaseImage); err != nil {
			return err
		}
	}
	f.options.ReuseValues = !f.sources.Given() && !f.resetValues
	if f.options.Values, err = f.sources.Read(cmd.InOrStdin()); err != nil {
		return err
	}
	if namespace, _ := f.options.Values["namespaceOverride"].(string); namespace != "" {
		*f.kube.Namespace = namespace
	}
	if f.fromImage {
		return nil
	}
	if f.options.Values["image"] != nil {
		_, _ = fmt.Fprintln(cmd.ErrOrStderr(), "The archive's program runs, whichever image the values name. To run that image, use --from-image.")
	}
	f.options.Images, err = archive.Read(f.archive)
	return err
}

func (f *installFlags) render(cmd *cobra.Command) (*manifest.Manifest, error) {
	if f.fromImage || f.options.BaseImage != "" {
		return install.Render(cmp.Or(*f.kube.Namespace, metav1.NamespaceSystem), f.options)
	}
	installer, err := newInstaller(cmd, f.kube, f.patience)
	if err != nil {
		return nil, fmt.Errorf("%w\nWith --base-image, a dry run needs no cluster", err)
	}
	return installer.DryRun(cmd.Context(), f.options)
}

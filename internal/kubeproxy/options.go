//go:build linux

package kubeproxy

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/runtime"
	utilfeature "k8s.io/apiserver/pkg/util/feature"
	cliflag "k8s.io/component-base/cli/flag"
	"k8s.io/component-base/logs"
	"k8s.io/klog/v2"
	"k8s.io/kube-proxy/config/v1alpha1"
	"k8s.io/kubernetes/cmd/kube-proxy/app"
	kubefeatures "k8s.io/kubernetes/pkg/features"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	"k8s.io/kubernetes/pkg/proxy/apis/config/scheme"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
)

// options is everything that start-up needs from the flags and the config file.
type options struct {
	typedSettings
	// config is as stock kube-proxy would have resolved it.
	config        *kubeproxyconfig.KubeProxyConfiguration
	configFile    string
	writeConfigTo string
	master        string
	initOnly      bool
	localhost     *localhosthook.Set
}

// completeOptions has Kubernetes resolve and validate the configuration, and
// applies its feature gates and logging settings.
func completeOptions(parsed *pflag.FlagSet, args []string, typed typedSettings) (*options, error) {
	// The command keeps its own Options to itself, so parse into a second one.
	stock := newQuietOptions()
	flags := pflag.NewFlagSet("kube-proxy", pflag.ContinueOnError)
	flags.SetNormalizeFunc(parsed.GetNormalizeFunc())
	flags.SetOutput(io.Discard)
	stock.AddFlags(flags)
	flags.AddFlagSet(parsed)
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	stock.ConfigFile = parsed.Lookup("config").Value.String()
	if err := stock.Complete(flags); err != nil {
		return nil, fmt.Errorf("loading the configuration: %w", err)
	}

	opts := &options{
		typedSettings: typed,
		configFile:    stock.ConfigFile,
		writeConfigTo: stock.WriteConfigTo,
		master:        flags.Lookup("master").Value.String(),
		initOnly:      stock.InitAndExit,
	}
	var err error
	if opts.config, err = extractConfig(stock); err != nil {
		return nil, fmt.Errorf("resolving the configuration: %w", err)
	}

	gates := utilfeature.DefaultMutableFeatureGate
	logs.InitLogs()
	if err := localhosthook.ApplyLogging(&opts.config.Logging, gates); err != nil {
		return nil, fmt.Errorf("setting up logging: %w", err)
	}
	cliflag.PrintFlags(flags)
	if err := stock.Validate(); err != nil {
		return nil, fmt.Errorf("invalid configuration: %w", err)
	}

	if opts.writeConfigTo == "" {
		opts.localhost = localhosthook.NewSet(klog.Background(), opts.configAsTyped(), gates.Enabled)
	}
	// The proxier reads the alpha's gate itself.
	if alpha := kubefeatures.KubeProxyNFTablesLocalhostNodePorts; gates.Enabled(alpha) {
		if err := gates.SetFromMap(map[string]bool{string(alpha): false}); err != nil {
			return nil, err
		}
	}
	gates.AddMetrics()
	return opts, nil
}

// newQuietOptions returns Options that do not announce the file that
// extractConfig has them write. They keep the logger that is global when they
// are made.
func newQuietOptions() *app.Options {
	klog.SetLoggerWithOptions(withoutMessages(klog.Background(), "Wrote configuration"), klog.ContextualLogger(true))
	defer klog.ClearLogger()
	return app.NewOptions()
}

// extractConfig gets the configuration out of completed Options in the one way
// that they offer: by having it written to a file.
func extractConfig(stock *app.Options) (*kubeproxyconfig.KubeProxyConfiguration, error) {
	var err error
	if stock.WriteConfigTo, err = memoryFile(nil); err != nil {
		return nil, err
	}
	if err := stock.Run(context.Background()); err != nil {
		return nil, err
	}
	data, err := os.ReadFile(stock.WriteConfigTo)
	if err != nil {
		return nil, err
	}
	// Defaulting again would undo zeros that were asked for, like --healthz-port=0.
	external, err := decodeAsIs(data)
	if err != nil {
		return nil, err
	}
	config := &kubeproxyconfig.KubeProxyConfiguration{}
	return config, scheme.Scheme.Convert(external, config, nil)
}

// configAsTyped returns the configuration with an unset address list left
// unset. nftables mode makes "primary" of it, which would mean no loopback.
func (o *options) configAsTyped() *kubeproxyconfig.KubeProxyConfiguration {
	config := o.config.DeepCopy()
	if o.addressesUnset {
		config.NodePortAddresses = nil
	}
	return config
}

func (o *options) writeConfig() error {
	yaml, _ := runtime.SerializerInfoForMediaType(scheme.Codecs.SupportedMediaTypes(), runtime.ContentTypeYAML)
	data, err := runtime.Encode(scheme.Codecs.EncoderForVersion(yaml.Serializer, v1alpha1.SchemeGroupVersion), o.configAsTyped())
	if err != nil {
		return err
	}
	if err := os.WriteFile(o.writeConfigTo, data, 0o666); err != nil {
		return err
	}
	klog.Background().Info("Saved the configuration", "file", o.writeConfigTo)
	return nil
}

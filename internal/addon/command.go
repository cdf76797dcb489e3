//go:build linux

// Package addon wires the localhost proxy to an API server, with no rules backend.
package addon

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	cliflag "k8s.io/component-base/cli/flag"
	logsapi "k8s.io/component-base/logs/api/v1"
	nodeutil "k8s.io/component-helpers/node/util"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
	"github.com/localhostproxy/localhostproxy/internal/publish"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhosthook"
)

const name = "localhost-nodeport-proxy"

var families = []v1.IPFamily{v1.IPv4Protocol, v1.IPv6Protocol}

// flags is the command line as typed.
type flags struct {
	kubeconfig         string
	hostnameOverride   string
	nodePortAddresses  []string
	featureGates       map[string]bool
	metricsBindAddress string
	drainTimeout       time.Duration
	publish            []string
	rootlessKitSocket  string
	kernelRedirect     bool
	cgroupRoot         string
	handoverSecret     string
	probeSocket        string
	probe              string
}

// options is the command line once checked.
type options struct {
	flags
	nodeName  string
	udp       bool
	addresses map[v1.IPFamily][]netip.Addr
	// unserved has the entries of the address list that select no loopback address.
	unserved []string
	// metrics is invalid if metrics are off.
	metrics   netip.AddrPort
	published []publish.Entry
	// secret has no name if there is to be no hand-over.
	secret types.NamespacedName
}

// NewCommand returns the add-on's command.
func NewCommand() *cobra.Command {
	var f flags
	logConfig := logsapi.NewLoggingConfiguration()
	cmd := &cobra.Command{
		Use:     name,
		Long:    "Serves NodePort Services on this node's loopback addresses, beside any kube-proxy.\nBy default it needs no privilege. It writes no rule, sysctl or conntrack entry.",
		Version: buildinfo.Version(),
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if f.probe != "" {
				return runProbe(cmd.Context(), f.probeSocket, probe(f.probe))
			}
			opts, err := f.check()
			if err != nil {
				return err
			}
			if err := localhosthook.ApplyLogging(logConfig, nil); err != nil {
				return err
			}
			return run(cmd.Context(), opts)
		},
	}
	cmd.AddCommand(newStatusCommand())
	cmd.CompletionOptions.DisableDefaultCmd = true
	cmd.SetVersionTemplate(name + " {{.Version}}\n")

	fs := cmd.Flags()
	// Cobra would take -v for this.
	fs.Bool("version", false, "Print the version and exit.")
	fs.StringVar(&f.kubeconfig, "kubeconfig", "", "Path to a kubeconfig file. By default the pod's ServiceAccount is used.")
	fs.StringVar(&f.hostnameOverride, "hostname-override", "", "The name of this Node. By default it is the host name.")
	fs.StringSliceVar(&f.nodePortAddresses, "nodeport-addresses", []string{kubeproxyconfig.NodePortAddressesLocalhost},
		"The loopback addresses that serve NodePorts: CIDRs, localhost or all. Other addresses in the list are left to kube-proxy. Empty serves only what --publish names.")
	fs.Var(cliflag.NewMapStringBool(&f.featureGates), "feature-gates", fmt.Sprintf("%s=true serves UDP too (alpha).", localhosthook.UDPGate))
	fs.StringVar(&f.metricsBindAddress, "metrics-bind-address", fmt.Sprint("127.0.0.1:", defaultMetricsPort), "The IP address of /metrics, with or without a port. Empty turns it off.")
	fs.DurationVar(&f.drainTimeout, "drain-timeout", time.Minute, "How long open connections may go on after SIGTERM, if they are not handed over. The ports are released at once.")
	fs.StringArrayVar(&f.publish, "publish", nil,
		"Serve a Service port at an address of this node, as `ADDRESS:PORT=NAMESPACE/SERVICE:SERVICEPORT`. ADDRESS is an IP, localhost, or a CIDR for each of the node's addresses in it. "+
			"Off loopback, outside clients reach this node's pods past NetworkPolicy. May be repeated.")
	fs.StringVar(&f.rootlessKitSocket, "rootlesskit-socket", "", "Path to RootlessKit's API socket. Each loopback port is then published on the real host's loopback too.")
	fs.StringVar(&f.handoverSecret, "handover-secret", "",
		"The Secret, as `NAMESPACE/NAME`, that holds the key for passing open connections to the next pod on SIGTERM. Empty drains them instead.")
	fs.BoolVar(&f.kernelRedirect, "kernel-redirect", false,
		"Have the kernel send TCP clients straight to each Service's cluster IP, where that is possible. It takes CAP_BPF and CAP_NET_ADMIN.")
	fs.StringVar(&f.cgroupRoot, "cgroup-root", "/sys/fs/cgroup", "The cgroup v2 directory whose processes --kernel-redirect applies to.")
	fs.StringVar(&f.probeSocket, "probe-socket", "", "Path of a Unix socket on which to answer --probe and status.")
	fs.StringVar(&f.probe, "probe", "", "Ask the process at --probe-socket whether it is ready or live, and exit with 0 if so. started is ready, waited for up to "+startTimeout.String()+".")
	addLogFlags(fs, logConfig)
	return cmd
}

// addLogFlags adds those of kube-proxy's that need no feature gate.
func addLogFlags(fs *pflag.FlagSet, config *logsapi.LoggingConfiguration) {
	all := pflag.NewFlagSet("", pflag.ContinueOnError)
	logsapi.AddFlags(config, all)
	for _, name := range []string{"logging-format", "log-flush-frequency", "v", "vmodule"} {
		fs.AddFlag(all.Lookup(name))
	}
}

func (f flags) check() (*options, error) {
	opts := &options{flags: f}
	var err error
	if f.drainTimeout < 0 {
		return nil, fmt.Errorf("--drain-timeout=%s is negative", f.drainTimeout)
	}
	if opts.nodeName, err = nodeutil.GetHostname(f.hostnameOverride); err != nil {
		return nil, fmt.Errorf("--hostname-override: %w", err)
	}
	if opts.udp, err = udpGate(f.featureGates); err != nil {
		return nil, fmt.Errorf("--feature-gates: %w", err)
	}
	if opts.addresses, opts.unserved, err = selectAddresses(f.nodePortAddresses); err != nil {
		return nil, fmt.Errorf("--nodeport-addresses: %w", err)
	}
	if opts.metrics, err = parseBindAddress(f.metricsBindAddress); err != nil {
		return nil, fmt.Errorf("--metrics-bind-address: %w", err)
	}
	if opts.secret, err = parseSecretName(f.handoverSecret); err != nil {
		return nil, fmt.Errorf("--handover-secret: %w", err)
	}
	if opts.published, err = publish.Parse(f.publish); err != nil {
		return nil, fmt.Errorf("--publish %w", err)
	}
	for _, entry := range opts.published {
		if entry.CollidesWith(opts.metrics) {
			return nil, fmt.Errorf("--publish %q collides with --metrics-bind-address=%s", entry, opts.metrics)
		}
	}
	if len(f.nodePortAddresses)+len(f.publish) == 0 {
		return nil, errors.New("--nodeport-addresses is empty and there is no --publish, so there is nothing to serve")
	}
	return opts, nil
}

func parseSecretName(text string) (types.NamespacedName, error) {
	namespace, name, _ := strings.Cut(text, "/")
	if text != "" && len(validation.IsDNS1123Label(namespace))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		return types.NamespacedName{}, fmt.Errorf("%q is not NAMESPACE/NAME, such as kube-system/localhost-nodeport-proxy", text)
	}
	return types.NamespacedName{Namespace: namespace, Name: name}, nil
}

// udpGate accepts the gates as they would be given to our kube-proxy.
func udpGate(gates map[string]bool) (bool, error) {
	tcp, udp := string(localhosthook.Gate), string(localhosthook.UDPGate)
	for gate, on := range gates {
		if gate != tcp && gate != udp {
			return false, fmt.Errorf("unknown feature gate %q; the one to set here is %s", gate, udp)
		}
		if gate == tcp && !on {
			return false, fmt.Errorf("%s is what this program does, and cannot be off", tcp)
		}
	}
	return gates[udp], nil
}

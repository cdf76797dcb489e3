package preflight

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"
	cliflag "k8s.io/component-base/cli/flag"
	kubeproxyconfig "k8s.io/kube-proxy/config/v1alpha1"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

const ourGate = "LocalhostNodePortUserspaceProxy"

// kubeProxyPods select those of kubeadm and most managed clusters, and static ones.
var kubeProxyPods = []string{"k8s-app=kube-proxy", "component=kube-proxy"}

// settings are what one kube-proxy runs with.
type settings struct {
	kubeproxyconfig.KubeProxyConfiguration
	// minor is that of its version, or 0 if its image does not tell.
	minor uint
	// configMap and key are where its config file comes from, if it has one.
	configMap, key string
}

// KubeProxy returns what the cluster's kube-proxies would do to the add-on's clients, each with its
// fix. args are the add-on's. The error says why some settings could not be read.
func KubeProxy(ctx context.Context, client kubernetes.Interface, args []string) (faults []string, err error) {
	var pods []v1.Pod
	for _, selector := range kubeProxyPods {
		list, err := client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return nil, err
		}
		pods = append(pods, list.Items...)
	}
	if len(pods) == 0 {
		return nil, fmt.Errorf("no pod in kube-system has the label %s", strings.Join(kubeProxyPods, " or "))
	}
	seen := map[string]bool{}
	for _, pod := range pods {
		container := pod.Spec.Containers[max(0, slices.IndexFunc(pod.Spec.Containers, func(c v1.Container) bool { return c.Name == "kube-proxy" }))]
		// Its config file can change under a pod, but then it exits.
		id := fmt.Sprint(container.Image, container.Command, container.Args, configMapsOf(pod))
		if seen[id] || pod.DeletionTimestamp != nil {
			continue
		}
		seen[id] = true
		s, readErr := readSettings(ctx, client, pod, container)
		if readErr != nil {
			err = fmt.Errorf("pod %s: %w", pod.Name, readErr)
		} else if fault := s.fault(args); fault != "" && !slices.Contains(faults, fault) {
			faults = append(faults, fault)
		}
	}
	return faults, err
}

// configMapsOf returns their names by volume.
func configMapsOf(pod v1.Pod) map[string]string {
	names := map[string]string{}
	for _, volume := range pod.Spec.Volumes {
		if volume.ConfigMap != nil {
			names[volume.Name] = volume.ConfigMap.Name
		}
	}
	return names
}

func readSettings(ctx context.Context, client kubernetes.Interface, pod v1.Pod, container v1.Container) (settings, error) {
	var s settings
	image, _, _ := strings.Cut(container.Image, "@")
	if v, err := version.ParseGeneric(image[strings.LastIndex(image, ":")+1:]); err == nil {
		s.minor = v.Minor()
	}

	flags := pflag.NewFlagSet("kube-proxy", pflag.ContinueOnError)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	flags.SetOutput(io.Discard)
	file := flags.String("config", "", "")
	flags.StringVar((*string)(&s.Mode), "proxy-mode", "", "")
	flags.StringSliceVar(&s.NodePortAddresses, "nodeport-addresses", nil, "")
	flags.Var(cliflag.NewMapStringBool(&s.FeatureGates), "feature-gates", "")
	s.IPTables.LocalhostNodePorts = flags.Bool("iptables-localhost-nodeports", true, "")
	// The command may be a line for a shell.
	line := strings.NewReplacer(`"`, "", `'`, "").Replace(strings.Join(slices.Concat(container.Command, container.Args), " "))
	if err := flags.Parse(strings.Fields(line)); err != nil || *file == "" {
		return s, err
	}

	// With a file, kube-proxy ignores those flags.
	s.KubeProxyConfiguration = kubeproxyconfig.KubeProxyConfiguration{}
	s.key = path.Base(*file)
	for _, mount := range container.VolumeMounts {
		if path.Clean(mount.MountPath) == path.Dir(*file) {
			s.configMap = configMapsOf(pod)[mount.Name]
		}
	}
	if s.configMap == "" {
		return s, fmt.Errorf("its config file %q is not in a ConfigMap", *file)
	}
	configMap, err := client.CoreV1().ConfigMaps(pod.Namespace).Get(ctx, s.configMap, metav1.GetOptions{})
	if err != nil {
		return s, err
	}
	text, found := configMap.Data[s.key]
	if !found {
		return s, fmt.Errorf("the ConfigMap %s has no %q", s.configMap, s.key)
	}
	return s, yaml.Unmarshal([]byte(text), &s.KubeProxyConfiguration)
}

// fault is empty if kube-proxy leaves loopback to an add-on with these arguments.
func (s settings) fault(args []string) string {
	if slices.Contains(args, "--nodeport-addresses=") {
		return ""
	}
	// The redirect takes TCP clients before any rule sees them.
	udp := slices.ContainsFunc(args, func(arg string) bool { return strings.Contains(arg, "LocalhostNodePortUDPProxy=true") })
	avoidsRules := slices.Contains(args, "--kernel-redirect") && !udp
	stock := s.stockFeature()
	relays := stock.RelaysAt(stockfeature.Localhost4, s.NodePortAddresses) || stock.RelaysAt(stockfeature.Localhost6, s.NodePortAddresses)

	switch {
	case s.FeatureGates[ourGate]:
		return "kube-proxy has the gate " + ourGate + ", so it serves loopback itself, and would keep the add-on from its ports.\n" +
			s.fix(ourGate+": false under featureGates", "--feature-gates="+ourGate+"=false")
	case cmp.Or(s.Mode, "iptables") == "iptables" && stockfeature.TranslatesLoopback(s.IPTables.LocalhostNodePorts, s.NodePortAddresses) && !avoidsRules:
		return "kube-proxy is in iptables mode, and its rules take 127.0.0.1 before the add-on sees a client.\n" +
			s.fix("localhostNodePorts: false under iptables", "--iptables-localhost-nodeports=false") + "\n" +
			"  The add-on cannot write rules. So from then on, a NodePort's loopback address is open to any local program while the add-on is down."
	case stock == stockfeature.Beta && relays:
		return "kube-proxy is in nftables mode with loopback among its NodePort addresses, so it takes the add-on's TCP ports and rejects UDP.\n" +
			s.fix("nodePortAddresses: [primary], or another list without loopback,", "--nodeport-addresses=primary, or another list without loopback")
	case stock == stockfeature.Alpha && (relays || !avoidsRules):
		return "kube-proxy is in nftables mode with the gate " + stockfeature.Gate + ", which keeps clients of loopback from the add-on.\n" +
			s.fix(stockfeature.Gate+": false under featureGates", "--feature-gates="+stockfeature.Gate+"=false")
	}
	return ""
}

// stockFeature takes an unknown version for 1.37, whose fix works on every one.
func (s settings) stockFeature() stockfeature.State {
	state, on := stockfeature.Alpha, s.minor == 37 && s.FeatureGates["AllAlpha"]
	if s.minor >= 38 {
		allBeta, set := s.FeatureGates["AllBeta"]
		state, on = stockfeature.Beta, allBeta || !set
	}
	if given, set := s.FeatureGates[stockfeature.Gate]; set {
		on = given
	}
	if !on || s.Mode != "nftables" {
		return stockfeature.Off
	}
	return state
}

func (s settings) fix(field, flag string) string {
	if s.configMap == "" {
		return "  Fix: start kube-proxy with " + flag + "."
	}
	return fmt.Sprintf("  Fix: set %s in %s, and restart kube-proxy:\n"+
		"    kubectl -n kube-system edit configmap %s\n"+
		"    kubectl -n kube-system rollout restart daemonset/kube-proxy", field, s.key, s.configMap)
}

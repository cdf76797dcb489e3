//go:build linux

package node

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"text/template"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeproxyconfig "k8s.io/kube-proxy/config/v1alpha1"
	kubeadm "k8s.io/kubernetes/cmd/kubeadm/app/phases/addons/proxy"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const stockImage = "test.invalid/kube-proxy:stock"

func nftablesMode(gates map[string]bool) kubeproxyconfig.KubeProxyConfiguration {
	return kubeproxyconfig.KubeProxyConfiguration{Mode: "nftables", FeatureGates: gates}
}

// configFile spells out every field, as kubeadm does.
func configFile(config kubeproxyconfig.KubeProxyConfiguration) string {
	GinkgoHelper()
	config.SetGroupVersionKind(kubeproxyconfig.SchemeGroupVersion.WithKind("KubeProxyConfiguration"))
	config.ClientConnection.Kubeconfig = "/var/lib/kube-proxy/kubeconfig.conf"
	return string(must(yaml.Marshal(config)))
}

// stockArchive is an image of Kubernetes' own kube-proxy, which stands in for
// the one that Kubernetes publishes.
var stockArchive string

// startStockKubeProxy applies kubeadm's own DaemonSet and ConfigMap.
func startStockKubeProxy(ctx context.Context) {
	GinkgoHelper()
	stockArchive = save(imageOf("kube-proxy"), stockImage)
	importImage(ctx, stockArchive)
	here(ctx, `kubectl -n kube-system create serviceaccount kube-proxy
		kubectl create clusterrolebinding kube-proxy --clusterrole=system:node-proxier --serviceaccount=kube-system:kube-proxy`)
	var manifest bytes.Buffer
	Expect(template.Must(template.New("").Parse(kubeadm.KubeProxyConfigMap19+"---"+kubeadm.KubeProxyDaemonSet19)).Execute(&manifest, map[string]string{
		"Image":                stockImage,
		"ControlPlaneEndpoint": fmt.Sprint("https://", cluster.APIServerAddress(cluster.IPv4Only)),
		"ProxyConfigMap":       "kube-proxy",
		"ProxyConfigMapKey":    "config.conf",
		"ProxyConfig":          "    " + strings.ReplaceAll(configFile(nftablesMode(nil)), "\n", "\n    "),
	})).To(Succeed())
	Expect(testCluster.Apply(ctx, manifest.Bytes())).To(Succeed())
}

func configureKubeProxy(ctx context.Context, config kubeproxyconfig.KubeProxyConfiguration) {
	GinkgoHelper()
	configMaps := testCluster.Client.CoreV1().ConfigMaps(metav1.NamespaceSystem)
	configMap := must(configMaps.Get(ctx, "kube-proxy", metav1.GetOptions{}))
	configMap.Data["config.conf"] = configFile(config)
	must(configMaps.Update(ctx, configMap, metav1.UpdateOptions{}))
}

func restartKubeProxy(ctx context.Context, config kubeproxyconfig.KubeProxyConfiguration) {
	GinkgoHelper()
	configureKubeProxy(ctx, config)
	here(ctx, "kubectl -n kube-system rollout restart daemonset/kube-proxy; kubectl -n kube-system rollout status daemonset/kube-proxy")
}

// kubeProxySpecs follow docs/kube-proxy.md.
func kubeProxySpecs() {
	It("pulls through our kube-proxy, put on the stock image and in kubeadm's DaemonSet", func(ctx context.Context) {
		importImage(ctx, released("kube-proxy_"+newVersion+"_oci.tar"))
		configureKubeProxy(ctx, nftablesMode(map[string]bool{"LocalhostNodePortUserspaceProxy": true}))
		here(ctx, `kubectl -n kube-system set image daemonset/kube-proxy kube-proxy=localhostproxy.invalid/kube-proxy:`+newVersion+`
			kubectl -n kube-system rollout status daemonset/kube-proxy`)

		Eventually(askRegistry).WithArguments(ctx, registryAtLoopback).Should(Succeed())
		expectPull(ctx)
		Expect(here(ctx, "kubectl -n kube-system exec daemonset/kube-proxy -- kube-proxy --version")).To(HaveSuffix("+localhostproxy." + newVersion))
		Expect(onNode(ctx, "sysctl -n net.ipv4.conf.all.route_localnet")).To(Equal("0"))
	})
}

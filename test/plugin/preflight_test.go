//go:build linux

package plugin

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/onsi/gomega/gbytes"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localhostproxy/localhostproxy/internal/plugin/preflight"
)

const awaitingImages = "Waiting for the nodes to report their images"

// kubeProxyManifest takes the config file, the version and the command.
const kubeProxyManifest = `
{apiVersion: v1, kind: ConfigMap, metadata: {namespace: kube-system, name: kube-proxy}, data: {config.conf: %q}}
---
apiVersion: v1
kind: Pod
metadata: {namespace: kube-system, name: kube-proxy, labels: {k8s-app: kube-proxy}}
spec:
  containers:
  - {name: kube-proxy, image: "test.invalid:5000/kube-proxy:%s", command: %s, volumeMounts: [{name: config, mountPath: /var/lib/kube-proxy}]}
  volumes:
  - {name: config, configMap: {name: kube-proxy}}
`

const withFile = "--config=/var/lib/kube-proxy/config.conf"

func (f *fixture) setKubeProxy(version, config string, command ...string) {
	_ = testCluster.Client.CoreV1().Pods(metav1.NamespaceSystem).Delete(context.Background(), "kube-proxy", *metav1.NewDeleteOptions(0))
	f.apply("# YAML\n"+kubeProxyManifest, config, version, must(json.Marshal(command)))
}

func TestKubeProxySettingsGetTheirOwnFix(t *testing.T) {
	f := newFixture(t)
	const (
		alpha     = "{mode: nftables, featureGates: {KubeProxyNFTablesLocalhostNodePorts: true}}"
		fieldOff  = "set localhostNodePorts: false under iptables in config.conf"
		gateOff   = "set KubeProxyNFTablesLocalhostNodePorts: false under featureGates"
		redirect  = "--kernel-redirect"
		flagOff   = "--iptables-localhost-nodeports=false"
		shellLine = "exec kube-proxy --v 2 --oom-score-adj=-998 %s 1>>/var/log/kube-proxy.log 2>&1"
	)
	for _, c := range []struct{ version, config, command, addon, want string }{
		{"v1.37.3", `{mode: "", iptables: {localhostNodePorts: null}}`, withFile, "", fieldOff},
		{"v1.37.3", "{}", withFile + " " + flagOff, "", fieldOff},
		{"v1.37.3", "{nodePortAddresses: ['fd00::/8']}", withFile, "", fieldOff},
		{"v1.37.3", "{nodePortAddresses: [0.0.0.0/0]}", withFile, "", fieldOff},
		{"v1.37.3", "{nodePortAddresses: [primary]}", withFile, "", ""},
		{"v1.37.3", "{iptables: {localhostNodePorts: false}}", withFile, "", ""},
		{"v1.37.3", "{}", withFile, redirect, ""},
		{"v1.37.3", "{}", withFile, "--nodeport-addresses=", ""},
		{"v1.37.3", "{mode: ipvs}", strings.Replace(withFile, "=", " ", 1), "", ""},
		{"v1.37.3", "{mode: nftables}", withFile, "", ""},
		{"v1.37.3", alpha, withFile, "", gateOff},
		{"v1.37.3", alpha, withFile, redirect, ""},
		{"v1.37.3", alpha, withFile, redirect + " --feature-gates=LocalhostNodePortUDPProxy=true", gateOff},
		{"v1.38.0-eksbuild.1", alpha, withFile, "", ""},
		{"v1.38.0", "{mode: nftables, nodePortAddresses: [primary, localhost]}", withFile, "", "set nodePortAddresses: [primary]"},
		{"v1.38.0", "{mode: nftables, nodePortAddresses: [0.0.0.0/0]}", withFile, "", ""},
		{"v1.38.0-rc.0", "{mode: nftables, nodePortAddresses: ['::1/128']}", withFile, redirect, "set nodePortAddresses: [primary]"},
		{"v1.38.0", "{mode: nftables, nodePortAddresses: [all]}", withFile, "", ""},
		{"v1.38.0", "{mode: nftables, nodePortAddresses: [localhost], featureGates: {AllBeta: false}}", withFile, "", ""},
		{"v1.37.3", "{mode: nftables, nodePortAddresses: [localhost]}", withFile, "", ""},
		{"v1.37.3", "{mode: nftables, featureGates: {AllAlpha: true}}", withFile, "", gateOff},
		{"v1.37.3", "{mode: ipvs, featureGates: {LocalhostNodePortUserspaceProxy: true}}", withFile, "", "it serves loopback itself"},
		{"latest", "", fmt.Sprintf(shellLine, ""), "", "start kube-proxy with " + flagOff},
		{"latest", "", fmt.Sprintf(shellLine, flagOff), "", ""},
		{"latest", "", fmt.Sprintf(shellLine, `--proxy-mode="nftables"`), "", ""},
	} {
		f.setKubeProxy(c.version, c.config, "sh", "-c", c.command)
		want := BeEmpty()
		if c.want != "" {
			want = ConsistOf(ContainSubstring(c.want))
		}
		f.Expect(preflight.KubeProxy(t.Context(), testCluster.Client, strings.Fields(c.addon))).To(want, "%+v", c)
	}

	f.setKubeProxy("v1.37.3", "", "kube-proxy", "--config=/etc/on-the-node.yaml")
	_, err := preflight.KubeProxy(t.Context(), testCluster.Client, nil)
	f.Expect(err).To(MatchError(ContainSubstring("not in a ConfigMap")))
}

func TestKubeProxyStopsAnInstallUnlessIgnored(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{report: reportOf(port(30080, "intercepted"))})
	f.setKubeProxy("v1.37.3", "{}", "kube-proxy", withFile)
	install := "plugin install --archive " + f.archive("v1", "amd64")
	fix := And(ContainSubstring("kubectl -n kube-system edit configmap kube-proxy"), ContainSubstring("open to any local program"))
	f.Expect(f.refuse(install)).To(fix)
	f.Expect(f.run(install + " --ignore-kube-proxy")).To(fix)

	// What the settings do not show still fails the install.
	f.setKubeProxy("v1.37.3", "{mode: ipvs}", "kube-proxy", withFile)
	f.Expect(f.fail(install)).To(ContainSubstring("127.0.0.1:30080 TCP default/web intercepted"))
}

func TestNamespaceThatWouldNotAdmitThePodsGetsItsFix(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	install := "plugin install -n strict --archive " + f.archive("v1", "amd64")
	runFix := func() {
		_, fix, _ := strings.Cut(f.refuse(install), "Fix: ")
		fix, _, _ = strings.Cut(fix, "\n")
		f.Expect(fix).To(HavePrefix("kubectl "))
		f.run(fix)
	}
	runFix()
	f.awaitServiceAccount("strict")
	f.run("kubectl label namespace strict pod-security.kubernetes.io/enforce=baseline")
	f.Eventually(func() error {
		return preflight.Admission(t.Context(), testCluster.Client, "strict", v1.PodTemplateSpec{
			Spec: v1.PodSpec{HostNetwork: true, Containers: []v1.Container{{Name: "c", Image: pause}}},
		}, false)
	}).Should(HaveOccurred())
	runFix()
	f.Eventually(f.try).WithArguments(install).Should(ContainSubstring("ok      a:"))
}

func TestMissingRightsAreAllListed(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	install := "plugin install --as=intern --archive " + f.archive("v1", "amd64")
	f.run("kubectl -n kube-system create rolebinding intern --clusterrole=cluster-admin --user=intern")
	f.Eventually(f.refuse).WithArguments(install).Should(HaveSuffix(`nothing was changed:
  list nodes
  list, create, patch, delete clusterrolebindings.rbac.authorization.k8s.io
  list, create, patch, delete clusterroles.rbac.authorization.k8s.io`))
	f.Expect(f.refuse("plugin uninstall --as=intern")).To(ContainSubstring("list, delete clusterroles"))

	// Nobody may grant the add-on what they lack themselves.
	f.run(`kubectl create clusterrole intern --verb=list,create,patch,delete --resource=nodes,clusterroles,clusterrolebindings
		kubectl create clusterrolebinding intern --clusterrole=intern --user=intern`)
	f.Eventually(f.refuse).WithArguments(install).Should(ContainSubstring("attempting to grant RBAC permissions not currently held"))

	f.run(`kubectl create clusterrole addon --verb=list,watch,create,patch --resource=nodes,services,endpointslices,events.events.k8s.io
		kubectl create clusterrolebinding addon --clusterrole=addon --user=intern`)
	f.Eventually(f.try).WithArguments(install).Should(ContainSubstring("ok      a:"))
}

func TestNodesWithNoImageInCommonNeedABaseImage(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	f.kubelets.add("b", node{images: []string{"test.invalid/other:1"}})
	install := "plugin install --archive " + f.archive("v1", "amd64")
	f.Expect(f.refuse(install)).To(And(HavePrefix("Error: the nodes have no image in common"), ContainSubstring("--base-image")))
	f.Expect(f.refuse(install + " --base-image 127.0.0.1:31999/pause:1")).To(ContainSubstring("comes from loopback"))

	f.run(install + " --base-image localhost/pause:1")
	pod := f.daemonSet(addon).Spec.Template.Spec
	f.Expect(append(pod.InitContainers, pod.Containers...)).To(HaveEach(And(HaveField("Image", "localhost/pause:1"), HaveField("ImagePullPolicy", v1.PullNever))))
}

func TestInstallWaitsForANewNodeToReportItsImages(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{images: []string{}})
	install := "plugin install --archive " + f.archive("v1", "amd64")
	f.Expect(f.refuse(install + " --timeout=1s")).To(ContainSubstring("Error: no node reports an image"))

	output := gbytes.NewBuffer()
	cmd := command(t.Context(), install)
	cmd.Stdout, cmd.Stderr = output, output
	check(cmd.Start())
	f.Eventually(output).Should(gbytes.Say(awaitingImages))
	f.run(`kubectl patch node a --subresource=status -p '{"status":{"images":[{"names":["` + pause + `"]}]}}'`)
	f.Expect(cmd.Wait()).To(Succeed(), "%s", output.Contents())
	f.Expect(output).To(gbytes.Say("will start in the image " + pause))
}

func TestInstallWaitsForNoListOfImagesThatItCanDoWithout(t *testing.T) {
	f := newFixture(t)
	install := "plugin install --archive " + f.archive("v1", "amd64")
	f.kubelets.add("new", node{images: []string{}})
	f.Expect(f.run(install + " --base-image " + pause)).NotTo(ContainSubstring(awaitingImages))

	f.kubelets.add("old", node{})
	f.Expect(f.run(install)).NotTo(ContainSubstring(awaitingImages))
}

func TestBaseImageIsOneThatANewNodeWillHave(t *testing.T) {
	g := NewWithT(t)
	var full string
	for i := range 50 {
		full += fmt.Sprintf(" app:%d", i)
	}
	for want, lists := range map[string][]string{
		"pause:3.10":            {"app:1 kube-proxy:v1 pause:3.9 pause:3.10", "app:1 kube-proxy:v1 pause:3.9 pause:3.10"},
		"rancher/x-pause:3.6":   {"app:1 rancher/x-pause:3.6", full, ""},
		"kube-proxy:v1":         {"app:1 kube-proxy:v1 pause:3.9", "app:1 kube-proxy:v1 pause:3.10"},
		"zzz:1 with no promise": {"zzz:1 " + addon + ":v1 127.0.0.1:31999/pause:1 [::1]:31999/pause:1 localhost:5000/pause:1"},
	} {
		var nodes []v1.Node
		for i, list := range lists {
			n := v1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(i)}}
			for name := range strings.FieldsSeq(list) {
				if !strings.Contains(name, "/pause") {
					name = "test.invalid/" + name
				}
				n.Status.Images = append(n.Status.Images, v1.ContainerImage{Names: []string{name}})
			}
			nodes = append(nodes, n)
		}
		image, sure, err := preflight.BaseImage(nodes)
		g.Expect(err).NotTo(HaveOccurred())
		if !sure {
			image += " with no promise"
		}
		g.Expect(image).To(Equal("test.invalid/" + want))
	}
}

//go:build linux

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const chartDir = "charts/" + addonName

// chartRender takes values as YAML.
func chartRender(ctx context.Context, values string) (string, error) {
	cmd := packageCommand(ctx, addonCheckout, nil, "helm", "template", "any-name", chartDir, "--namespace=kube-system", "--values=-")
	cmd.Stdin = strings.NewReader(values)
	out, err := cmd.CombinedOutput()
	return string(out), err
}

// objectsIn returns each object of a manifest by its kind, as JSON.
func objectsIn(manifest string) map[string]string {
	GinkgoHelper()
	objects := map[string]string{}
	for _, document := range regexp.MustCompile(`(?m)^---$`).Split(manifest, -1) {
		var object struct{ Kind string }
		if Expect(yaml.Unmarshal([]byte(document), &object)).To(Succeed()); object.Kind != "" {
			Expect(objects).NotTo(HaveKey(object.Kind))
			objects[object.Kind] = string(must(yaml.YAMLToJSON([]byte(document))))
		}
	}
	return objects
}

func chartPod(ctx context.Context, values string) v1.PodSpec {
	GinkgoHelper()
	var daemonSet appsv1.DaemonSet
	Expect(yaml.UnmarshalStrict([]byte(objectsIn(must(chartRender(ctx, values)))["DaemonSet"]), &daemonSet)).To(Succeed())
	return daemonSet.Spec.Template.Spec
}

var _ = describeModes("the chart", []string{iptables}, func(mode string) {
	for directory, values := range map[string]string{
		"deploy":          "",
		"deploy/publish":  "lowPorts: true",
		"deploy/redirect": "kernelRedirect: {enabled: true}",
		"deploy/registry": "image: {repository: registry.invalid/" + addonName + ", pullPolicy: IfNotPresent}",
	} {
		It("gives the very objects of "+directory, func(ctx context.Context) {
			Expect(objectsIn(must(chartRender(ctx, values)))).To(Equal(objectsIn(string(must(addonRender(directory)).text))))
		})
	}

	It("rejects values that are misspelt, blank or of the wrong kind, and names them", func(ctx context.Context) {
		for values, name := range map[string]string{
			"upd: true": "upd", "image: {tags: v1}": "tags", "podMonitor: {enable: true}": "enable", "resources: {limit: {}}": "limit",
			"udp: 'true'": "udp", "publish: ['80']": "publish", "nodePortAddresses: [locahost]": "nodePortAddresses",
			"drainTimeoutSeconds:": "drainTimeoutSeconds", "metrics: {port: }": "port", "handover: {enabled: }": "enabled",
			"image: {digest: abc}": "digest", "podSecurityContext: {runAsuser: 1}": "runAsuser", "updateStrategy: {rollingUpdate: {maxSurge: ten}}": "maxSurge",
			"{resourceQuota: {enabled: true}, priorityClassName: ''}":  "priorityClassName",
			"{podMonitor: {enabled: true}, metrics: {enabled: false}}": "metrics.enabled",
		} {
			out, err := chartRender(ctx, values)
			Expect(err).To(HaveOccurred(), values)
			Expect(out).To(ContainSubstring(name))
		}
	})

	It("grants the capability only for a low port, and the namespace's root only for RootlessKit", func(ctx context.Context) {
		for port, capabilities := range map[string][]v1.Capability{"[::1]:1024": nil, "10.0.0.0/8:443": {"NET_BIND_SERVICE"}} {
			container := chartPod(ctx, fmt.Sprintf("publish: ['localhost:5000=a/b:80', '%s=a/b:80']", port)).Containers[0]
			Expect(container.SecurityContext.Capabilities.Add).To(Equal(capabilities))
		}
		pod := chartPod(ctx, "{rootless: {stateDir: /run/user/1000/kit}, drainTimeoutSeconds: 600}")
		Expect(*pod.SecurityContext.RunAsUser).To(BeZero())
		Expect(pod.Volumes).To(ContainElement(HaveField("HostPath", And(Not(BeNil()), HaveField("Path", "/run/user/1000/kit")))))
		Expect(*pod.TerminationGracePeriodSeconds).To(BeNumerically(">", 600))
	})

	It("renders as another chart's dependency, unless its condition is off", func(ctx context.Context) {
		parent := GinkgoT().TempDir()
		writeFile(parent, "Chart.yaml", `{apiVersion: v2, name: parent, version: 1.0.0,
  dependencies: [{name: `+addonName+`, version: 0.0.0, condition: `+addonName+`.enabled}]}`)
		Expect(os.CopyFS(filepath.Join(parent, chartDir), os.DirFS(filepath.Join(addonCheckout, chartDir)))).To(Succeed())
		Expect(objectsIn(packageRun(ctx, parent, nil, "helm", "template", ".", "--set", addonName+".enabled=true"))).To(HaveKey("DaemonSet"))
		Expect(objectsIn(packageRun(ctx, parent, nil, "helm", "template", ".", "--set", addonName+".enabled=false"))).To(BeEmpty())
	})

	It("keeps a tag that looks like a number, or says to quote it", func(ctx context.Context) {
		for _, tag := range []string{"2.0", "0123456", "1234567", "0"} {
			out, err := chartRender(ctx, "image: {tag: "+tag+"}")
			Expect(err).To(HaveOccurred(), tag)
			Expect(out).To(ContainSubstring("Put it in quotes"))
			Expect(chartPod(ctx, "image: {tag: '"+tag+"'}").Containers[0].Image).To(HaveSuffix(":" + tag))
			Expect(packageRun(ctx, addonCheckout, nil, "helm", "template", chartDir, "--set", "image.tag="+tag)).To(ContainSubstring(`%s:%s"`, addonName, tag))
		}
	})

	It("rolls as many nodes at once as it is told to", func(ctx context.Context) {
		for given, want := range map[string]string{
			"{rollingUpdate: {maxSurge: 10%}}":     `{"rollingUpdate":{"maxSurge":"10%","maxUnavailable":0},"type":"RollingUpdate"}`,
			"{rollingUpdate: {maxUnavailable: 2}}": `{"rollingUpdate":{"maxSurge":0,"maxUnavailable":2},"type":"RollingUpdate"}`,
			"{type: OnDelete}":                     `{"type":"OnDelete"}`,
		} {
			Expect(objectsIn(must(chartRender(ctx, "updateStrategy: "+given)))["DaemonSet"]).To(ContainSubstring(`"updateStrategy":` + want))
		}
	})

	It("takes a fleet's labels, namespace, digest, pull secrets, arguments, user and quota", func(ctx context.Context) {
		digest := "sha256:" + strings.Repeat("ab", 32)
		objects := objectsIn(must(chartRender(ctx, `
namespaceOverride: "123"
commonLabels: {team: net, app.kubernetes.io/name: other}
podLabels: {tier: node}
image: {tag: v1, digest: "`+digest+`", pullSecrets: [c]}
imagePullSecrets: [{name: a}, b]
extraArgs: ["--vmodule=a=4,b=2"]
podSecurityContext: {runAsUser: 1000, fsGroup: 2000}
resourceQuota: {enabled: true, pods: 2000000}
podMonitor: {enabled: true, labels: {team: own}}`)))
		for kind, text := range objects {
			var object metav1.PartialObjectMetadata
			Expect(json.Unmarshal([]byte(text), &object)).To(Succeed())
			Expect(text).NotTo(ContainSubstring("kube-system"))
			Expect(object.Namespace == "123").NotTo(Equal(strings.HasPrefix(kind, "Cluster")), kind)
			Expect(object.Labels).To(HaveKeyWithValue("app.kubernetes.io/name", addonName))
			Expect(object.Labels["team"] == "net").To(Equal(kind != "PodMonitor"), kind)
		}
		var daemonSet appsv1.DaemonSet
		Expect(yaml.UnmarshalStrict([]byte(objects["DaemonSet"]), &daemonSet)).To(Succeed())
		pod := daemonSet.Spec.Template
		Expect(daemonSet.Spec.Selector.MatchLabels).To(HaveLen(1), "a selector cannot be changed")
		Expect(pod.Labels).To(Equal(map[string]string{"app.kubernetes.io/name": addonName, "team": "net", "tier": "node"}))
		Expect(pod.Spec.ImagePullSecrets).To(Equal([]v1.LocalObjectReference{{Name: "a"}, {Name: "b"}, {Name: "c"}}))
		Expect(pod.Spec.Containers[0].Image).To(HaveSuffix(":v1@" + digest))
		Expect(pod.Spec.Containers[0].Args).To(ContainElements("--vmodule=a=4,b=2", "--handover-secret=123/"+addonName))
		Expect(json.Marshal(pod.Spec.SecurityContext)).To(MatchJSON(
			`{"runAsUser": 1000, "runAsGroup": 65532, "runAsNonRoot": true, "fsGroup": 2000, "seccompProfile": {"type": "RuntimeDefault"}}`))
		Expect(objects["ResourceQuota"]).To(And(ContainSubstring(`"pods":"2000000"`), ContainSubstring(`"values":["system-node-critical"]`)))
	})

	It("gives arguments that the add-on takes, and a dashboard and alerts whose every metric it exports", func(ctx context.Context) {
		needProgram("promtool", "prometheus")
		f := newFixture(ctx, mode, cluster.IPv4Only)
		pod := f.addBackend(ctx, f.remote)
		s := f.addServiceFor(ctx, pod, alsoOver(v1.ProtocolUDP))
		values := `{udp: true, nodePortAddresses: [127.0.0.1/32], publish: ["localhost:8000=default/` + s.Name + `:80"], logging: {verbosity: 2, format: json},
  metrics: {port: 9100}, podMonitor: {enabled: true, labels: {release: x}}, prometheusRule: {enabled: true}, dashboard: {enabled: true}}`
		addon := f.addonNew(ctx)
		addon.command.Args = addon.outsidePaths(addonReplace(addonReplace(chartPod(ctx, values).Containers[0].Args, "$(NODE_NAME)", f.local.Name), "$(NODE_IP)", f.local.IPv4().String()))
		addon.start().awaitReady(ctx)
		f.expectAnswer(ctx, "udp", pod, s.addr())
		exported := must(f.remote.Metrics(ctx, f.local.IPv4().String()+":9100"))

		objects := objectsIn(must(chartRender(ctx, values)))
		Expect(objects["PodMonitor"]).To(And(ContainSubstring(`"release":"x"`), ContainSubstring(`"${1}:9100"`)))
		var rule struct{ Spec json.RawMessage }
		var configMap v1.ConfigMap
		var dashboard struct {
			Panels []struct{ Targets []struct{ Expr string } }
		}
		Expect(json.Unmarshal([]byte(objects["PrometheusRule"]), &rule)).To(Succeed())
		Expect(json.Unmarshal([]byte(objects["ConfigMap"]), &configMap)).To(Succeed())
		Expect(json.Unmarshal([]byte(configMap.Data[addonName+".json"]), &dashboard)).To(Succeed())
		Expect(dashboard.Panels).NotTo(BeEmpty())
		names := regexp.MustCompile(`kubeproxy_\w+`)
		for _, name := range names.FindAllString(string(rule.Spec)+objects["ConfigMap"], -1) {
			Expect(exported).To(HaveKey(name))
		}

		By("having promtool see that a surge changes no panel")
		queries := "groups:\n- name: dashboard\n  rules:\n"
		for i, panel := range dashboard.Panels {
			Expect(panel.Targets).To(ConsistOf(HaveField("Expr", MatchRegexp(names.String()))))
			// The query of the node "alone", less that of "surging", which has a second pod with the same series.
			query := strings.ReplaceAll(panel.Targets[0].Expr, "$__rate_interval", "5m")
			difference := fmt.Sprintf("(%s) - (%s)", strings.ReplaceAll(query, "$instance", "alone"), strings.ReplaceAll(query, "$instance", "surging"))
			queries += fmt.Sprintf("  - {record: panel, labels: {id: '%d'}, expr: %q}\n", i, difference)
		}
		dir, tests := GinkgoT().TempDir(), must(os.ReadFile("testdata/alerts_test.yaml"))
		for name, content := range map[string][]byte{"queries.yaml": []byte(queries), "alerts.yaml": rule.Spec, "tests.yaml": tests} {
			Expect(os.WriteFile(filepath.Join(dir, name), content, 0o644)).To(Succeed())
		}
		writeFile(dir, "surge.yaml", surgeTest(names.FindAllString(objects["ConfigMap"], -1), len(dashboard.Panels)))
		packageRun(ctx, dir, nil, "promtool", "test", "rules", "surge.yaml")

		By("having it see each alert fire, and stay quiet")
		packageRun(ctx, dir, nil, "promtool", "test", "rules", "tests.yaml")
		for _, alert := range regexp.MustCompile(`"alert":"(\w+)"`).FindAllStringSubmatch(string(rule.Spec), -1) {
			Expect(string(tests)).To(ContainSubstring(`alertname="%s"`, alert[1]))
		}
	})
}, own)

// surgeTest is for "promtool test rules". It wants a difference of 0 from each panel.
func surgeTest(metrics []string, panels int) string {
	test := "rule_files: [queries.yaml]\ntests:\n- interval: 1m\n  input_series:\n"
	for _, metric := range slices.Compact(slices.Sorted(slices.Values(metrics))) {
		for _, target := range []string{`instance="alone", pod="a"`, `instance="surging", pod="old"`, `instance="surging", pod="new"`} {
			for _, bucket := range []string{"1", "+Inf"} {
				values := "1+1x10"
				if strings.HasSuffix(metric, "_synced") {
					values = "0x10"
				}
				test += fmt.Sprintf("  - {series: '%s{%s, le=%q}', values: '%s'}\n", metric, target, bucket, values)
			}
		}
	}
	return test + fmt.Sprintf("  promql_expr_test:\n  - {expr: count(panel == 0), eval_time: 10m, exp_samples: [{labels: '{}', value: %d}]}\n", panels)
}

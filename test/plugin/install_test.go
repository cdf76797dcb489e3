//go:build linux

package plugin

import (
	"bufio"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// expectOnePodEach wants a ready pod on each node, and no other pod.
func (f *fixture) expectOnePodEach(nodes ...string) {
	f.t.Helper()
	var have []string
	for _, pod := range f.pods() {
		f.Expect(fleet.Ready(pod)).To(BeTrue(), pod.Name)
		have = append(have, pod.Spec.NodeName)
	}
	f.Expect(have).To(ConsistOf(nodes))
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

func TestUpgradesKeepWhatOneRollbackNeedsAndNoMore(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	f.kubelets.add("b", node{})
	var used [][]string
	var archive string
	for _, version := range []string{"v1", "v2", "v3"} {
		archive = f.archive(version, "amd64")
		f.Expect(f.run("plugin install --archive " + archive)).To(And(
			ContainSubstring("Version %s for amd64 will start in the image %s", version, pause),
			ContainSubstring("2 of 2 nodes ready"),
			HaveSuffix("ok      a, b: version v1, ports: 1 serving")))
		f.expectOnePodEach("a", "b")
		used = append(used, f.partsInUse())
	}
	f.Expect(f.parts()).To(And(HaveLen(6), ConsistOf(union(used[1], used[2]))))
	f.Expect(f.kubelets.nodesLeftWithoutPod()).To(BeEmpty())
	f.Expect(f.run("kubectl get configmaps -A -l " + manifest.PartSelector + " -o jsonpath='{.items[*].immutable}'")).To(Equal("true true true true true true"))

	before := f.objects()
	f.Expect(f.run("plugin install --archive " + archive)).NotTo(ContainSubstring("Uploading"))
	f.Expect(f.objects()).To(Equal(before))

	f.run("kubectl -n kube-system rollout undo daemonset/" + addon)
	f.Expect(f.partsInUse()).To(Equal(used[1]))
	f.fail("kubectl -n kube-system rollout undo --to-revision=1 daemonset/" + addon)
}

func TestEachArchitectureIsServedAndNoMoveLeavesANodeWithoutAPod(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("intel", node{})
	f.kubelets.add("arm-1", node{arch: "arm64"})
	f.kubelets.add("arm-2", node{arch: "arm64"})
	f.kubelets.add("windows", node{labels: map[string]string{v1.LabelOSStable: "windows"}, images: []string{"test.invalid/windows:1"}})
	f.run("kubectl apply -k deploy/redirect; kubectl -n kube-system rollout status daemonset/" + addon)

	f.Expect(f.refuse("plugin install --reset-values --archive " + f.archive("v1", "amd64"))).To(ContainSubstring("the node arm-1 is arm64"))
	both := f.archive("v1", "amd64", "arm64")
	f.Expect(f.refuse("plugin install --archive " + both)).To(MatchRegexp("would lose: .*--kernel-redirect, the capability BPF"))

	f.run("plugin install --reset-values --archive " + both)
	f.expectOnePodEach("intel", "arm-1", "arm-2")
	f.Expect(f.daemonSet(addon).Spec.Template.Spec.NodeSelector).To(HaveKeyWithValue(v1.LabelArchStable, "arm64"))
	for _, pod := range f.pods() {
		f.Expect(pod.Spec.Containers[0].SecurityContext.Capabilities.Add).To(BeEmpty())
		join := f.run("kubectl -n kube-system get configmap " + manifest.PartsOf(pod.Spec)[0] + " -o jsonpath='{.binaryData.part}' | base64 -d | od -An -tu1 -j18 -N1")
		f.Expect(join).To(Equal(map[string]string{"intel": "62", "arm-1": "183", "arm-2": "183"}[pod.Spec.NodeName]), "the ELF machine")
	}

	f.run("plugin install --from-image --set image.tag=v1")
	f.expectOnePodEach("intel", "arm-1", "arm-2")
	f.Expect(f.pods()).To(HaveEach(HaveField("Spec.InitContainers", BeEmpty())))
	f.Expect(f.kubelets.nodesLeftWithoutPod()).To(BeEmpty())
}

func TestNodeOfAnotherArchitectureServesWhenItJoins(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("intel", node{})
	both := f.archive("v1", "amd64", "arm64")
	f.run("plugin install --arch amd64 --archive " + both)
	f.Expect(f.parts()).To(HaveLen(4))
	f.run("plugin install --archive " + both)
	f.kubelets.add("arm", node{arch: "arm64"})
	f.Eventually(f.try).WithArguments("plugin status").Should(HavePrefix("ok      arm, intel:"))
}

func TestInterruptedInstallIsFinishedByTheNext(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	f.run("plugin install --archive " + f.archive("v1", "amd64"))
	old, first := f.pods()[0].Name, f.partsInUse()
	f.kubelets.set("a", node{stuck: true})
	// Of two outdated pods the controller keeps the older, which it knows only to the second.
	f.Eventually(time.Now).Should(BeTemporally(">", f.pods()[0].CreationTimestamp.Add(time.Second)))

	f.Expect(f.fail("plugin install --timeout=3s --archive " + f.archive("broken", "amd64"))).To(ContainSubstring("no progress in 3s"))
	f.Eventually(f.try).WithArguments("plugin status").Should(MatchRegexp(
		`^ok .* a rollout waits: pod \S+ is in CreateContainerError: no space left \[2Jon device$`))

	install := "kubectl localhost-nodeport install --archive " + f.archive("v2", "amd64")
	for step, signal := range map[string]os.Signal{"Uploading": os.Kill, "0 of 1 nodes ready": os.Interrupt} {
		// Whichever comes second may have nothing to upload, and is ended while it waits.
		cmd := command(t.Context(), "exec "+install)
		lines := bufio.NewScanner(must(cmd.StderrPipe()))
		check(cmd.Start())
		for lines.Scan() && !strings.Contains(lines.Text(), step) && !strings.Contains(lines.Text(), "nodes ready") {
		}
		check(cmd.Process.Signal(signal))
		f.Expect(cmd.Wait()).To(HaveOccurred())
		f.Expect(f.pods()).To(ContainElement(And(HaveField("Name", old), Satisfy(fleet.Ready))))
		f.Expect(f.parts()).To(ContainElements(first))
	}

	f.Eventually(f.pods).Should(ConsistOf(HaveField("Name", old), WithTransform(
		func(pod v1.Pod) []string { return manifest.PartsOf(pod.Spec) }, ContainElements(f.partsInUse()))))
	f.kubelets.set("a", node{})
	f.run(install)
	f.expectOnePodEach("a")
	f.Expect(f.parts()).To(And(HaveLen(6), ContainElements(f.partsInUse())))
	f.Expect(f.kubelets.nodesLeftWithoutPod()).To(BeEmpty())
}

func TestValuesAreKeptUntilOthersAreGiven(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	install := "plugin install --archive " + f.archive("v1", "amd64")
	args := func() []string { return f.daemonSet(addon).Spec.Template.Spec.Containers[0].Args }

	f.run(`printf 'udp: true\nlogging: {verbosity: 1}\ndashboard: {enabled: true}' | ` + install + " -f - --set logging.verbosity=2 --set-string commonLabels.team=1")
	f.Expect(f.run("kubectl get -A configmaps -o name -l team=1 | wc -l")).To(Equal("5"))
	f.run(`kubectl -n kube-system patch secret ` + addon + ` -p '{"stringData": {"key.v1": "kept"}}'`)
	f.Expect(f.run(install)).To(ContainSubstring("Keeping the values"))
	f.Expect(args()).To(ContainElements("-v=2", ContainSubstring("UDPProxy=true")))
	f.Expect(f.objects()).To(ContainElement("configmaps/" + addon + "/0"))

	f.Expect(f.refuse(install + " --set upd=true")).To(ContainSubstring("upd"))
	f.Expect(f.refuse(install + " --set podMonitor.enabled=true")).To(ContainSubstring("install the Prometheus Operator"))
	f.Expect(f.refuse(install + " --set resources.requests.memory=1Gi")).To(ContainSubstring("less than or equal to memory limit"))

	f.run(install + " --reset-values")
	f.Expect(args()).NotTo(ContainElement("-v=2"))
	f.Expect(f.objects()).NotTo(ContainElement("configmaps/" + addon + "/0"))
	f.Expect(f.run("kubectl get -A configmaps -o name -l team=1")).To(BeEmpty())
	f.Expect(f.run("kubectl -n kube-system get secret " + addon + ` -o jsonpath='{.data.key\.v1}' | base64 -d`)).To(Equal("kept"))
}

func TestDryRunPrintsWhatKubectlCanApply(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	archive, file := f.archive("v1", "amd64"), t.TempDir()+"/objects.yaml"
	f.run("plugin install --dry-run --archive " + archive + " >" + file)
	f.Expect(f.objects()).To(BeEmpty())
	f.run("KUBECONFIG=/missing plugin install --dry-run --base-image " + pause + " --archive " + archive + " | cmp - " + file)

	f.run("kubectl apply --server-side -f " + file)
	f.Eventually(f.try).WithArguments("plugin status").Should(HavePrefix("ok"))
	pod := f.pods()[0].Name
	f.run("plugin install --archive " + archive)
	f.Expect(f.pods()).To(ConsistOf(HaveField("Name", pod)))
}

func TestDryRunGivesTheUsualNameToTheFirstArchitecture(t *testing.T) {
	f := newFixture(t)
	render := "plugin install --dry-run --base-image " + pause + " --archive " + f.archive("v1", "amd64", "arm64")
	for arches, second := range map[string]string{"amd64,arm64": "arm64", "arm64,amd64,arm64": "amd64"} {
		f.Expect(f.run(render + " --arch " + arches + " | grep -E '^  name: " + addon + "-a..64$'")).To(Equal("name: " + addon + "-" + second))
	}
}

func TestZarfPackageInstallsFromItsOwnFiles(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	var zarf struct {
		Components []struct {
			Files   []struct{ Source, Target string }
			Actions struct {
				OnDeploy struct{ After []struct{ Cmd string } }
			}
		}
	}
	check(yaml.Unmarshal(must(os.ReadFile(checkout+"/deploy/examples/zarf.yaml")), &zarf))
	const program = "kubectl-localhost_nodeport"
	sources := map[string]string{program: must(exec.LookPath(program)), "add-on.tar": f.archive("v1", "amd64")}
	script := "cd " + t.TempDir()
	for _, file := range zarf.Components[0].Files {
		script += "; install -D " + sources[file.Source] + " " + file.Target
	}
	f.run(script + "; " + zarf.Components[0].Actions.OnDeploy.After[0].Cmd)
	f.expectOnePodEach("a")
}

func TestInstallNamesASilentNodeAndServesTheRest(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	f.kubelets.add("dead", node{})
	f.kubelets.silence(f, "dead")
	f.Expect(f.fail("plugin install --archive " + f.archive("v1", "amd64"))).To(And(
		ContainSubstring("ok      a:"), ContainSubstring("FAILED  dead: its kubelet has stopped reporting")))
}

func TestBrokenNodeHoldsUpNoOtherArchitectureAndIsNamed(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("intel", node{})
	f.kubelets.add("broken", node{arch: "arm64", stuck: true, keepsPods: true})
	f.Expect(f.fail("plugin install --timeout=5s --archive " + f.archive("v1", "amd64", "arm64"))).To(ContainSubstring("no progress in 5s"))
	f.Eventually(f.try).WithArguments("plugin status --node intel").Should(HavePrefix("ok      intel:"))
	f.Eventually(f.pods).Should(ContainElement(HaveField("Spec.NodeName", "broken")))

	var fix string
	f.Eventually(func() (named bool) {
		_, fix, named = strings.Cut(f.fail("plugin uninstall --timeout=2s"), "If the node broken cannot end its pod, run: ")
		return named
	}).Should(BeTrue())
	fix, _, _ = strings.Cut(fix, "\n")
	f.run(fix + "; plugin uninstall")
	f.Expect(f.objects()).To(BeEmpty())
}

func TestNodesThatRunNoDaemonSetAreLeftOut(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	f.kubelets.add("fargate", node{stuck: true, labels: map[string]string{"eks.amazonaws.com/compute-type": "fargate"}})
	f.kubelets.add("virtual", node{stuck: true, labels: map[string]string{"type": "virtual-kubelet"}})
	f.run("plugin install --timeout=30s --archive " + f.archive("v1", "amd64"))
	f.expectOnePodEach("a")
	f.Expect(f.run("plugin status")).To(HavePrefix("ok      a:"))
}

func TestSettingsFromAnotherToolAreNotLostUnasked(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	install := "plugin install --archive " + f.archive("v1", "amd64")
	template := "helm template -n kube-system charts/" + addon +
		" --set dashboard.enabled=true,podAnnotations.team=a,podLabels.tier=b" +
		` --set-json 'affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms=[{"matchExpressions": [{"key": "gpu", "operator": "DoesNotExist"}]}]'`
	for _, apply := range []string{"kubectl apply", "kubectl apply --server-side --force-conflicts"} {
		f.run(install + " --reset-values; plugin install --from-image")
		f.run(template + " | " + apply + " -f -")
		f.Expect(f.refuse(install)).To(ContainSubstring("would lose: its ConfigMap, its affinity, the pod annotation team, the pod label tier. "), apply)
	}
}

func TestUninstallLeavesNothing(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	f.addNamespace("elsewhere")
	for _, install := range []string{
		"plugin install --set dashboard.enabled=true,resourceQuota.enabled=true,namespaceOverride=elsewhere --archive " + f.archive("v1", "amd64", "arm64"),
		"helm -n elsewhere install " + addon + " charts/" + addon + " --wait",
	} {
		f.run(install)
		f.Expect(f.refuse("plugin uninstall -n kube-system")).To(ContainSubstring("installed in elsewhere"))
		f.run("plugin status; plugin uninstall")
		f.Expect(f.pods()).To(BeEmpty())
		f.Expect(f.objects()).To(BeEmpty())
		f.Eventually(f.run).WithArguments("kubectl get -A -o name secrets,controllerrevisions").ShouldNot(ContainSubstring(addon))
	}

	// An uninstall that was interrupted has left no DaemonSet to show the namespace.
	f.run("helm template -n elsewhere charts/" + addon + " -s templates/rbac.yaml | kubectl apply -f -")
	f.Expect(f.run("plugin uninstall")).To(Equal("The add-on is gone from elsewhere. Objects deleted: 3"))
}

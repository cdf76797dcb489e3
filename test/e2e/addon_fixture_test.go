//go:build linux

package e2e

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	. "github.com/onsi/ginkgo/v2"
	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/kustomize/api/krusty"
	"sigs.k8s.io/kustomize/kyaml/filesys"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	addonName = "localhost-nodeport-proxy"
	// addonReleased is the add-on of the last release, which hack/lib.sh builds from this repository's history.
	addonReleased       = addonName + "-released"
	addonMetricsAddress = "127.0.0.1:10349"
	addonUDP            = "--feature-gates=" + udpGate + "=true"
	// addonCheckout is the root of the checkout, from the suite's directory.
	addonCheckout = "../.."
	// addonSecrets is where a pod finds its credentials. /run is the suite's own.
	addonSecrets = "/run/secrets/kubernetes.io/serviceaccount"
)

// addonManifest is a rendered kustomization.
type addonManifest struct {
	text      []byte
	daemonSet appsv1.DaemonSet
	role      rbacv1.ClusterRole
}

func addonRender(directory string) (*addonManifest, error) {
	resources, err := krusty.MakeKustomizer(krusty.MakeDefaultOptions()).Run(filesys.MakeFsOnDisk(), filepath.Join(addonCheckout, directory))
	if err != nil {
		return nil, err
	}
	m := &addonManifest{}
	for _, resource := range resources.Resources() {
		if object := map[string]any{"DaemonSet": &m.daemonSet, "ClusterRole": &m.role}[resource.GetKind()]; object != nil {
			if err := yaml.UnmarshalStrict([]byte(resource.MustYaml()), object); err != nil {
				return nil, err
			}
		}
	}
	m.text, err = resources.AsYaml()
	return m, err
}

func (m *addonManifest) pod() *v1.PodSpec         { return &m.daemonSet.Spec.Template.Spec }
func (m *addonManifest) container() *v1.Container { return &m.pod().Containers[0] }
func (m *addonManifest) uid() int                 { return int(*m.pod().SecurityContext.RunAsUser) }

// argsAndEnv returns what a kubelet would give the container on a node.
func (m *addonManifest) argsAndEnv(node *cluster.Node) (args, env []string) {
	GinkgoHelper()
	server := cluster.APIServerAddress(node.Stack)
	env = []string{"KUBERNETES_SERVICE_HOST=" + server.Addr().String(), fmt.Sprint("KUBERNETES_SERVICE_PORT=", server.Port())}
	args = slices.Clone(m.container().Args)
	for _, variable := range m.container().Env {
		Expect(variable.ValueFrom.FieldRef.FieldPath).To(Equal("spec.nodeName"), "the only variable that the suite can fill in")
		args = addonReplace(args, "$("+variable.Name+")", node.Name)
	}
	return args, env
}

func addonReplace(texts []string, old, replacement string) []string {
	var replaced []string
	for _, text := range texts {
		replaced = append(replaced, strings.ReplaceAll(text, old, replacement))
	}
	return replaced
}

var addonApplied *addonManifest

// addonDeploy applies deploy/, once, and puts its ServiceAccount's credentials
// where a pod has them.
func addonDeploy(ctx context.Context) *addonManifest {
	GinkgoHelper()
	if addonApplied == nil {
		m := must(addonRender("deploy"))
		Expect(testCluster.Apply(ctx, m.text)).To(Succeed())
		token := must(testCluster.ServiceAccountToken(ctx, m.daemonSet.Namespace, m.pod().ServiceAccountName))
		Expect(os.MkdirAll(addonSecrets, 0o755)).To(Succeed())
		Expect(os.WriteFile(addonSecrets+"/token", []byte(token), 0o644)).To(Succeed())
		Expect(os.WriteFile(addonSecrets+"/ca.crt", testCluster.Config.CAData, 0o644)).To(Succeed())
		addonApplied = m
	}
	return addonApplied
}

// addonPublicDir returns a new directory that every user can write to.
func addonPublicDir() string {
	GinkgoHelper()
	dir := must(os.MkdirTemp("", "public"))
	Expect(os.Chmod(dir, 0o777)).To(Succeed())
	return dir
}

// addonPod stands for one pod of the DaemonSet, on the local node.
type addonPod struct {
	*cluster.Process
	// command can be edited until the pod is started.
	command cluster.Command

	f        *fixture
	manifest *addonManifest
	// volume stands for the pod's emptyDir.
	volume string
}

// addonNew returns a pod with the DaemonSet's user and arguments, and more.
func (f *fixture) addonNew(ctx context.Context, more ...string) *addonPod {
	GinkgoHelper()
	p := &addonPod{f: f, manifest: addonDeploy(ctx), volume: addonPublicDir()}
	args, env := p.manifest.argsAndEnv(f.local)
	p.command = cluster.Command{Path: addonName, Args: append(p.outsidePaths(args), more...), Env: env, UID: p.manifest.uid()}
	return p
}

// addonStart starts a new pod, and waits until it is ready.
func (f *fixture) addonStart(ctx context.Context, more ...string) *addonPod {
	GinkgoHelper()
	return f.addonNew(ctx, more...).start().awaitReady(ctx)
}

// addonStartProgram is addonStart for any build of the add-on.
func (f *fixture) addonStartProgram(ctx context.Context, program string, more ...string) *addonPod {
	GinkgoHelper()
	if _, err := exec.LookPath(program); err != nil {
		skipLoudly(program + " is missing; run the suite through make, in a full clone")
	}
	p := f.addonNew(ctx, more...)
	p.command.Path = program
	return p.start().awaitReady(ctx)
}

func (p *addonPod) outsidePaths(args []string) []string {
	return addonReplace(args, p.manifest.container().VolumeMounts[0].MountPath, p.volume)
}

// start makes the pod the fixture's proxy. After a kill, it restarts the container.
func (p *addonPod) start() *addonPod {
	GinkgoHelper()
	p.Process = p.f.track(must(p.f.local.Start(p.command)))
	p.f.proxy, p.f.metricsAddress = p.Process, addonMetricsAddress
	return p
}

func (p *addonPod) awaitReady(ctx context.Context) *addonPod {
	GinkgoHelper()
	ctx, cancel := context.WithTimeout(ctx, *patience)
	defer cancel()
	Expect(p.Await(ctx, p.ready)).To(Succeed())
	return p
}

func (p *addonPod) ready(ctx context.Context) error {
	return p.probe(ctx, "ready")
}

func (p *addonPod) live(ctx context.Context) error {
	return p.probe(ctx, "live")
}

// probe asks another question with the start-up probe's command. The error has
// what a kubelet would report.
func (p *addonPod) probe(ctx context.Context, question string) error {
	argv := append(p.outsidePaths(p.manifest.container().StartupProbe.Exec.Command), "--probe="+question)
	process, err := p.f.local.Start(cluster.Command{Path: filepath.Base(argv[0]), Args: argv[1:], UID: p.manifest.uid()})
	if err != nil {
		return err
	}
	if status, err := process.Wait(ctx); err != nil || status != 0 {
		return cmp.Or(err, errors.New(process.Log()))
	}
	return nil
}

// addonBesideStock starts a stock kube-proxy that leaves loopback alone.
func (f *fixture) addonBesideStock(ctx context.Context) *cluster.Process {
	GinkgoHelper()
	f.rulesCoverLoopback = f.mode == iptables
	return f.startKubeProxy(ctx, f.stock("--iptables-localhost-nodeports=false", "--iptables-min-sync-period=0"))
}

// addonProcStatus returns the first value of each field of a process's status,
// without leading zeros.
func addonProcStatus(pid int) map[string]string {
	GinkgoHelper()
	status := map[string]string{}
	for line := range strings.Lines(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))))) {
		if fields := strings.Fields(line); len(fields) > 1 {
			status[strings.TrimSuffix(fields[0], ":")] = cmp.Or(strings.TrimLeft(fields[1], "0"), "0")
		}
	}
	return status
}

// acceptOnLoopback lets a Service's TCP clients past kube-proxy's filter rules, for one spec.
func (f *fixture) acceptOnLoopback(ctx context.Context, s *service) {
	GinkgoHelper()
	rule := []string{"INPUT", "-w", "-i", "lo", "-p", "tcp", "--dport", fmt.Sprint(s.nodePort()), "-j", "ACCEPT"}
	for _, program := range []string{"iptables", "ip6tables"} {
		f.run(ctx, program, append([]string{"-I"}, rule...)...)
		DeferCleanup(func(ctx context.Context) { f.run(ctx, program, append([]string{"-D"}, rule...)...) })
	}
}

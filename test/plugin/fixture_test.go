//go:build linux

package plugin

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/gomega"
	appsv1 "k8s.io/api/apps/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/metadata"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	addon     = manifest.Name
	checkout  = "../.."
	pause     = "test.invalid/pause:3.10"
	installed = `daemonsets.apps configmaps secrets serviceaccounts resourcequotas
		roles.rbac.authorization.k8s.io rolebindings.rbac.authorization.k8s.io
		clusterroles.rbac.authorization.k8s.io clusterrolebindings.rbac.authorization.k8s.io`
)

var testCluster *cluster.Cluster

func TestMain(m *testing.M) {
	cluster.Isolate()
	testCluster = must(cluster.StartForKubelet(context.Background()))
	for variable, value := range map[string]string{
		"KUBECONFIG": testCluster.Kubeconfig, "KUBECACHEDIR": os.TempDir(),
		"HELM_CACHE_HOME": os.TempDir(), "HELM_CONFIG_HOME": os.TempDir(), "HELM_DATA_HOME": os.TempDir(),
	} {
		check(os.Setenv(variable, value))
	}
	SetDefaultEventuallyTimeout(time.Minute)
	SetDefaultEventuallyPollingInterval(100 * time.Millisecond)
	m.Run()
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

// fixture is the cluster with no add-on and no node. The tests take turns with it.
type fixture struct {
	*WithT
	t        *testing.T
	kubelets *kubelets
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{WithT: NewWithT(t), t: t, kubelets: startKubelets(t)}
	f.awaitServiceAccount(metav1.NamespaceSystem)
	t.Cleanup(func() {
		ctx, now := context.Background(), *metav1.NewDeleteOptions(0)
		for _, object := range listOurs() {
			check(object.client.Namespace(object.Namespace).Delete(ctx, object.Name, now))
		}
		check(testCluster.Client.CoreV1().Nodes().DeleteCollection(ctx, now, metav1.ListOptions{}))
		// The controller may be making one more.
		f.Eventually(func() []v1.Pod {
			pods := must(testCluster.Client.CoreV1().Pods("").List(ctx, metav1.ListOptions{})).Items
			for _, pod := range pods {
				_ = testCluster.Client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, now)
			}
			return pods
		}).MustPassRepeatedly(2).Should(BeEmpty())
	})
	return f
}

type object struct {
	metav1.ObjectMeta
	resource string
	client   metadata.Getter
}

// listOurs returns the objects that an install has made.
func listOurs() []object {
	var objects []object
	for _, kind := range strings.Fields(installed) {
		resource := schema.ParseGroupResource(kind).WithVersion("v1")
		client := metadata.NewForConfigOrDie(testCluster.Config).Resource(resource)
		for _, item := range must(client.List(context.Background(), fleet.Ours)).Items {
			objects = append(objects, object{item.ObjectMeta, resource.Resource, client})
		}
	}
	return objects
}

// awaitServiceAccount waits for what each pod's admission needs.
func (f *fixture) awaitServiceAccount(namespace string) {
	f.Eventually(testCluster.Client.CoreV1().ServiceAccounts(namespace).Get).
		WithArguments(context.Background(), "default", metav1.GetOptions{}).ShouldNot(BeNil())
}

func (f *fixture) addNamespace(name string) {
	f.run("kubectl create namespace " + name)
	f.awaitServiceAccount(name)
}

// command is a script at the root of the checkout, in which "plugin" is ours.
func command(ctx context.Context, script string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "bash", "-euo", "pipefail", "-c", `plugin() { kubectl localhost-nodeport "$@"; }; `+script)
	cmd.Dir, cmd.WaitDelay = checkout, time.Second
	return cmd
}

func (f *fixture) try(script string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	defer cancel()
	out, err := command(ctx, script).CombinedOutput()
	f.t.Logf("$ %s\n%.3000s", script, out)
	return strings.TrimSpace(string(out)), err
}

// run returns the output of a script that must succeed.
func (f *fixture) run(script string) string {
	f.t.Helper()
	out, err := f.try(script)
	f.Expect(err).NotTo(HaveOccurred())
	return out
}

// fail returns the output of a script that must exit with 1.
func (f *fixture) fail(script string) string {
	f.t.Helper()
	out, err := f.try(script)
	f.Expect(err).To(MatchError("exit status 1"))
	return out
}

// refuse is fail for an install that must change nothing.
func (f *fixture) refuse(script string) string {
	f.t.Helper()
	before := f.objects()
	out := f.fail(script)
	f.Expect(f.objects()).To(Equal(before))
	return out
}

func (f *fixture) apply(format string, args ...any) {
	f.t.Helper()
	f.Expect(testCluster.Apply(context.Background(), fmt.Appendf(nil, format, args...))).To(Succeed())
}

// objects returns RESOURCE/NAME/GENERATION for each of the add-on's.
func (f *fixture) objects() []string {
	var objects []string
	for _, object := range listOurs() {
		objects = append(objects, fmt.Sprint(object.resource, "/", object.Name, "/", object.Generation))
	}
	return objects
}

func (f *fixture) daemonSet(name string) *appsv1.DaemonSet {
	return must(testCluster.Client.AppsV1().DaemonSets(metav1.NamespaceSystem).Get(context.Background(), name, metav1.GetOptions{}))
}

func (f *fixture) pods() []v1.Pod {
	return must(testCluster.Client.CoreV1().Pods("").List(context.Background(), fleet.Ours)).Items
}

// parts returns the names of the program's ConfigMaps.
func (f *fixture) parts() []string {
	var names []string
	for _, object := range listOurs() {
		if object.resource == "configmaps" && object.Name != addon {
			names = append(names, object.Name)
		}
	}
	return names
}

// partsInUse returns those that the first DaemonSet names.
func (f *fixture) partsInUse() []string {
	return manifest.PartsOf(f.daemonSet(addon).Spec.Template.Spec)
}

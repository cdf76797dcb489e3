//go:build linux

package plugin

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"testing"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
	"github.com/localhostproxy/localhostproxy/internal/status"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

func port(number uint16, state localhostproxy.PortState) status.Port {
	return status.Port{
		Address: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), number), Protocol: v1.ProtocolTCP,
		Service: "default/web", State: state, Cause: "Its cause.", Fix: "Its fix.",
	}
}

// installByKubectl shows that status needs nothing of the plugin's install.
func (f *fixture) installByKubectl() {
	f.run("kubectl apply -k deploy; kubectl -n kube-system rollout status daemonset/" + addon)
}

func TestStatusGroupsHealthyNodesAndGivesDetailsOfTheRest(t *testing.T) {
	f := newFixture(t)
	for i := range 5 {
		f.kubelets.add(fmt.Sprint("well-", i), node{})
	}
	f.kubelets.add("older", node{report: &status.Report{Version: "v0", Synced: true}})
	f.kubelets.add("taken", node{report: reportOf(port(30080, localhostproxy.BindFailed))})
	f.kubelets.add("ruled", node{report: reportOf(port(30080, status.Intercepted), port(30081, status.Intercepted))})
	f.kubelets.add("unsynced", node{report: &status.Report{Cause: "forbidden"}})
	f.kubelets.add("windows", node{labels: map[string]string{v1.LabelOSStable: "windows"}})
	f.installByKubectl()
	f.kubelets.add("joined", node{stuck: true})
	f.kubelets.add("left-out", node{labels: map[string]string{v1.LabelOSStable: "", "pool": "odd"}})

	f.Eventually(f.fail).WithArguments("plugin status").Should(MatchRegexp(`^ok      older: version v0, ports: 0 serving
ok      well-0, well-1, well-2 and 2 more: version v1, ports: 1 serving
FAILED  left-out: no DaemonSet of the add-on selects it.*
FAILED  joined: pod \S+ is in CreateContainerError: no space left .*
FAILED  taken: ports with a fault: 1 of 2
        127.0.0.1:30080 TCP default/web bind_failed
            Cause: Its cause.
            Fix:   Its fix.
FAILED  ruled: ports with a fault: 2 of 3
        127.0.0.1:30080 TCP default/web intercepted
        127.0.0.1:30081 TCP default/web intercepted
            Cause: Its cause.
            Fix:   Its fix.
FAILED  unsynced: the add-on has not synced: forbidden
Error: nodes with a fault: 5 of 11$`))

	f.Expect(f.run("plugin status --node well-1 --node well-4")).To(HavePrefix("ok      well-1, well-4: "))
	f.Expect(f.fail("plugin status -l pool=odd")).To(HaveSuffix("1 of 1"))
	f.Expect(f.fail("plugin status --node wel-1")).To(ContainSubstring(`no Linux node "wel-1"`))
	f.Expect(f.fail("plugin status -l pool=none")).To(ContainSubstring("no Linux node"))

	var survey fleet.Survey
	f.Expect(json.Unmarshal([]byte(f.fail("plugin status -o json --node taken,well-0 2>/dev/null")), &survey)).To(Succeed())
	f.Expect(survey.Healthy).To(BeFalse())
	f.Expect(survey.Nodes).To(HaveExactElements(
		And(HaveField("Healthy", false), HaveField("Status", ContainSubstring(`"bind_failed"`))),
		And(HaveField("Healthy", true), HaveField("Name", "well-0"))))
}

func TestServiceWithoutEndpointsFailsStatusOnlyWhenSelected(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{report: reportOf(
		port(30080, localhostproxy.NoEndpoints), port(30081, localhostproxy.EndpointsFailing), port(30082, localhostproxy.ProtocolDisabled))})
	f.installByKubectl()
	f.Expect(f.run("plugin status")).To(HaveSuffix("1 serving, 1 endpoints_failing, 1 no_endpoints, 1 protocol_disabled"))
	f.Expect(f.run("plugin status --port 31999")).To(HaveSuffix("ports: 1 serving"))
	for flags, want := range map[string]string{
		"--port 30080":              "no_endpoints",
		"--port 31999 --port 30081": "endpoints_failing",
		"--port 30082":              "port 30082 is not served",
		"--port 31999,30000":        "port 30000 is not served",
		"--port 97535":              "not between 1 and 65535",
	} {
		f.Expect(f.fail("plugin status " + flags)).To(ContainSubstring(want))
	}
}

func TestInstallAndStatusWaitForTheSelfCheck(t *testing.T) {
	f := newFixture(t)
	checking := reportOf(port(30080, localhostproxy.Serving))
	checking.Checking = true
	f.kubelets.add("a", node{})
	for _, script := range []string{"plugin install --archive " + f.archive("v1", "amd64"), "plugin status"} {
		f.kubelets.set("a", node{report: checking, later: reportOf(port(30080, status.Intercepted))})
		f.Expect(f.fail(script)).To(ContainSubstring("127.0.0.1:30080 TCP default/web intercepted"))
	}
}

func TestNodesThatHangAreNamedAndNotWaitedFor(t *testing.T) {
	f := newFixture(t)
	const hanging = 20
	for i := range hanging {
		f.kubelets.add(fmt.Sprint("hangs-", i), node{hangs: true})
	}
	f.kubelets.add("well", node{})
	f.installByKubectl()
	// One after another they would take 100 s.
	f.Expect(f.fail("timeout 60 kubectl localhost-nodeport status --timeout=5s")).To(And(
		HavePrefix("ok      well:"), MatchRegexp(`FAILED  hangs-7: asking pod \S+: no answer in 5s`), HaveSuffix("20 of 21")))
}

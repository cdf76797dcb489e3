//go:build linux

package e2e

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/onsi/ginkgo/v2"
	"github.com/onsi/ginkgo/v2/types"
	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	nftables = "nftables"
	iptables = "iptables"
	ipvs     = "ipvs"

	mainGate  = "LocalhostNodePortUserspaceProxy"
	udpGate   = "LocalhostNodePortUDPProxy"
	alphaGate = "KubeProxyNFTablesLocalhostNodePorts"

	mainGateOn  = "--feature-gates=" + mainGate + "=true"
	bothGatesOn = mainGateOn + "," + udpGate + "=true"

	ownLabel = "Own"
)

var (
	allModes = []string{nftables, iptables, ipvs}
	// nativeModes run on any kernel, and so at full speed.
	nativeModes = []string{nftables, iptables}
	allStacks   = []cluster.Stack{cluster.IPv4Only, cluster.IPv6Only, cluster.DualStack}

	// own marks specs about this project's gates, metrics, logs and add-on. The
	// others are about behaviour that any kube-proxy could have.
	own = Label(ownLabel)

	// needAlphaRejects matches the specs that expect kube-proxy to reject TCP on loopback, as only 1.37 does.
	needAlphaRejects = []string{"rules of kube-proxy's alpha gate", "serves beside reject rules", "reports a cgroup that holds the add-on"}

	kubeProxyBinary = flag.String("kube-proxy", cluster.OurKubeProxy, "The kube-proxy to test: a path, or a name on PATH.")
	kubeProxyArgs   = flag.String("kube-proxy-args", bothGatesOn,
		"The arguments that make it serve loopback. With any others than the default, the specs labelled "+ownLabel+" are left out.")
	neighbour = flag.String("neighbour", "",
		"A kube-proxy of another release, in place of the stock one. Unless there is a focus, only the add-on's specs run.")
	patience = flag.Duration("patience", slowness*30*time.Second, "How long a spec waits for a condition before it fails.")

	// slowness stretches time limits in an emulated guest.
	slowness = time.Duration(map[bool]int{false: 1, true: 4}[os.Getenv("LOCALHOSTPROXY_GUEST") != ""])

	testCluster *cluster.Cluster
)

func TestMain(m *testing.M) {
	cluster.Isolate()
	os.Exit(m.Run())
}

func TestE2E(t *testing.T) {
	RegisterFailHandler(Fail)
	SetDefaultEventuallyTimeout(*patience)
	SetDefaultEventuallyPollingInterval(slowness * 25 * time.Millisecond)
	// Without this, an Eventually that is given the spec's context never times out.
	EnforceDefaultTimeoutsWhenUsingContexts()

	suite, reporter := GinkgoConfiguration()
	if suite.LabelFilter == "" {
		t.Fatal("choose a mode with -ginkgo.label-filter, or run: make conformance")
	}
	if !hasOurGates() {
		suite.LabelFilter = fmt.Sprintf("(%s) && !%s", suite.LabelFilter, ownLabel)
	}
	if *neighbour != "" {
		cluster.StockKubeProxy = *neighbour
		suite.SkipStrings = append(suite.SkipStrings, needAlphaRejects...)
		if len(suite.FocusStrings) == 0 {
			suite.FocusStrings = []string{`\] (the )?add-on`}
		}
	}
	reporter.SilenceSkips = true
	RunSpecs(t, "Localhost NodePorts", Label("Feature:"+mainGate), suite, reporter)
}

// hasOurGates is false when the suite is pointed at another kind of kube-proxy.
func hasOurGates() bool { return *kubeProxyArgs == bothGatesOn }

// A spec with no mode would never run.
var _ = ReportAfterSuite("every spec has one mode", func(report Report) {
	for _, spec := range report.SpecReports {
		if spec.LeafNodeType.String() == "It" {
			modes := slices.DeleteFunc(spec.Labels(), func(label string) bool { return !slices.Contains(allModes, label) })
			Expect(modes).To(HaveLen(1), spec.FullText())
		}
	}
})

// The modes' outputs are interleaved, so each failure also gets one line, in the
// form that "go test" uses.
var _ = ReportAfterSuite("failures", func(report Report) {
	for _, spec := range report.SpecReports.WithState(types.SpecStateFailureStates) {
		message := strings.Join(strings.Fields(spec.Failure.Message+" "+spec.Failure.ForwardedPanic), " ")
		// A message that quotes a log has what went wrong at its end.
		if head, tail := 150, 750; len(message) > head+tail {
			message = message[:head] + " [...] " + message[len(message)-tail:]
		}
		location := spec.Failure.Location
		fmt.Printf("\n--- FAIL: %s (%s:%d): %s\n", cmp.Or(spec.FullText(), spec.LeafNodeType.String()), filepath.Base(location.FileName), location.LineNumber, message)
	}
})

var _ = BeforeSuite(func(ctx context.Context) {
	testCluster = must(cluster.Start(ctx))
})

// describeModes declares the specs of body once for each mode, under that
// mode's label. Specs that do not depend on the mode name just one.
func describeModes(text string, modes []string, body func(mode string), decorators ...any) bool {
	for _, mode := range modes {
		Describe(fmt.Sprintf("[%s] %s", mode, text), Label(mode), Offset(1), decorators, func() { body(mode) })
	}
	return true
}

// needProgram skips the spec if a program is missing. In CI it fails instead.
func needProgram(program, debianPackage string) {
	GinkgoHelper()
	if _, err := exec.LookPath(program); err != nil {
		skipLoudly(fmt.Sprintf("%s is missing; install the package %s", program, debianPackage))
	}
}

func skipLoudly(reason string) {
	GinkgoHelper()
	if os.Getenv("CI") == "true" {
		Fail(reason)
	}
	fmt.Printf("\n!!! SKIPPED: %s: %s\n", CurrentSpecReport().FullText(), reason)
	Skip(reason)
}

func must[T any](value T, err error) T {
	GinkgoHelper()
	Expect(err).NotTo(HaveOccurred())
	return value
}

var lastSerial int

// uniqueName returns a name that no host or object of this run has had.
func uniqueName(prefix string) string {
	lastSerial++
	return fmt.Sprintf("%s-%d", prefix, lastSerial)
}

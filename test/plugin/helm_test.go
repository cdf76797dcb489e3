//go:build linux

package plugin

import (
	"testing"

	. "github.com/onsi/gomega"
)

func TestHelmTakesOverFromThePluginByWayOfTheImage(t *testing.T) {
	f := newFixture(t)
	f.kubelets.add("a", node{})
	install := "plugin install --archive " + f.archive("v1", "amd64")
	f.run(install + "; plugin install --from-image")
	f.run("helm -n kube-system upgrade --install --wait --take-ownership --force-conflicts --set udp=true " + addon + " charts/" + addon)
	f.Eventually(f.pods).Should(ConsistOf(And(
		HaveField("Spec.InitContainers", BeEmpty()),
		HaveField("Spec.Containers", ConsistOf(HaveField("Args", ContainElement(ContainSubstring("UDPProxy=true"))))))))
	f.Expect(f.kubelets.nodesLeftWithoutPod()).To(BeEmpty())

	// The values that the plugin has stored are out of date now.
	f.Expect(f.refuse(install)).To(MatchRegexp("would lose: .*UDPProxy=true"))
	f.run("plugin uninstall")
}

package localhosthook

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
	proxyutil "k8s.io/kubernetes/pkg/proxy/util"
)

func TestGuardHasARuleForEachRunOfPortsAndEachRange(t *testing.T) {
	served := []netip.Addr{netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.1.1")}
	for name, test := range map[string]struct {
		list  []string
		ports []uint16
		want  []string
	}{
		"no port": {},
		"no list": {nil, []uint16{30005, 30001, 30000, 30001}, []string{
			"127.0.0.0/8 -p tcp --sport 30000:30001",
			"127.0.0.0/8 -p tcp --sport 30005:30005",
		}},
		"a list": {[]string{"localhost"}, []uint16{65535}, []string{
			"127.0.0.1/32 -p tcp --sport 65535:65535",
			"127.0.1.1/32 -p tcp --sport 65535:65535",
		}},
	} {
		hook := &Hook{mark: 1, guarded: guardedRanges(&kubeproxyconfig.KubeProxyConfiguration{NodePortAddresses: test.list}, served)}
		rules := proxyutil.NewLineBuffer()
		(*Hook)(nil).WriteGuard(rules, test.ports)
		hook.WriteGuard(rules, test.ports)
		var dropped []string
		for rule := range strings.Lines(rules.String()) {
			if rule, drops := strings.CutSuffix(rule, " -j DROP\n"); drops {
				_, source, _ := strings.Cut(rule, " -s ")
				dropped = append(dropped, source)
			}
		}
		if diff := cmp.Diff(test.want, dropped); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestGuardLetsOurOwnAnswersPassBeforeItDropsAny(t *testing.T) {
	hook := &Hook{mark: 0x4000, guarded: []netip.Prefix{ipv4Loopback}}
	rules := proxyutil.NewLineBuffer()
	hook.WriteGuard(rules, []uint16{30000})

	before, _, drops := strings.Cut(rules.String(), "-j DROP")
	if !drops || !strings.Contains(before, "--mark 0x4000/0x4000 -j RETURN") {
		t.Errorf("the rules are:\n%s", rules)
	}
}

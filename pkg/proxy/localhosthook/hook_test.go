package localhosthook

import (
	"errors"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-base/featuregate"
	"k8s.io/klog/v2"
	"k8s.io/kubernetes/pkg/proxy"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"
)

func only(on featuregate.Feature) func(featuregate.Feature) bool {
	return func(asked featuregate.Feature) bool { return asked == on }
}

func TestBackendGetsTheListItGetsWithoutTheFeature(t *testing.T) {
	for _, tc := range []struct {
		mode        kubeproxyconfig.ProxyMode
		typed, want []string
	}{
		{kubeproxyconfig.ProxyModeNFTables, nil, []string{"primary"}},
		{kubeproxyconfig.ProxyModeNFTables, []string{"localhost"}, []string{"localhost"}},
		{kubeproxyconfig.ProxyModeIPTables, nil, nil},
		{kubeproxyconfig.ProxyModeIPVS, nil, nil},
	} {
		set := NewSet(klog.Background(), &kubeproxyconfig.KubeProxyConfiguration{Mode: tc.mode, NodePortAddresses: tc.typed}, only(gate))
		if got := set.BackendAddresses(); !slices.Equal(got, tc.want) {
			t.Errorf("%s with %q: got %q, want %q", tc.mode, tc.typed, got, tc.want)
		}
	}
}

func TestPrimaryServesNothingEvenIfItExpandsToNothing(t *testing.T) {
	config := &kubeproxyconfig.KubeProxyConfiguration{Mode: kubeproxyconfig.ProxyModeNFTables, NodePortAddresses: []string{"primary"}}
	set := NewSet(klog.Background(), config, only(gate))
	config.NodePortAddresses = nil

	hook, err := set.Start(t.Context(), v1.IPv4Protocol, "node", nil)
	if err != nil {
		t.Fatal(err)
	}
	// A proxier takes a nil Hook to mean that the gate is off.
	if hook == nil || hook.proxy != nil {
		t.Errorf("got %+v, want a Hook without a proxy", hook)
	}
}

func TestWithoutTheGateOnlyTheServerRuns(t *testing.T) {
	set := NewSet(klog.Background(), &kubeproxyconfig.KubeProxyConfiguration{}, only("Another"))
	hook, err := set.Start(t.Context(), v1.IPv4Protocol, "node", nil)
	if hook != nil || err != nil {
		t.Fatalf("Start returned %v, %v", hook, err)
	}
	hook.Sync(nil, nil, nil, proxy.UpdateServiceMapResult{}, proxy.UpdateEndpointsMapResult{})

	want := errors.New("the server stopped")
	if err := set.Run(t.Context(), func() error { return want }); !errors.Is(err, want) {
		t.Errorf("Run returned %v, want %v", err, want)
	}
}

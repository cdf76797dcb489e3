package selfcheck

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

func TestFeatureIsReadFromTheMetricsThoughTheConfigurationListsNoGate(t *testing.T) {
	const (
		configz = `{"kubeproxy.config.k8s.io": {"mode": "nftables", "nodePortAddresses": ["localhost"]}}`
		others  = "# TYPE kubernetes_feature_enabled gauge\n" + `kubernetes_feature_enabled{name="AllBeta",stage="BETA"} 1` + "\n"
		gate    = others + `kubernetes_feature_enabled{name="KubeProxyNFTablesLocalhostNodePorts",`
	)
	for name, test := range map[string]struct {
		metrics string
		want    stockfeature.State
		fails   bool
	}{
		"1.36":                 {metrics: others, want: stockfeature.Off},
		"1.37":                 {metrics: gate + `stage="ALPHA"} 0`, want: stockfeature.Off},
		"1.37 with the gate":   {metrics: gate + `stage="ALPHA"} 1`, want: stockfeature.Alpha},
		"1.38":                 {metrics: gate + `stage="BETA"} 1`, want: stockfeature.Beta},
		"1.38 with it off":     {metrics: gate + `stage="BETA"} 0`, want: stockfeature.Off},
		"generally available":  {metrics: gate + `stage=""} 1`, want: stockfeature.Beta},
		"a page of other text": {metrics: "<html>", fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			pages := map[string]string{"/configz": configz, "/metrics": test.metrics + "\n"}
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.WriteString(w, pages[r.URL.Path])
			}))
			defer server.Close()
			got, err := askKubeProxy(t.Context(), server.URL)
			if got.feature != test.want || (err != nil) != test.fails {
				t.Errorf("got feature %d and error %v, want %+v", got.feature, err, test)
			}
		})
	}
}

func TestKubeProxysLastAnswerStandsWhileItIsSlowButNotOnceItHasGone(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, `{"kubeproxy.config.k8s.io": {"mode": "ipvs"}}`)
	}))
	defer server.Close()
	i := inspector{url: server.URL}
	i.inspect(t.Context())

	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	if got := i.inspect(expired).mode; got != "ipvs" {
		t.Errorf("after a timeout the mode is %q, want the last one", got)
	}
	server.Close()
	if got := i.inspect(t.Context()).mode; got != "" {
		t.Errorf("after a refusal the mode is %q, want none", got)
	}
}

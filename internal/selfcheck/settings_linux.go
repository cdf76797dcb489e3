package selfcheck

import (
	"context"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"k8s.io/component-base/featuregate"
	kubeproxyconfig "k8s.io/kubernetes/pkg/proxy/apis/config"

	"github.com/localhostproxy/localhostproxy/internal/stockfeature"
)

const (
	// kubeProxyURL is where kube-proxy shows its settings, unless its metrics are at another address.
	kubeProxyURL = "http://127.0.0.1:10249"
	askTimeout   = 5 * time.Second
	maxPageSize  = 1 << 20
)

// settings is the part of kube-proxy's configuration that bears on loopback.
type settings struct {
	Mode              kubeproxyconfig.ProxyMode
	NodePortAddresses []string
	IPTables          struct{ LocalhostNodePorts *bool }

	feature stockfeature.State
}

func askKubeProxy(ctx context.Context, url string) (settings, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	s, err := fetch(ctx, url+"/configz", readSettings)
	if err == nil && s.Mode == kubeproxyconfig.ProxyModeNFTables {
		// The configuration lists no gate that is on by default, and has no version.
		s.feature, err = fetch(ctx, url+"/metrics", readFeature)
	}
	return s, err
}

func fetch[T settings | stockfeature.State](ctx context.Context, url string, read func(io.Reader) (T, error)) (T, error) {
	var nothing T
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nothing, err
	}
	client := http.Client{
		Transport: &http.Transport{DisableKeepAlives: true},
		// Any program may hold that port.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	response, err := client.Do(request)
	if err != nil {
		return nothing, err
	}
	defer func() { _ = response.Body.Close() }()
	return read(io.LimitReader(response.Body, maxPageSize))
}

func readSettings(configz io.Reader) (settings, error) {
	var page struct {
		Settings settings `json:"kubeproxy.config.k8s.io"`
	}
	err := json.NewDecoder(configz).Decode(&page)
	return page.Settings, err
}

func readFeature(metrics io.Reader) (stockfeature.State, error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(metrics)
	if err != nil {
		return stockfeature.Off, err
	}
	samples, err := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	if err != nil {
		return stockfeature.Off, err
	}
	i := slices.IndexFunc(samples, func(s *model.Sample) bool {
		return s.Metric[model.MetricNameLabel] == "kubernetes_feature_enabled" &&
			s.Metric["name"] == stockfeature.Gate
	})
	switch {
	case i < 0 || samples[i].Value == 0:
		return stockfeature.Off, nil
	case samples[i].Metric["stage"] == model.LabelValue(featuregate.Alpha):
		return stockfeature.Alpha, nil
	default:
		return stockfeature.Beta, nil
	}
}

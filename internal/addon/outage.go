//go:build linux

package addon

import (
	"net/http"
	"sync/atomic"

	"k8s.io/klog/v2"
)

// outageReporter logs when the API server goes and when it is back. Informers
// retry a refused connection in silence, while the state they serve grows old.
type outageReporter struct {
	next   http.RoundTripper
	logger klog.Logger
	// watching is false during start-up, which has reports of its own.
	watching *atomic.Bool
	down     atomic.Bool
}

func (r *outageReporter) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := r.next.RoundTrip(request)
	switch {
	case !r.watching.Load() || request.Context().Err() != nil:
	case err != nil && !r.down.Swap(true):
		r.logger.Error(err, "Cannot reach the API server; serving the last known Services until it is back", "server", request.URL.Host)
	case err == nil && r.down.Swap(false):
		r.logger.Info("The API server answers again", "server", request.URL.Host)
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the transport, to close its connections.
func (r *outageReporter) WrappedRoundTripper() http.RoundTripper {
	return r.next
}

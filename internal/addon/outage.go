//go:build linux

package addon

import (
	"io"
	"net/http"
	"path"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"
)

// catchUpTime is how long after a watch has opened again its news is taken to have come.
// One that the server cannot resume ends much sooner.
const catchUpTime = 3 * time.Second

// linkState is what requests show of the link to the API server. Informers retry a refused
// connection in silence, while the state that they serve grows old.
type linkState struct {
	logger klog.Logger
	// watching is false during start-up, which has reports of its own.
	watching atomic.Bool
	down     atomic.Bool

	// mu guards interrupted. That has the resources whose watch has ended at some time, each
	// with when the next one opened, or zero while there is none.
	mu          sync.Mutex
	interrupted map[string]time.Time
}

// isCurrent reports whether the informers are known to have all the news of Services and EndpointSlices.
func (l *linkState) isCurrent() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, reopened := range l.interrupted {
		if reopened.IsZero() || time.Since(reopened) < catchUpTime {
			return false
		}
	}
	return true
}

func (l *linkState) noteWatchOpened(resource string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, was := l.interrupted[resource]; was {
		l.interrupted[resource] = time.Now()
	}
}

func (l *linkState) noteWatchEnded(resource string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.interrupted == nil {
		l.interrupted = map[string]time.Time{}
	}
	l.interrupted[resource] = time.Time{}
}

// noteResult logs when the API server goes and when it is back.
func (l *linkState) noteResult(server string, err error) {
	wasDown := l.down.Swap(err != nil)
	if err != nil && !wasDown {
		l.logger.Error(err, "Cannot reach the API server; serving the last known Services until it is back", "server", server)
	} else if err == nil && wasDown {
		l.logger.Info("The API server answers again", "server", server)
	}
}

// linkObserver tells a linkState of each request.
type linkObserver struct {
	next http.RoundTripper
	link *linkState
}

func (o *linkObserver) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := o.next.RoundTrip(request)
	if !o.link.watching.Load() || request.Context().Err() != nil {
		return response, err
	}
	o.link.noteResult(request.URL.Host, err)
	resource := path.Base(request.URL.Path)
	isWatch := request.URL.Query().Get("watch") == "true" && resource != "nodes"
	if isWatch && err == nil && response.StatusCode == http.StatusOK {
		o.link.noteWatchOpened(resource)
		ended := sync.OnceFunc(func() { o.link.noteWatchEnded(resource) })
		response.Body = watchBody{response.Body, ended}
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the transport, to close its connections.
func (o *linkObserver) WrappedRoundTripper() http.RoundTripper {
	return o.next
}

// watchBody calls ended when client-go closes it, which that does however a watch ends.
type watchBody struct {
	io.ReadCloser
	ended func()
}

func (b watchBody) Close() error {
	b.ended()
	return b.ReadCloser.Close()
}

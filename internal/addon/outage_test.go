//go:build linux

package addon

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"
)

type alwaysOK struct{}

func (alwaysOK) RoundTrip(*http.Request) (*http.Response, error) {
	return httptest.NewRecorder().Result(), nil
}

func TestViewIsNotCurrentFromTheEndOfAWatchUntilTheNextHasLasted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		link := &linkState{}
		link.watching.Store(true)
		observer := &linkObserver{next: alwaysOK{}, link: link}
		open := func(target string) (end func() error) {
			response, _ := observer.RoundTrip(httptest.NewRequest(http.MethodGet, target, nil))
			return response.Body.Close
		}
		want := func(when string, current bool) {
			t.Helper()
			if link.isCurrent() != current {
				t.Errorf("%s it counts as current: %t", when, !current)
			}
		}
		const services = "/api/v1/services?watch=true"
		end := open(services)
		_ = open("/api/v1/services")()
		want("with the first watch open", true)
		_ = end()
		time.Sleep(time.Minute)
		want("with no watch", false)
		open(services)
		want("as the next opens", false)
		time.Sleep(catchUpTime)
		want("once that has lasted", true)
	})
}

package localhostproxy

import (
	"testing"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

// addonFixture is one whose Proxy is an Addon's.
type addonFixture struct {
	*fixture
	addon *Addon
	// stale is set if it takes over with a view that may be out of date.
	stale bool
}

func (f *addonFixture) asAddon(s *settings) {
	s.startPath = func(p *Proxy, options ports.Options) (table *ports.Table, err error) {
		f.addon, err = extend(p, options)
		if err != nil {
			return nil, err
		}
		return f.addon.table, nil
	}
}

func startAddon(t testing.TB, options ...option) *addonFixture {
	t.Helper()
	f := &addonFixture{}
	f.fixture = start(t, append(options, f.asAddon)...)
	return f
}

func startAnotherAddon(t testing.TB, options ...option) *addonFixture {
	t.Helper()
	f := &addonFixture{}
	f.fixture = startAnother(t, append(options, f.asAddon)...)
	return f
}

package localhostproxy

import (
	"net/netip"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestBadConfigIsNamed(t *testing.T) {
	for want, config := range map[string]Config{
		`family ""`:           {},
		`family "IPv5"`:       {Family: "IPv5"},
		"0.0.0.0 is not":      {Family: v1.IPv4Protocol, Addresses: parseAddrs("127.0.0.1 0.0.0.0")},
		":: is not":           {Family: v1.IPv6Protocol, Addresses: parseAddrs("::")},
		"192.0.2.7 is not":    {Family: v1.IPv4Protocol, Addresses: parseAddrs("192.0.2.7")},
		"::1 is not an IPv4":  {Family: v1.IPv4Protocol, Addresses: parseAddrs("::1")},
		"::ffff:127.0.0.1 is": {Family: v1.IPv6Protocol, Addresses: parseAddrs("::ffff:127.0.0.1")},
		"invalid IP is not":   {Family: v1.IPv4Protocol, Addresses: []netip.Addr{{}}},
	} {
		if p, err := New(t.Context(), config); p != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("New(%+v) = %v, %v; want an error with %q", config, p, err, want)
		}
	}
}

func TestNilProxyNeedsNoCheck(t *testing.T) {
	defer func() {
		if cause := recover(); cause != nil {
			t.Errorf("a nil Proxy panicked: %v", cause)
		}
	}()
	var p *Proxy
	p.Sync(nil, nil, nil, nil)
	Shutdown(t.Context(), p)
}

package status

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

func TestTableHasTheCauseUnderAFaultAndOnlyPrintableText(t *testing.T) {
	r := Report{Version: "v1", Node: "node", Synced: true, Ports: []Port{
		{Address: netip.MustParseAddrPort("[::1]:31999"), Protocol: "TCP", Service: "a/b:\x1b[2J\tx\n", State: Intercepted, Endpoints: 1, Cause: "Why\u202e.", Fix: "How."},
		{Address: netip.MustParseAddrPort("127.0.0.1:30080"), Protocol: "UDP", Service: "shop/web", State: localhostproxy.Serving, Endpoints: 2, Connections: 5},
	}}
	r.Sort()
	var got strings.Builder
	if err := r.WriteTable(&got); err != nil {
		t.Fatal(err)
	}
	const want = `Version v1 on node node: synced

ADDRESS          PROTOCOL  SERVICE             STATE        ENDPOINTS  CONNECTIONS
127.0.0.1:30080  UDP       shop/web            serving      2          5
[::1]:31999      TCP       "a/b:\x1b[2J\tx\n"  intercepted  1          0
    Cause: "Why\u202e."
    Fix:   How.
`
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Error(diff)
	}
}

func TestEveryStateIsAFaultButServingAndThoseOfProtocols(t *testing.T) {
	for state, fault := range map[localhostproxy.PortState]bool{
		"serving": false, "protocol_disabled": false, "protocol_unsupported": false,
		"no_endpoints": true, "endpoints_failing": true, "bind_failed": true, "intercepted": true,
	} {
		if err := (Report{Synced: true, Ports: []Port{{State: state}}}).Verdict(); (err != nil) != fault {
			t.Errorf("the verdict on %s is %v", state, err)
		}
	}
	if (Report{}).Verdict() == nil {
		t.Error("a process that has not synced has no fault")
	}
}

func TestTableSaysWhatTheRedirectLeavesToTheRelay(t *testing.T) {
	r := Report{Version: "v1", Node: "node", Synced: true, Redirect: &Redirect{Attached: true, Gap: "some"}, Ports: []Port{
		{Address: netip.MustParseAddrPort("[::1]:30080"), Protocol: "TCP", Service: "a/b", State: localhostproxy.Serving, NotRedirected: "Why."},
		{Address: netip.MustParseAddrPort("[::1]:30081"), Protocol: "TCP", Service: "a/c", State: localhostproxy.Serving, NotRedirected: "Some.", Redirected: true},
	}}
	var got strings.Builder
	if err := r.WriteTable(&got); err != nil {
		t.Fatal(err)
	}
	const want = `Version v1 on node node: synced
The kernel redirect misses some clients: some

ADDRESS      PROTOCOL  SERVICE  STATE                ENDPOINTS  CONNECTIONS
[::1]:30080  TCP       a/b      serving              0          0
    Note:  Why.
[::1]:30081  TCP       a/c      serving, redirected  0          0
`
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Error(diff)
	}
}

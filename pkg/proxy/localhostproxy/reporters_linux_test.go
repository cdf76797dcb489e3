package localhostproxy

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/events"
	"k8s.io/component-base/metrics/testutil"
	"k8s.io/klog/v2/ktesting"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/link"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy/internal/ports"
)

func bufferedReporting(recorder events.EventRecorder) (*reporting, ktesting.Buffer) {
	registerMetrics()
	logger := ktesting.NewLogger(ktesting.NopTL{}, ktesting.NewConfig(ktesting.BufferLogs(true), ktesting.Verbosity(0)))
	config := Config{Family: v1.IPv4Protocol, NodeName: "node-a", Recorder: recorder}
	return newReporting(logger, config), logger.GetSink().(ktesting.Underlier).GetBuffer()
}

func TestTakenPortIsCountedAndHasAnEventAtEachEnd(t *testing.T) {
	recorder := events.NewFakeRecorder(10)
	common, _ := bufferedReporting(recorder)
	r := newPortReporter(common)
	port := ports.Port{
		Socket:  link.Socket{Address: netip.MustParseAddrPort("127.0.0.1:30080"), Protocol: link.TCP},
		Service: link.Service{Namespace: "shop", Name: "web"},
		Cause:   unix.EADDRINUSE,
	}
	change := func(to ports.State, wantUnbound float64) {
		t.Helper()
		from := port.State
		port.State = to
		r.StateChanged(port, from)
		got, err := testutil.GetGaugeMetricValue(unservedPorts.WithLabelValues("IPv4", "TCP", reasonBindFailed))
		if err != nil || got != wantUnbound {
			t.Errorf("once the port is %s, %v count as unbound, with error %v", to, got, err)
		}
	}
	change(ports.Unbound, 1)
	r.Overdue([]ports.Port{port})
	change(ports.Accepting, 0)
	change(ports.Closed, 0)

	close(recorder.Events)
	for _, want := range []string{"address already in use. Stop the program", "shop/web has 127.0.0.1:30080/TCP on node node-a again", ""} {
		if got := <-recorder.Events; !strings.Contains(got, want) || (got == "") != (want == "") {
			t.Errorf("got the Event %q, want one with %q", got, want)
		}
	}
}

func TestFaultOfManyClientsIsLoggedOnceForEachService(t *testing.T) {
	common, log := bufferedReporting(nil)
	r := newTCPReporter(common)
	for range 100 {
		for _, name := range []string{"web", "db"} {
			r.TurnedAway(link.Link{Service: link.Service{Namespace: "shop", Name: name}}, unix.ECONNREFUSED)
		}
	}
	for _, name := range []string{"shop/web", "shop/db"} {
		if got := strings.Count(log.String(), name); got != 1 {
			t.Errorf("%d lines name %s:\n%s", got, name, log)
		}
	}
}

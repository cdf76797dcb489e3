package localhostproxy

import (
	"strings"
	"testing"
	"time"

	"k8s.io/component-base/metrics/legacyregistry"
)

// Series that count failures are moved by the tests of those failures.
func TestMetricsFollowPortsAndTraffic(t *testing.T) {
	inBothFamilies(t, func(t *testing.T, family option) {
		f := start(t, family, withUDP)
		service, p := f.service(overBoth), f.passivePod()
		addr := f.set(service)
		for _, protocol := range []string{" protocol=TCP", " protocol=UDP"} {
			f.wantMetric("listeners"+protocol, 1)
			f.wantMetric("unserved_ports reason=no_endpoints"+protocol, 1)
		}
		f.set(service, p)
		f.sync()
		f.wantMetric("unserved_ports", 0)
		f.wantMetric("sync_duration_seconds", 3)

		client, server := f.connect(addr, p)
		f.transfer(client, server, make([]byte, 5))
		f.transfer(server, client, make([]byte, 300000))
		udpClient := f.dialUDP(addr)
		_, err := p.udp.WriteTo([]byte("goodbye"), f.sourceOf(udpClient, p))
		check(t, err)
		for query, want := range map[string]int{
			"connections_total protocol=TCP result=connected": 1,
			"connections_total protocol=UDP result=connected": 1,
			"active_connections protocol=TCP":                 1,
			"active_connections protocol=UDP":                 1,
			"bytes_total protocol=TCP direction=to_endpoint":  5,
			"bytes_total protocol=TCP direction=to_client":    300000,
			"bytes_total protocol=UDP direction=to_endpoint":  len("hello"),
			"bytes_total protocol=UDP direction=to_client":    len("goodbye"),
			"dial_duration_seconds protocol=TCP":              1,
			"dial_failures_total":                             0,
			"dropped_datagrams_total":                         0,
		} {
			f.wantMetric(query, want)
		}
		sum := "dial_duration_seconds_sum ip_family=" + string(f.config.Family) + " protocol=TCP "
		if took := gather(t)[sum] - f.baseline[sum]; took <= 0 {
			t.Errorf("the dial to a pod on this node took %v s", took)
		}
	})
}

func TestEveryMetricShowsFromTheFirstSyncAndNamesNoService(t *testing.T) {
	f := start(t, withUDP)
	f.set(f.service(overBoth), f.pod("a"))
	labels := map[string]string{}
	for series := range gatherFrom(t, legacyregistry.DefaultGatherer) {
		fields := strings.Fields(series)
		var names []string
		for _, label := range fields[1:] {
			name, _, _ := strings.Cut(label, "=")
			names = append(names, name)
		}
		labels[strings.TrimSuffix(fields[0], "_sum")] = strings.Join(names, " ")
	}
	wantEqual(t, "metrics and their labels", map[string]string{
		"listeners":                        "ip_family protocol",
		"listener_creation_failures_total": "ip_family protocol",
		"unserved_ports":                   "ip_family protocol reason",
		"connections_total":                "ip_family protocol result",
		"active_connections":               "ip_family protocol",
		"bytes_total":                      "direction ip_family protocol",
		"dial_failures_total":              "ip_family protocol reason",
		"dial_duration_seconds":            "ip_family protocol",
		"dropped_datagrams_total":          "ip_family protocol reason",
		"evicted_flows_total":              "ip_family protocol",
		"stream_memory_bytes":              "",
		"stream_memory_limit_bytes":        "",
		"sync_duration_seconds":            "ip_family",
	}, labels)
}

func TestDatagramsThatOverflowAQueueAreCounted(t *testing.T) {
	const count, size = 300, 60000
	f := start(t, withUDP)
	p := f.passivePod()
	client := f.dialUDP(f.set(f.service(overUDP), p))
	flow := f.sourceOf(client, p)
	datagram := make([]byte, size)
	for _, write := range []func() (int, error){
		func() (int, error) { return client.Write(datagram) },
		func() (int, error) { return p.udp.WriteTo(datagram, flow) },
	} {
		f.baseline = gather(t)
		resume := f.pause()
		for range count {
			_, err := write()
			check(t, err)
		}
		resume()
		f.wantAtLeast("dropped_datagrams_total reason=queue_full", 1)
		eventuallyEqual(t, "datagrams relayed or dropped", count, func() int {
			return f.metric("bytes_total")/size + f.metric("dropped_datagrams_total")
		})
	}
}

func TestDatagramsThatCannotLeaveAreCounted(t *testing.T) {
	f := start(t, withUDP)
	p, strand := f.strandedPod("a")
	addr := f.set(f.service(overUDP), p)
	client := f.dialUDP(addr)
	wantEqual(t, "answer", "a", f.whoUDP(client))
	strand()
	send(t, client, []byte("lost"))
	f.wantMetric("dropped_datagrams_total reason=send_failed", 1)
	f.wantMetric("dropped_datagrams_total", 1)
	send(t, f.dialUDP(addr), []byte("lost"))
	f.wantMetric("dropped_datagrams_total reason=no_flow", 1)
	f.wantMetric("connections_total protocol=UDP result=endpoints_failed", 1)
}

func TestVerbosityDecidesWhatIsLogged(t *testing.T) {
	for level, want := range map[int]struct{ states, connections int }{1: {0, 0}, 3: {1, 0}, 4: {1, 1}} {
		f := start(t, withUDP, verbose(level))
		addr := f.set(f.service(overBoth), f.pod("a"))
		f.who(addr)
		f.wantMetric("active_connections", 0)
		f.whoUDP(f.dialUDP(addr))
		stopNow(f.proxy)
		f.wantLogged(2*want.states, `state="serving"`)
		for _, message := range []string{"Connected a localhost client", "Localhost connection ended", "Opened a localhost UDP flow"} {
			f.wantLogged(want.connections, message)
		}
	}
}

func TestRepeatedErrorIsLoggedOnceAnIntervalWithItsCount(t *testing.T) {
	faults := faultLog{}
	var logged []int
	began := time.Now()
	for elapsed := time.Duration(0); elapsed <= 2*logInterval; elapsed += logInterval / 10 {
		if occurrences := faults.count(fault{kind: atLimit}, began.Add(elapsed)); occurrences > 0 {
			logged = append(logged, occurrences)
		}
	}
	wantEqual(t, "counts logged", []int{1, 10, 10}, logged)
}

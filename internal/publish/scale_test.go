package publish

import (
	"fmt"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
)

// layouts give the ADDRESS:PORT of entry i, out of order.
var layouts = map[string]func(i int) string{
	"ports":     func(i int) string { return fmt.Sprint("localhost:", 1+scatter(i)) },
	"addresses": func(i int) string { return fmt.Sprintf("[2001:db8::%x]:80", scatter(i)) },
	"CIDRs":     func(i int) string { return fmt.Sprintf("[2001:db8:%x::/64]:80", scatter(i)) },
}

// scatter permutes the numbers below the prime 10,007.
func scatter(i int) int {
	return i * 7919 % 10007
}

// starter returns a function that goes from count flags to the first sockets. Each entry has a Service of its own.
func starter(tb testing.TB, layout func(int) string, count int) func() {
	var texts []string
	var services []*v1.Service
	for i := range count {
		name := fmt.Sprint("service-", i)
		texts = append(texts, fmt.Sprintf("%s=default/%s:80", layout(i), name))
		services = append(services, &v1.Service{
			ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name},
			Spec: v1.ServiceSpec{
				ClusterIP: "fd00::1", ClusterIPs: []string{"fd00::1"}, IPFamilies: []v1.IPFamily{v1.IPv6Protocol},
				Ports: []v1.ServicePort{{Port: 80, Protocol: v1.ProtocolTCP}},
			},
		})
	}
	return func() {
		entries, err := Parse(texts)
		if err != nil {
			tb.Fatal(err)
		}
		var sockets Sockets
		publisher := New(klog.Background(), Config{Entries: entries, Apply: func(all Sockets) { sockets = all }})
		for _, service := range services {
			publisher.OnServiceAdd(service)
		}
		publisher.OnServiceSynced()
		// A CIDR has no sockets until the node's addresses are known.
		if !entries[0].within.IsValid() && len(sockets) != count {
			tb.Fatalf("%d entries give %d sockets", count, len(sockets))
		}
	}
}

func TestStartAllocatesInProportionToTheEntries(t *testing.T) {
	for name, layout := range layouts {
		few := testing.AllocsPerRun(1, starter(t, layout, 1000))
		many := testing.AllocsPerRun(1, starter(t, layout, 3000))
		if many > 3.3*few {
			t.Errorf("with distinct %s, 1,000 entries take %.0f allocations and 3,000 take %.0f", name, few, many)
		}
	}
}

// BenchmarkStart alternates the two sizes, so that both meet the same load on the machine.
func BenchmarkStart(b *testing.B) {
	timed := func(start func()) time.Duration {
		began := time.Now()
		start()
		return time.Since(began)
	}
	for name, layout := range layouts {
		b.Run(name, func(b *testing.B) {
			startFew, startMany := starter(b, layout, 1000), starter(b, layout, 3000)
			var few, many time.Duration
			for b.Loop() {
				few += timed(startFew)
				many += timed(startMany)
			}
			b.ReportMetric(many.Seconds()*1000/float64(b.N), "ms/3000-entries")
			b.ReportMetric(float64(many)/float64(few), "3000/1000")
		})
	}
}

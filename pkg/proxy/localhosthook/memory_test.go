package localhosthook

import (
	"errors"
	"runtime/debug"
	"testing"
	"testing/fstest"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-base/metrics/legacyregistry"
	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

func TestMemoryLimitIsTheLowestAboveTheProcess(t *testing.T) {
	const cgroupV1, cgroupV2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
	for name, test := range map[string]struct {
		cgroups string
		files   map[string]string
		want    int
	}{
		"v2, in a cgroup namespace": {"0::/\n", map[string]string{cgroupV2 + "memory.max": "512\n"}, 512},
		"v2, privileged, with the limit on the pod": {"0::/pods/a/c\n", map[string]string{
			cgroupV2 + "pods/a/c/memory.max": "max\n", cgroupV2 + "pods/a/memory.max": "300\n", cgroupV2 + "pods/memory.max": "9000\n", cgroupV2 + "pods/b/memory.max": "1\n",
		}, 300},
		"v1, seeing only its own part": {"5:cpu:/pods/a\n4:memory:/pods/a\n0::/\n", map[string]string{cgroupV1 + "memory.limit_in_bytes": "256\n"}, 256},
		"v1, without a limit":          {"4:memory:/\n", map[string]string{cgroupV1 + "memory.limit_in_bytes": "9223372036854771712\n"}, 0},
		"v2, without a limit":          {"0::/\n", map[string]string{cgroupV2 + "memory.max": "max\n"}, 0},
		"no cgroups":                   {"", nil, 0},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(test.cgroups)}}
		for file, text := range test.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		got, found := cgroupMemoryLimit(root)
		if found != (test.want != 0) || found && got != test.want {
			t.Errorf("%s: got %d, found: %t", name, got, found)
		}
	}
}

func TestStreamsGetHalfOfTheLimitAndTheRuntimeThreeQuarters(t *testing.T) {
	t.Setenv("GOMEMLIMIT", "")
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	// The metric shows once there is a proxy.
	proxy, err := localhostproxy.New(t.Context(), localhostproxy.Config{Family: v1.IPv4Protocol})
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	}
	defer localhostproxy.Shutdown(t.Context(), proxy)

	fitMemory(klog.Background(), fstest.MapFS{
		"proc/self/cgroup":         {Data: []byte("0::/\n")},
		"sys/fs/cgroup/memory.max": {Data: []byte("800000000\n")},
	})
	if got := debug.SetMemoryLimit(-1); got != 600e6 {
		t.Errorf("the runtime's limit is %d", got)
	}
	families, err := legacyregistry.DefaultGatherer.Gather()
	var streams float64
	for _, family := range families {
		if family.GetName() == "kubeproxy_localhost_nodeport_stream_memory_limit_bytes" {
			streams = family.GetMetric()[0].GetGauge().GetValue()
		}
	}
	if streams != 400e6 || err != nil {
		t.Errorf("the streams' limit is %v, with error %v", streams, err)
	}
}

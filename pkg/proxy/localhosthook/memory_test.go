package localhosthook

import (
	"testing"
	"testing/fstest"
)

func TestMemoryLimitIsTheLowestAboveTheProcess(t *testing.T) {
	const v1, v2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"
	for name, test := range map[string]struct {
		cgroups string
		files   map[string]string
		want    int
	}{
		"v2, in a cgroup namespace": {"0::/\n", map[string]string{v2 + "memory.max": "512\n"}, 512},
		"v2, privileged, with the limit on the pod": {"0::/pods/a/c\n", map[string]string{
			v2 + "pods/a/c/memory.max": "max\n", v2 + "pods/a/memory.max": "300\n", v2 + "pods/memory.max": "9000\n", v2 + "pods/b/memory.max": "1\n",
		}, 300},
		"v1, seeing only its own part": {"5:cpu:/pods/a\n4:memory:/pods/a\n0::/\n", map[string]string{v1 + "memory.limit_in_bytes": "256\n"}, 256},
		"v1, without a limit":          {"4:memory:/\n", map[string]string{v1 + "memory.limit_in_bytes": "9223372036854771712\n"}, 0},
		"v2, without a limit":          {"0::/\n", map[string]string{v2 + "memory.max": "max\n"}, 0},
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

package localhosthook

import (
	"io/fs"
	"math"
	"os"
	"path"
	"runtime/debug"
	"strconv"
	"strings"

	"k8s.io/klog/v2"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// fitMemory keeps the process within its cgroup's limit, if it has one. That counts socket
// buffers too, and a process that reaches it with those is not killed: it hangs.
// Streams get half. Go's runtime gets three quarters, unless GOMEMLIMIT says otherwise,
// since the two seldom need all of theirs together.
func fitMemory(logger klog.Logger, root fs.FS) {
	limit, found := cgroupMemoryLimit(root)
	if !found {
		return
	}
	localhostproxy.SetStreamMemory(limit / 2)
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(int64(limit / 4 * 3))
	}
	logger.V(2).Info("Dividing the cgroup's memory", "limit", limit, "forStreams", limit/2)
}

// noLimit is less than what cgroup v1 shows in place of none, and more than any node has.
const noLimit = min(1<<60, math.MaxInt)

// cgroupMemoryLimit returns the lowest of those of the process's cgroup and its ancestors. A
// container may see only its own part of the tree, and then the longer paths do not exist.
func cgroupMemoryLimit(root fs.FS) (limit int, found bool) {
	limit = noLimit
	cgroups, _ := fs.ReadFile(root, "proc/self/cgroup")
	for line := range strings.Lines(string(cgroups)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, cgroup, _ := strings.Cut(rest, ":")
		switch controllers {
		case "":
			limit = min(limit, lowestAbove(root, "sys/fs/cgroup", cgroup, "memory.max"))
		case "memory":
			limit = min(limit, lowestAbove(root, "sys/fs/cgroup/memory", cgroup, "memory.limit_in_bytes"))
		}
	}
	return limit, limit < noLimit
}

// lowestAbove passes over the files that are missing, or that say "max".
func lowestAbove(root fs.FS, mount, cgroup, file string) int {
	lowest := noLimit
	for dir := path.Join("/", cgroup); ; dir = path.Dir(dir) {
		text, _ := fs.ReadFile(root, path.Join(mount, dir, file))
		if limit, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
			lowest = min(lowest, limit)
		}
		if dir == "/" {
			return lowest
		}
	}
}

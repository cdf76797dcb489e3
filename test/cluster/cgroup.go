package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"
)

// BPFCapabilities are those that the kernel redirect takes, for [Command.Capabilities].
var BPFCapabilities = []uintptr{unix.CAP_BPF, unix.CAP_NET_ADMIN}

// EnterChildCgroup moves this process into a new cgroup below its own, which a test may
// attach BPF programs to. leave moves it back, and removes that cgroup. Those that it
// has started meanwhile, and that still run, move back too.
func EnterChildCgroup() (dir string, leave func() error, err error) {
	if Rootless() {
		return "", nil, errors.New("only the machine's root can attach BPF programs")
	}
	parent, err := ownCgroup("")
	if err != nil {
		return "", nil, err
	}
	if dir, err = os.MkdirTemp(parent, "localhostproxy-test-"); err != nil {
		return "", nil, err
	}
	if err := errors.Join(os.Chmod(dir, 0o755), moveTo(dir, "0")); err != nil {
		return "", nil, errors.Join(err, os.Remove(dir))
	}
	return dir, func() error { return remove(dir) }, nil
}

// CPUCgroup stands for a pod's CPU request.
type CPUCgroup struct {
	dir string
}

// NewCPUCgroup makes one below this process's own, for a request in thousandths of a core.
func NewCPUCgroup(request int) (*CPUCgroup, error) {
	// These are the kubelet's numbers for cgroup v1, and the same in proportion for v2.
	file, weight := "cpu.shares", request*1024/1000
	parent, err := ownCgroup("cpu")
	if err != nil {
		file, weight = "cpu.weight", max(request/10, 1)
		parent, err = ownCgroup("")
	}
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(parent, "localhostproxy-test-")
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(dir, file), []byte(strconv.Itoa(weight)), 0); err != nil {
		return nil, errors.Join(err, os.Remove(dir))
	}
	return &CPUCgroup{dir}, nil
}

// Add moves a process into the cgroup.
func (c *CPUCgroup) Add(p *Process) error {
	return moveTo(c.dir, strconv.Itoa(p.PID()))
}

// Remove moves the cgroup's processes back, and removes it.
func (c *CPUCgroup) Remove() error {
	return remove(c.dir)
}

func remove(cgroup string) error {
	// A process that has begun to exit cannot be moved, and keeps the cgroup busy.
	busy := func(err error) bool { return errors.Is(err, unix.EBUSY) }
	backoff := wait.Backoff{Duration: 100 * time.Millisecond, Steps: 300}
	return retry.OnError(backoff, busy, func() error { return dissolve(cgroup, filepath.Dir(cgroup)) })
}

func dissolve(cgroup, parent string) error {
	members, err := os.ReadFile(filepath.Join(cgroup, "cgroup.procs"))
	for pid := range strings.FieldsSeq(string(members)) {
		// If this fails for one that is still there, so does the removal.
		_ = moveTo(parent, pid)
	}
	return errors.Join(err, os.Remove(cgroup))
}

func moveTo(cgroup, pid string) error {
	return os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), []byte(pid), 0)
}

// ownCgroup returns the directory for a controller of cgroup v1, or for v2 if that is empty.
func ownCgroup(controller string) (string, error) {
	self, err := procfs.Self()
	if err != nil {
		return "", err
	}
	mounts, mountsErr := self.MountInfo()
	cgroups, cgroupsErr := self.Cgroups()
	mount := slices.IndexFunc(mounts, func(m *procfs.MountInfo) bool {
		_, has := m.SuperOptions[controller]
		return controller == "" && m.FSType == "cgroup2" || m.FSType == "cgroup" && has
	})
	own := slices.IndexFunc(cgroups, func(c procfs.Cgroup) bool {
		return controller == "" && c.HierarchyID == 0 || slices.Contains(c.Controllers, controller)
	})
	if mount < 0 || own < 0 {
		return "", errors.Join(fmt.Errorf("cgroup %s is not mounted", cmp.Or(controller, "v2")), mountsErr, cgroupsErr)
	}
	return filepath.Join(mounts[mount].MountPoint, cgroups[own].Path), nil
}

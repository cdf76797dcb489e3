package redirect

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// errAttaching marks an error that came after the program had been loaded.
var errAttaching = errors.New("attaching to the cgroup")

// confinement is what may keep this process from BPF. The error's number alone
// does not tell: three different causes give EPERM.
type confinement struct {
	// capable is whether it has the capabilities, in the node's own user namespace.
	capable bool
	// filtered is whether a seccomp filter keeps the system call from the kernel.
	filtered bool
	// label is a security module's name for the process, if one has any.
	label string
}

func ownConfinement() confinement {
	// A label that cannot be read is left out of the message.
	label, _ := os.ReadFile("/proc/self/attr/current")
	return confinement{capable: isCapable(), filtered: isFiltered(), label: strings.Trim(string(label), "\x00\n")}
}

func isCapable() bool {
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil {
		return false
	}
	has := func(capability int) bool { return sets[capability/32].Effective&(1<<(capability%32)) != 0 }
	// The node's namespace maps every user to itself. A kernel without user namespaces lacks the file.
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	inNodesNamespace := err != nil || strings.Join(strings.Fields(string(uidMap)), " ") == "0 0 4294967295"
	return inNodesNamespace && (has(unix.CAP_SYS_ADMIN) || has(unix.CAP_BPF) && has(unix.CAP_NET_ADMIN))
}

// isFiltered gives a command that does not exist, to which the kernel itself says EINVAL.
func isFiltered() bool {
	mode, _ := unix.PrctlRetInt(unix.PR_GET_SECCOMP, 0, 0, 0, 0)
	_, _, errno := unix.Syscall(unix.SYS_BPF, math.MaxInt32, 0, 0)
	return mode == unix.SECCOMP_MODE_FILTER && errno != unix.EINVAL
}

// explain turns a failure to load or attach into an error that an operator can act on.
func (c confinement) explain(err error) error {
	// The verifier says EACCES too, but gives its reasons.
	verifier, isVerifiers := errors.AsType[*ebpf.VerifierError](err)
	switch {
	case !c.capable:
		return errors.New("it takes the capabilities CAP_BPF and CAP_NET_ADMIN in the node's own user namespace, which deploy/redirect grants")
	case c.filtered:
		return errors.New("the pod's seccomp profile denies the system call bpf, as the default of CRI-O before 1.31 does; give it one that allows that")
	case isVerifiers && len(verifier.Log) > 0:
		return fmt.Errorf("the kernel's verifier rejects the hook: %w", err)
	case errors.Is(err, errAttaching) && errors.Is(err, unix.EPERM):
		return errors.New("another program has attached a hook of the same kind exclusively, to that cgroup or one above it; bpftool cgroup tree names it")
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("SELinux or another security module denies BPF to this process, whose label is %q; "+
			"give the pod a type that may load programs, such as spc_t", c.label)
	case errors.Is(err, unix.EPERM):
		return errors.New("a security module, or the kernel's lockdown, denies BPF to this process; the node's kernel log or audit log says which")
	case errors.Is(err, ebpf.ErrNotSupported), errors.Is(err, unix.ENOPROTOOPT), errors.Is(err, unix.ENOSYS), errors.Is(err, unix.EINVAL):
		return fmt.Errorf("it takes Linux 5.14 or later, with BPF for cgroups: %w", err)
	default:
		return err
	}
}

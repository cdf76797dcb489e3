package cluster

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	isolatedEnv = "LOCALHOSTPROXY_ISOLATED"
	// stateDir is on the private tmpfs that covers /run.
	stateDir = "/run/cluster"
)

// isolated is set once this process is known to have namespaces of its own.
var isolated bool

// Isolate runs the program again in new network, mount and PID namespaces, and
// in a user namespace too unless it is root. It returns only in that second
// copy; the first passes signals on and exits with its status. Call it first in
// main or TestMain. A program that starts itself as a helper inside a [Host]
// must branch to the helper before the call.
//
// /run and [os.TempDir] are then on a private tmpfs.
func Isolate() {
	if os.Getenv(isolatedEnv) == "" || os.Getpid() != 1 {
		status, err := runIsolated()
		if err != nil {
			fmt.Fprintf(os.Stderr, "Cannot make the cluster's namespaces: %v\nRun as root, or allow unprivileged user namespaces.\n", err)
		}
		os.Exit(status)
	}
	if err := errors.Join(os.Unsetenv(isolatedEnv), findGuestNetwork(), furnish()); err != nil {
		fmt.Fprintf(os.Stderr, "Cannot set up the cluster's namespaces: %v\nRun as root, or allow unprivileged user namespaces to mount.\n", err)
		os.Exit(1)
	}
	isolated = true
}

// Rootless reports whether the cluster runs in a user namespace. There, only
// one user exists, and nftables takes only small transactions.
func Rootless() bool {
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	return err == nil && strings.Join(strings.Fields(string(uidMap)), " ") != "0 0 4294967295"
}

func runIsolated() (int, error) {
	// The death signal is tied to the thread that forks.
	runtime.LockOSThread()
	self, err := os.Executable()
	if err != nil {
		return 1, err
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), isolatedEnv+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	}
	if os.Geteuid() != 0 {
		becomeInUserNamespace(cmd.SysProcAttr, 0)
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return 1, err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // Fails only once the child is gone.
		}
	}()
	_ = cmd.Wait() // The status says it all.
	return exitStatus(cmd.ProcessState), nil
}

// becomeInUserNamespace makes the caller's user appear as id to the child.
func becomeInUserNamespace(attr *syscall.SysProcAttr, id int) {
	attr.Cloneflags |= unix.CLONE_NEWUSER
	attr.UidMappings = []syscall.SysProcIDMap{{ContainerID: id, HostID: os.Geteuid(), Size: 1}}
	attr.GidMappings = []syscall.SysProcIDMap{{ContainerID: id, HostID: os.Getegid(), Size: 1}}
}

// furnish makes the new namespaces usable.
func furnish() error {
	type mount struct {
		source, target, fsType string
		flags                  uintptr
		options                string
	}
	mounts := []mount{
		{target: "/", flags: unix.MS_REC | unix.MS_PRIVATE},
		{source: "proc", target: "/proc", fsType: "proc", flags: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC},
		{source: "tmpfs", target: "/run", fsType: "tmpfs", options: "mode=0755"},
	}
	if !Rootless() {
		// Module parameters are machine-wide, and kube-proxy can write one.
		mounts = append(mounts,
			mount{source: "/sys/module", target: "/sys/module", flags: unix.MS_BIND},
			mount{target: "/sys/module", flags: unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY})
	}
	for _, m := range mounts {
		if err := unix.Mount(m.source, m.target, m.fsType, m.flags, m.options); err != nil {
			return fmt.Errorf("mounting %s: %w", m.target, err)
		}
	}
	// Programs that run as another user must be able to read the state.
	unix.Umask(0o022)
	tmp := filepath.Join(stateDir, "tmp")
	if err := errors.Join(os.MkdirAll(tmp, 0o755), os.Chmod(tmp, os.ModeSticky|0o777), os.Setenv("TMPDIR", tmp)); err != nil {
		return err
	}
	// No web proxy can be reached from here.
	for _, name := range []string{"http_proxy", "https_proxy", "all_proxy"} {
		if err := errors.Join(os.Unsetenv(name), os.Unsetenv(strings.ToUpper(name))); err != nil {
			return err
		}
	}
	if err := errors.Join(chooseIPTables(), raiseLoopback()); err != nil {
		return err
	}
	// Go probes for IPv6 once, at the first wildcard listen. That must not
	// happen inside an IPv4-only host.
	probe, err := net.Listen("tcp", ":0")
	if err != nil {
		return err
	}
	return probe.Close()
}

// chooseIPTables puts the iptables commands first on PATH. A user namespace
// gets the legacy backend, because there the other one fails at about twenty
// Services. Its lock file is in /run, and so is private.
func chooseIPTables() error {
	backend := "xtables-nft-multi"
	if Rootless() {
		backend = "xtables-legacy-multi"
	}
	target, err := exec.LookPath(backend)
	if err != nil {
		return nil // Whatever iptables is on PATH will have to do.
	}
	dir := filepath.Join(stateDir, "iptables")
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for _, name := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			if err := os.Symlink(target, filepath.Join(dir, name+suffix)); err != nil {
				return err
			}
		}
	}
	return os.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func raiseLoopback() error {
	lo, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return netlink.LinkSetUp(lo)
}

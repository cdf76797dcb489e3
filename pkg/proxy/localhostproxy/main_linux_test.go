package localhostproxy

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// roleVariable tells a child of the test binary what it is for.
const roleVariable = "LOCALHOSTPROXY_TEST_ROLE"

const (
	roleSuite  = "suite"
	roleAlone  = "alone"
	roleVictim = "victim"
)

// errNoNamespace says why the tests have no network of their own, if so.
var errNoNamespace error

// TestMain runs the tests in a new network namespace, where every port is free
// and sysctls and addresses can be changed without harm.
func TestMain(m *testing.M) {
	var err error
	if os.Getenv(roleVariable) == "" {
		cmd := child(roleSuite, os.Args[1:]...)
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		if err = cmd.Start(); err == nil {
			if err := cmd.Wait(); err != nil {
				fmt.Fprintln(os.Stderr, "tests in their network namespace:", err)
				os.Exit(1)
			}
			os.Exit(0)
		}
	} else {
		err = netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}})
	}
	if err != nil {
		errNoNamespace = fmt.Errorf("no network namespace (%w): run as root, or allow unprivileged user namespaces", err)
		if os.Getenv("CI") == "true" {
			fmt.Fprintln(os.Stderr, "FAIL:", errNoNamespace)
			os.Exit(1)
		}
		fmt.Fprintln(os.Stderr, "SKIPPING EVERY TEST THAT USES SOCKETS:", errNoNamespace)
	}
	os.Exit(m.Run())
}

func requireNamespace(t testing.TB) {
	t.Helper()
	if errNoNamespace != nil {
		t.Skip(errNoNamespace)
	}
}

// child returns a command that runs the test binary again. Only a victim shares
// our network namespace.
func child(role string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	// The race detector would otherwise sleep for a second at each exit.
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if role != roleVictim {
		cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
	}
	if os.Getuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= syscall.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}}
	}
	return cmd
}

// alone runs a top-level test in a process and a network namespace of its own,
// while the other tests go on. It is for tests that must wait, or that change
// the process's limits: metrics and descriptors belong to the process, so
// t.Parallel will not do. The process lacks CAP_NET_BIND_SERVICE.
func alone(t *testing.T, test func()) {
	requireNamespace(t)
	if os.Getenv(roleVariable) == roleAlone {
		test()
		return
	}

	cmd := child(roleAlone, "-test.v", "-test.timeout=3m", "-test.run=^"+t.Name()+"$")
	if dir := flag.Lookup("test.gocoverdir").Value.String(); dir != "" {
		cmd.Args = append(cmd.Args, "-test.gocoverdir="+dir)
	}
	log, err := os.Create(filepath.Join(t.TempDir(), "output"))
	check(t, err)
	cmd.Stdout, cmd.Stderr = log, log
	// The bounding set belongs to the thread, and limits only what it executes.
	runtime.LockOSThread()
	err = errors.Join(unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_NET_BIND_SERVICE, 0, 0, 0), cmd.Start(), log.Close())
	runtime.UnlockOSThread()
	check(t, err)

	t.Parallel()
	exit := cmd.Wait()
	output, err := os.ReadFile(log.Name())
	check(t, err)
	if exit != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Fatalf("the test's own process ended with %v:\n%s", exit, output)
	}
}

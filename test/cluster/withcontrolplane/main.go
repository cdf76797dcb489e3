// Command withcontrolplane runs a command beside a throwaway control plane, in
// its namespaces, and exits with the command's status. hack/lib-guest.sh runs
// QEMU this way, so that the guest has no API server to emulate, and no other
// network to reach.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

func main() {
	if len(os.Args) < 2 {
		fmt.Fprintln(os.Stderr, "usage: withcontrolplane COMMAND...")
		os.Exit(2)
	}
	cluster.Isolate()
	_, err := cluster.Start(context.Background())
	if err == nil {
		cmd := exec.Command(os.Args[1], os.Args[2:]...)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
		err = cmd.Run()
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(exit.ExitCode())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

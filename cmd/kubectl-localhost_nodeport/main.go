// Command kubectl-localhost_nodeport is the kubectl plugin that installs the add-on, shows
// its status on every node, and uninstalls it.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/localhostproxy/localhostproxy/internal/plugin"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends whatever does not heed the first.
	context.AfterFunc(ctx, stop)
	if err := plugin.NewCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

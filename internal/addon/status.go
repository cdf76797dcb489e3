//go:build linux

package addon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/spf13/cobra"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/internal/buildinfo"
	"github.com/localhostproxy/localhostproxy/internal/status"
	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

const (
	statusRoute = "status"
	// podProbeSocket is the --probe-socket of the manifests.
	podProbeSocket = "/run/probe/socket"
)

func newStatusCommand() *cobra.Command {
	var socket, output string
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each port of a running add-on, with the cause and fix of each fault. Exit with 1 if there is one.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return printStatus(cmd.Context(), cmd.OutOrStdout(), socket, output)
		},
	}
	cmd.Flags().StringVar(&socket, "probe-socket", podProbeSocket, "The --probe-socket of the process to ask.")
	cmd.Flags().StringVarP(&output, "output", "o", "table", "table or json.")
	return cmd
}

func printStatus(ctx context.Context, out io.Writer, socket, output string) error {
	if output != "table" && output != "json" {
		return fmt.Errorf("--output=%q is neither table nor json", output)
	}
	answer, err := ask(ctx, socket, statusRoute)
	if err != nil {
		return fmt.Errorf("no add-on answers at %s; run this in its pod, or give the --probe-socket that it was started with: %w", socket, err)
	}
	var report status.Report
	if err := json.Unmarshal(answer, &report); err != nil {
		return fmt.Errorf("reading the answer from %s: %w", socket, err)
	}
	if output == "json" {
		_, err = out.Write(answer)
	} else {
		err = report.WriteTable(out)
	}
	if err != nil {
		return err
	}
	return report.Verdict()
}

func (a *addon) status() ([]byte, error) {
	report := status.Report{Version: buildinfo.Version(), Node: a.nodeName, Synced: true, Draining: a.draining.Load(), Ports: []status.Port{}}
	if err := a.api.whyNotSynced(a.provider.Synced()); err != nil {
		report.Synced, report.Cause = false, err.Error()
	}
	if a.redirector != nil {
		report.Redirect = &status.Redirect{Attached: a.redirector.Failure() == nil, Gap: a.redirector.Gap()}
		if err := a.redirector.Failure(); err != nil {
			report.Redirect.Cause = err.Error()
		}
	}
	// This is read first, so that a fault that is found meanwhile is in the report.
	report.Checking = a.checker.Undecided()
	connections, faults := a.proxies.Connections(), a.checker.Faults()
	for _, p := range a.proxies.Ports() {
		port := status.Port{
			Address: p.Address, Protocol: p.Protocol, Service: p.Service.String(), State: p.State,
			Endpoints: p.Endpoints, Connections: connections[p.Socket], Cause: p.Cause, Fix: p.Fix,
		}
		if a.redirector != nil {
			port.Redirected, port.NotRedirected = a.redirector.HasRoute(p.Socket), a.redirector.WhyNot(p)
		}
		// The self-check's last word is about the relay, which a port may have left since.
		needsRelay := a.redirector == nil || !a.redirector.Redirects(p.Socket)
		if fault, found := faults[p.Socket]; found && needsRelay && takesClients(p) {
			port.State, port.Cause, port.Fix = status.Intercepted, fault.Cause, fault.Fix
		}
		report.Ports = append(report.Ports, port)
	}
	report.Sort()
	text, err := json.MarshalIndent(report, "", "  ")
	return append(text, '\n'), err
}

// takesClients is true of a port whose socket accepts. A UDP one does so even if its endpoints fail.
func takesClients(port localhostproxy.Port) bool {
	return port.State == localhostproxy.Serving || port.State == localhostproxy.EndpointsFailing && port.Protocol == v1.ProtocolUDP
}

// Package status has what the add-on tells an operator of its ports, as JSON and as a table.
package status

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// Intercepted is the state of a port whose clients do not arrive.
const Intercepted localhostproxy.PortState = "intercepted"

// Report is a process's status. Its JSON is an interface: fields may only be added.
type Report struct {
	Version string `json:"version"`
	Node    string `json:"node"`
	Synced  bool   `json:"synced"`
	// Cause says why it has not synced.
	Cause    string `json:"cause,omitempty"`
	Draining bool   `json:"draining,omitempty"`
	// Checking is set while the self-check cannot yet say whether clients arrive.
	Checking bool `json:"checking,omitempty"`
	// Redirect is nil unless the kernel redirect was asked for.
	Redirect *Redirect `json:"redirect,omitempty"`
	Ports    []Port    `json:"ports"`
}

// Redirect is the state of the kernel redirect.
type Redirect struct {
	Attached bool `json:"attached"`
	// Cause says why it is not.
	Cause string `json:"cause,omitempty"`
	// Gap says which of the node's processes it misses, if any are known.
	Gap string `json:"gap,omitempty"`
}

// Port is one socket.
type Port struct {
	Address     netip.AddrPort           `json:"address"`
	Protocol    v1.Protocol              `json:"protocol"`
	Service     string                   `json:"service"`
	State       localhostproxy.PortState `json:"state"`
	Endpoints   int                      `json:"endpoints"`
	Connections int                      `json:"connections"`
	Redirected  bool                     `json:"redirected,omitempty"`
	Cause       string                   `json:"cause,omitempty"`
	Fix         string                   `json:"fix,omitempty"`
	// NotRedirected says why some or all clients are relayed, though the kernel redirect was asked for.
	NotRedirected string `json:"notRedirected,omitempty"`
}

// Sort orders the ports by number.
func (r Report) Sort() {
	slices.SortFunc(r.Ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.Address.Port(), b.Address.Port()), a.Address.Compare(b.Address), cmp.Compare(a.Protocol, b.Protocol))
	})
}

// Verdict returns an error if there is a fault. A protocol that is not served is none.
func (r Report) Verdict() error {
	if !r.Synced {
		return fmt.Errorf("not synced: %s", plain(r.Cause))
	}
	faults := 0
	for _, port := range r.Ports {
		if port.State != localhostproxy.Serving && port.State != localhostproxy.ProtocolDisabled && port.State != localhostproxy.ProtocolUnsupported {
			faults++
		}
	}
	if faults > 0 {
		return fmt.Errorf("ports with a fault: %d of %d", faults, len(r.Ports))
	}
	return nil
}

// WriteTable writes the report for a terminal.
func (r Report) WriteTable(out io.Writer) error {
	var aligned, text strings.Builder
	table := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "ADDRESS\tPROTOCOL\tSERVICE\tSTATE\tENDPOINTS\tCONNECTIONS")
	for _, p := range r.Ports {
		if p.Redirected {
			p.State += ", redirected"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%d\t%d\n", p.Address, plain(p.Protocol), plain(p.Service), plain(p.State), p.Endpoints, p.Connections)
	}
	_ = table.Flush()
	rows := slices.Collect(strings.Lines(aligned.String()))

	state := "synced"
	if r.Draining {
		state = "draining"
	} else if !r.Synced {
		state = "not synced"
	}
	fmt.Fprintf(&text, "Version %s on node %s: %s\n", plain(r.Version), plain(r.Node), state)
	if r.Redirect != nil && !r.Redirect.Attached {
		fmt.Fprintf(&text, "The kernel redirect is off, and every port is relayed: %s\n", plain(r.Redirect.Cause))
	}
	if r.Redirect != nil && r.Redirect.Gap != "" {
		fmt.Fprintf(&text, "The kernel redirect misses some clients: %s\n", plain(r.Redirect.Gap))
	}
	text.WriteString("\n" + rows[0])
	for i, p := range r.Ports {
		text.WriteString(rows[1+i])
		if p.Cause != "" {
			fmt.Fprintf(&text, "    Cause: %s\n    Fix:   %s\n", plain(p.Cause), plain(p.Fix))
		} else if p.NotRedirected != "" && !p.Redirected && r.Redirect != nil && r.Redirect.Attached {
			fmt.Fprintf(&text, "    Note:  %s\n", plain(p.NotRedirected))
		}
	}
	_, err := io.WriteString(out, text.String())
	return err
}

// plain keeps a terminal from acting on text that came from the API.
func plain[Text ~string](text Text) string {
	if strings.ContainsFunc(string(text), func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(string(text))
	}
	return string(text)
}

package fleet

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/localhostproxy/localhostproxy/pkg/proxy/localhostproxy"
)

// namesInLine is how many nodes a healthy group's line names.
const namesInLine = 3

// Err is nil if every node is healthy.
func (s Survey) Err() error {
	if s.Healthy {
		return nil
	}
	failed := slices.DeleteFunc(slices.Clone(s.Nodes), func(n Node) bool { return n.Healthy })
	return fmt.Errorf("nodes with a fault: %d of %d", len(failed), len(s.Nodes))
}

// Print writes a line for each group of healthy nodes that are alike, and then details for the rest.
func (s Survey) Print(out io.Writer) error {
	healthy, failed := map[string][]string{}, map[string][]string{}
	for _, n := range s.Nodes {
		if n.Healthy {
			healthy[n.summary()] = append(healthy[n.summary()], n.Name)
		} else {
			failed[n.details()] = append(failed[n.details()], n.Name)
		}
	}
	var text strings.Builder
	for _, summary := range slices.Sorted(maps.Keys(healthy)) {
		names := healthy[summary]
		shown := strings.Join(names[:min(len(names), namesInLine)], ", ")
		if len(names) > namesInLine {
			shown += fmt.Sprintf(" and %d more", len(names)-namesInLine)
		}
		fmt.Fprintf(&text, "ok      %s: %s\n", shown, summary)
	}
	for _, details := range slices.Sorted(maps.Keys(failed)) {
		fmt.Fprintf(&text, "FAILED  %s: %s", strings.Join(failed[details], ", "), details)
	}
	_, err := io.WriteString(out, text.String())
	return err
}

func (n Node) summary() string {
	counts := map[string]int{}
	for _, port := range n.report.Ports {
		counts[Line(string(port.State))]++
	}
	text := fmt.Sprintf("version %s, ports: %d serving", Line(n.report.Version), counts[string(localhostproxy.Serving)])
	delete(counts, string(localhostproxy.Serving))
	for _, state := range slices.Sorted(maps.Keys(counts)) {
		text += fmt.Sprintf(", %d %s", counts[state], state)
	}
	if redirect := n.report.Redirect; redirect != nil && redirect.Attached {
		text += "; the kernel redirect is on"
	} else if redirect != nil {
		text += withDetail("; the kernel redirect is off", redirect.Cause)
	}
	if n.Rollout != "" {
		text += "; a rollout waits: " + n.Rollout
	}
	return text
}

// details gives a cause once for all the ports that share it.
func (n Node) details() string {
	var text strings.Builder
	text.WriteString(n.Problem + "\n")
	for i, p := range n.faults {
		fmt.Fprintf(&text, "        %s\n", Line(fmt.Sprint(p.Address, " ", p.Protocol, " ", p.Service, " ", p.State)))
		if i+1 == len(n.faults) || n.faults[i+1].Cause != p.Cause || n.faults[i+1].Fix != p.Fix {
			fmt.Fprintf(&text, "            Cause: %s\n            Fix:   %s\n", Line(p.Cause), Line(p.Fix))
		}
	}
	return text.String()
}

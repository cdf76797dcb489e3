package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/spf13/cobra"
	v1 "k8s.io/api/core/v1"
	"k8s.io/cli-runtime/pkg/genericclioptions"

	"github.com/localhostproxy/localhostproxy/internal/plugin/fleet"
)

// statusFlags is the command line as typed.
type statusFlags struct {
	kube     *genericclioptions.ConfigFlags
	ports    []int
	nodes    []string
	selector string
	output   string
	timeout  time.Duration
}

func newStatusCommand(kube *genericclioptions.ConfigFlags) *cobra.Command {
	f := statusFlags{kube: kube}
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Ask the add-on on every node, and name the nodes where it does not work",
		Long: "Asks the add-on on every Linux node. It exits with 1 if a node has no working add-on, or a port is taken or\n" +
			"intercepted. A Service without working endpoints fails it only if --port selects it.",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	fs := cmd.Flags()
	fs.IntSliceVar(&f.ports, "port", nil, "Look only at this port, and fail unless it serves on each node. May be repeated.")
	fs.StringSliceVar(&f.nodes, "node", nil, "Ask only this node. May be repeated.")
	fs.StringVarP(&f.selector, "selector", "l", "", "Ask only the nodes with these labels.")
	fs.StringVarP(&f.output, "output", "o", "text", "text or json.")
	fs.DurationVar(&f.timeout, "timeout", fleet.AnswerTimeout, "How long a pod may take to answer.")
	return cmd
}

func (f *statusFlags) run(cmd *cobra.Command) error {
	question, err := f.question()
	if err != nil {
		return err
	}
	cluster, err := connect(cmd.Context(), f.kube)
	if err != nil {
		return err
	}
	view, err := cluster.Look(cmd.Context(), f.selector)
	if err != nil {
		return err
	}
	nodes, err := f.choose(view.Nodes)
	if err != nil {
		return err
	}
	survey := cluster.Survey(cmd.Context(), view, nodes, question)
	if f.output == "json" {
		encoder := json.NewEncoder(cmd.OutOrStdout())
		encoder.SetIndent("", "  ")
		return errors.Join(encoder.Encode(survey), survey.Err())
	}
	return errors.Join(survey.Print(cmd.OutOrStdout()), survey.Err())
}

func (f *statusFlags) question() (fleet.Question, error) {
	question := fleet.Question{Timeout: f.timeout}
	if f.output != "text" && f.output != "json" {
		return question, fmt.Errorf("--output=%q is neither text nor json", f.output)
	}
	if f.timeout <= 0 {
		return question, fmt.Errorf("--timeout=%s leaves no time for an answer", f.timeout)
	}
	for _, port := range f.ports {
		if port < 1 || port > math.MaxUint16 {
			return question, fmt.Errorf("--port=%d is not between 1 and %d", port, math.MaxUint16)
		}
		question.Ports = append(question.Ports, uint16(port))
	}
	return question, nil
}

// choose fails if it finds none, or a pipeline would pass on a misspelt name.
func (f *statusFlags) choose(nodes []v1.Node) ([]v1.Node, error) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node v1.Node) bool {
		return cannotRunAddon(node) || len(f.nodes) > 0 && !slices.Contains(f.nodes, node.Name)
	})
	for _, name := range f.nodes {
		if !slices.ContainsFunc(nodes, func(node v1.Node) bool { return node.Name == name }) {
			return nil, fmt.Errorf("there is no Linux node %q to ask", name)
		}
	}
	if len(nodes) == 0 {
		return nil, errors.New("there is no Linux node to ask")
	}
	return nodes, nil
}

// cannotRunAddon is true of the nodes that the chart leaves out by default.
func cannotRunAddon(node v1.Node) bool {
	return node.Labels[v1.LabelOSStable] == "windows" ||
		node.Labels["eks.amazonaws.com/compute-type"] == "fargate" ||
		node.Labels["type"] == "virtual-kubelet"
}

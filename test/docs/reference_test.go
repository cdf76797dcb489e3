//go:build linux

package docs

import (
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"sigs.k8s.io/yaml"

	"github.com/localhostproxy/localhostproxy/internal/addon"
	"github.com/localhostproxy/localhostproxy/internal/plugin"
)

const chart = checkout + "/charts/localhost-nodeport-proxy"

// referenceTables returns, for each table under a heading, the second cell by each name in the first.
func referenceTables(g *WithT, heading string) []map[string]string {
	var all []map[string]string
	for _, table := range mustRead(g, checkout+"/docs/reference.md").tablesUnder(heading) {
		byName := map[string]string{}
		for _, row := range table {
			for name := range strings.SplitSeq(row[0], ", ") {
				byName[name] = row[1]
			}
		}
		all = append(all, byName)
	}
	g.Expect(all).NotTo(BeEmpty(), "the tables under %q", heading)
	return all
}

func TestFlagTablesHaveEachFlagWithItsDefault(t *testing.T) {
	g := NewWithT(t)
	commands := map[string]*cobra.Command{"Flags of the add-on": addon.NewCommand()}
	for _, name := range []string{"install", "status"} {
		command, _, err := plugin.NewCommand().Find([]string{name})
		g.Expect(err).NotTo(HaveOccurred())
		commands[name] = command
	}
	for heading, command := range commands {
		defaults := map[string]string{}
		command.LocalFlags().VisitAll(func(flag *pflag.Flag) {
			defaults["--"+flag.Name] = flag.DefValue
			if slices.Contains([]string{"false", "0", "[]"}, flag.DefValue) {
				defaults["--"+flag.Name] = ""
			}
		})
		g.Expect(referenceTables(g, heading)).To(ConsistOf(defaults), heading)
	}
}

// valuesUnder returns the values of a YAML mapping as JSON, by their dotted paths, at every depth.
func valuesUnder(prefix string, mapping json.RawMessage) map[string]string {
	var fields map[string]json.RawMessage
	// Anything else has no fields.
	_ = json.Unmarshal(mapping, &fields)
	values := map[string]string{}
	for name, value := range fields {
		values[prefix+name] = string(value)
		maps.Copy(values, valuesUnder(prefix+name+".", value))
	}
	return values
}

func readYAML(g *WithT, file string) json.RawMessage {
	text, err := os.ReadFile(file)
	g.Expect(err).NotTo(HaveOccurred())
	converted, err := yaml.YAMLToJSON(text)
	g.Expect(err).NotTo(HaveOccurred())
	return converted
}

func TestValueTableHasEachValueAndNoWrongDefault(t *testing.T) {
	g := NewWithT(t)
	table := referenceTables(g, "Chart values")[0]
	defaults := valuesUnder("", readYAML(g, chart+"/values.yaml"))
	schema := valuesUnder("", readYAML(g, chart+"/values.schema.json"))

	// Helm sets the first, and the plugin the second.
	listed := []string{"global", "carried"}
	for name, shown := range table {
		g.Expect(slices.Collect(maps.Keys(schema))).To(ContainElement("properties." + strings.ReplaceAll(name, ".", ".properties.")))
		if shown != "" {
			g.Expect(shown).To(MatchYAML(defaults[name]), name)
		}
		top, _, _ := strings.Cut(name, ".")
		listed = append(listed, top)
	}
	for path := range schema {
		if name, found := strings.CutPrefix(path, "properties."); found && !strings.Contains(name, ".") {
			g.Expect(listed).To(ContainElement(name))
		}
	}
}

// declaredMetrics returns the labels of each metric in the source. A scrape would miss those without a series.
func declaredMetrics(g *WithT) map[string][]string {
	declared := map[string][]string{}
	for _, file := range slices.Concat(filesIn(g, "pkg", ".go"), filesIn(g, "internal", ".go")) {
		syntax, err := parser.ParseFile(token.NewFileSet(), file, nil, 0)
		g.Expect(err).NotTo(HaveOccurred())
		for node := range ast.Preorder(syntax) {
			if call, ok := node.(*ast.CallExpr); ok && makesMetric(call) {
				name, labels := describeMetric(call)
				declared[name] = labels
			}
		}
	}
	return declared
}

func makesMetric(call *ast.CallExpr) bool {
	function, ok := call.Fun.(*ast.SelectorExpr)
	if !ok {
		return false
	}
	from, ok := function.X.(*ast.Ident)
	return ok && from.Name == "metrics" && strings.HasPrefix(function.Sel.Name, "New") && len(call.Args) > 0
}

// describeMetric goes by the call's strings: one is the name, and those in a list or a map are labels.
func describeMetric(call *ast.CallExpr) (name string, labels []string) {
	for node := range ast.Preorder(call) {
		switch node := node.(type) {
		case *ast.BasicLit:
			if rest, found := strings.CutPrefix(unquoted(node), "localhost_nodeport_"); found {
				name = rest
			}
		case *ast.CompositeLit:
			for _, element := range node.Elts {
				if pair, ok := element.(*ast.KeyValueExpr); ok {
					element = pair.Key
				}
				if label, ok := element.(*ast.BasicLit); ok {
					labels = append(labels, unquoted(label))
				}
			}
		}
	}
	return name, labels
}

func unquoted(literal *ast.BasicLit) string { return strings.Trim(literal.Value, `"`) }

func TestMetricTablesHaveEachMetricWithItsLabels(t *testing.T) {
	g := NewWithT(t)
	shared := []string{"ip_family protocol ", ""}
	listed := map[string]string{}
	for i, table := range referenceTables(g, "Metrics") {
		for name, label := range table {
			listed[name] = strings.TrimSpace(shared[i] + label)
		}
	}
	declared := map[string]string{}
	for name, labels := range declaredMetrics(g) {
		declared[name] = strings.Join(labels, " ")
	}
	g.Expect(listed).To(Equal(declared))
}

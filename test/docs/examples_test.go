package docs

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/yuin/goldmark/ast"
)

func TestEachExampleOfTheReadmeIsOneThatATestRuns(t *testing.T) {
	g := NewWithT(t)
	readme := mustRead(g, checkout+"/README.md")
	var blocks []string
	for _, block := range within[*ast.FencedCodeBlock](readme.root) {
		if string(block.Language(readme.source)) != "text" {
			blocks = append(blocks, readme.linesOf(block))
		}
	}
	g.Expect(blocks).To(ConsistOf(ContainSubstring(Install), ContainSubstring(TurnIPTablesOff), ContainSubstring(Check), ContainSubstring(Demo)))
}

func TestMakeTargetsThatTheDocsNameExist(t *testing.T) {
	g := NewWithT(t)
	makefile, err := os.ReadFile(checkout + "/Makefile")
	g.Expect(err).NotTo(HaveOccurred())
	command := regexp.MustCompile("(?m)(?:^|`|\\$ )make ([a-z-]+)")
	var targets []string
	for _, file := range filesIn(g, ".", ".md") {
		for _, match := range command.FindAllStringSubmatch(string(mustRead(g, file).source), -1) {
			targets = append(targets, match[1])
		}
	}
	g.Expect(targets).To(ContainElement("demo"))
	for _, target := range targets {
		g.Expect(string(makefile)).To(ContainSubstring("\n%s:", target))
	}
}

func TestNodeLocalDaemonsServiceIsTheExamples(t *testing.T) {
	g := NewWithT(t)
	shown, err := Find(checkout+"/docs/recipes.md", "kind: Service")
	g.Expect(err).NotTo(HaveOccurred())
	manifest, err := os.ReadFile(checkout + "/deploy/examples/node-local-daemon.yaml")
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(string(manifest)).To(HaveSuffix("---\n" + shown.Commands))
}

func TestChartOfTheBenchmarkHasTheFiguresOfItsTable(t *testing.T) {
	g := NewWithT(t)
	svg, err := os.ReadFile(checkout + "/docs/traffic.svg")
	g.Expect(err).NotTo(HaveOccurred())
	title := regexp.MustCompile(`^([^<]+) <tspan class="note">\(([^)]+)\)`)
	figure := regexp.MustCompile(`>([\d.]+)</text></g>`)
	var drawn [][]string
	for _, panel := range strings.Split(string(svg), `<text y="17" class="title">`)[1:] {
		row := []string{strings.Join(title.FindStringSubmatch(panel)[1:], ", ")}
		for _, match := range figure.FindAllStringSubmatch(panel, -1) {
			row = append(row, match[1])
		}
		drawn = append(drawn, row)
	}

	found := mustRead(g, checkout+"/docs/performance.md").tablesUnder("Traffic")
	g.Expect(found).NotTo(BeEmpty())
	var listed [][]string
	for _, row := range found[0] {
		listed = append(listed, slices.DeleteFunc(row, func(cell string) bool { return cell == "" }))
	}
	g.Expect(listed).To(ConsistOf(drawn))
}

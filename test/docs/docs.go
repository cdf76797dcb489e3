// Package docs reads the project's Markdown, so that tests can run its examples. Its own
// tests check the links, and hold the tables to the code.
package docs

import (
	"fmt"
	"os"
	"strings"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

// Each of these is a phrase by which a test finds one of the README's examples, and runs it.
const (
	Install         = "make image plugin"
	TurnIPTablesOff = "localhostNodePorts: false"
	Check           = "$ kubectl localhost-nodeport status"
	Demo            = "$ make demo"
)

// Example is a fenced block. In a console block the commands are the lines after "$ ",
// and the rest is their output. Any other block has no output.
type Example struct {
	Commands, Output string
}

// Find returns the one example in a file that has all the phrases.
func Find(file string, phrases ...string) (Example, error) {
	p, err := readPage(file)
	if err != nil {
		return Example{}, err
	}
	var found []Example
	for _, block := range within[*ast.FencedCodeBlock](p.root) {
		if containsAll(p.linesOf(block), phrases) {
			found = append(found, p.example(block))
		}
	}
	if len(found) != 1 {
		return Example{}, fmt.Errorf("%s has %d examples with %q, and not one", file, len(found), phrases)
	}
	return found[0], nil
}

func containsAll(text string, phrases []string) bool {
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			return false
		}
	}
	return true
}

// page is a parsed file. Its nodes point into the source.
type page struct {
	source []byte
	root   ast.Node
}

func readPage(file string) (page, error) {
	source, err := os.ReadFile(file)
	parser := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser()
	return page{source, parser.Parse(text.NewReader(source))}, err
}

func (p page) linesOf(block ast.Node) string {
	return string(block.Lines().Value(p.source))
}

func (p page) example(block *ast.FencedCodeBlock) Example {
	if string(block.Language(p.source)) != "console" {
		return Example{Commands: p.linesOf(block)}
	}
	var e Example
	for line := range strings.Lines(p.linesOf(block)) {
		if command, found := strings.CutPrefix(line, "$ "); found {
			e.Commands += command
		} else {
			e.Output += line
		}
	}
	return e
}

// within returns the nodes of one type below a parent, in the page's order.
func within[T ast.Node](parent ast.Node) []T {
	var nodes []T
	for child := parent.FirstChild(); child != nil; child = child.NextSibling() {
		if node, ok := child.(T); ok {
			nodes = append(nodes, node)
		}
		nodes = append(nodes, within[T](child)...)
	}
	return nodes
}

package docs

import (
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	. "github.com/onsi/gomega"
	"github.com/yuin/goldmark/ast"
	tables "github.com/yuin/goldmark/extension/ast"
)

const checkout = "../.."

// filesIn returns the project's own files below a directory that end in one of the extensions.
func filesIn(g *WithT, directory string, extensions ...string) []string {
	var files []string
	g.Expect(filepath.WalkDir(filepath.Join(checkout, directory), func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.Name() == "_output" || entry.Name() == ".git":
			return fs.SkipDir
		case slices.Contains(extensions, filepath.Ext(path)):
			files = append(files, path)
		}
		return nil
	})).To(Succeed())
	g.Expect(files).NotTo(BeEmpty())
	return files
}

func mustRead(g *WithT, file string) page {
	p, err := readPage(file)
	g.Expect(err).NotTo(HaveOccurred())
	return p
}

// textOf returns a node's words without their markup.
func (p page) textOf(node ast.Node) string {
	var text strings.Builder
	for _, part := range within[*ast.Text](node) {
		text.Write(part.Value(p.source))
	}
	return text.String()
}

// tablesUnder returns the cells of each table between a heading and the next, without its header.
func (p page) tablesUnder(heading string) [][][]string {
	var found [][][]string
	var current string
	for node := p.root.FirstChild(); node != nil; node = node.NextSibling() {
		if node.Kind() == ast.KindHeading {
			current = p.textOf(node)
		}
		if node.Kind() == tables.KindTable && current == heading {
			found = append(found, p.rowsOf(node))
		}
	}
	return found
}

func (p page) rowsOf(table ast.Node) [][]string {
	var rows [][]string
	for _, row := range within[*tables.TableRow](table) {
		var cells []string
		for _, cell := range within[*tables.TableCell](row) {
			cells = append(cells, p.textOf(cell))
		}
		rows = append(rows, cells)
	}
	return rows
}

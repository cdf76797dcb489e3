package main

import (
	"bytes"
	"fmt"
	"go/format"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const (
	ownModule   = "github.com/localhostproxy/localhostproxy"
	licenceFile = "hack/boilerplate/boilerplate.go.txt"
)

// dirCopy takes a directory of this repository, and all below it, into the tree.
type dirCopy struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Except has the beginnings of the names of files and directories to leave out.
	Except []string `json:"except"`
}

func (c dirCopy) leavesOut(name string) bool {
	return slices.ContainsFunc(c.Except, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

func (c dirCopy) apply(repo string, t *tree, allCopies []dirCopy) error {
	licence, err := t.read(licenceFile)
	if err != nil {
		return err
	}
	source := os.DirFS(filepath.Join(repo, c.From))
	return fs.WalkDir(source, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return fmt.Errorf("copying %s: %w", c.From, err)
		}
		if entry.IsDir() && c.leavesOut(entry.Name()) {
			return fs.SkipDir
		}
		if entry.IsDir() || strings.HasPrefix(entry.Name(), ".") || c.leavesOut(entry.Name()) {
			return nil
		}
		content, err := fs.ReadFile(source, name)
		if err == nil && path.Ext(name) == ".go" {
			content, err = rewriteImports(withLicence(content, licence), allCopies)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", path.Join(c.From, name), err)
		}
		return t.create(path.Join(c.To, name), content)
	})
}

// withLicence keeps a build constraint on the first line, where Kubernetes'
// check of the header expects it.
func withLicence(src, licence []byte) []byte {
	var constraint []byte
	if bytes.HasPrefix(src, []byte("//go:build")) {
		constraint, src, _ = bytes.Cut(src, []byte("\n"))
	}
	return bytes.Join([][]byte{constraint, licence, src}, []byte("\n\n"))
}

func rewriteImports(src []byte, copies []dirCopy) ([]byte, error) {
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, "", src, parser.ParseComments)
	if err != nil {
		return nil, err
	}
	for _, spec := range file.Imports {
		dir, ours := strings.CutPrefix(importOf(spec), ownModule+"/")
		if !ours {
			continue
		}
		i := slices.IndexFunc(copies, func(c dirCopy) bool { return strings.HasPrefix(dir+"/", c.From+"/") })
		if i < 0 {
			return nil, fmt.Errorf("imports %s, which the series does not take into Kubernetes", spec.Path.Value)
		}
		spec.Path.Value = strconv.Quote(importPath(copies[i].To + strings.TrimPrefix(dir, copies[i].From)))
	}
	var out bytes.Buffer
	err = format.Node(&out, fset, file)
	return out.Bytes(), err
}

package main

import (
	"bytes"
	"fmt"
	"go/format"
	"path"
	"slices"
	"strconv"
	"strings"
)

const (
	ownModule   = "github.com/localhostproxy/localhostproxy"
	licenceFile = "hack/boilerplate/boilerplate.go.txt"
)

// move says where a directory of this repository, and all below it, goes in Kubernetes.
type move struct{ from, to string }

var sources = []move{
	{"pkg/proxy/localhostproxy", "pkg/proxy/localhostproxy"},
	{"pkg/proxy/localhosthook", "pkg/proxy/localhosthook"},
	{"hack/upstream/_files", "."},
}

// upstreamPath returns false for a path that the series does not take.
func upstreamPath(name string) (string, bool) {
	i := slices.IndexFunc(sources, func(m move) bool { return strings.HasPrefix(name+"/", m.from+"/") })
	if i < 0 {
		return "", false
	}
	return path.Join(sources[i].to, strings.TrimPrefix(name, sources[i].from)), true
}

// copyInto writes the files that differ from their earlier state.
func (files ownFiles) copyInto(t *tree, earlier ownFiles) error {
	for name, content := range files {
		if bytes.Equal(content, earlier[name]) {
			continue
		}
		licence, err := t.read(licenceFile)
		if err == nil && path.Ext(name) == ".go" {
			content, err = rewriteImports(withLicence(content, licence))
		}
		target, _ := upstreamPath(name)
		if err == nil && earlier[name] == nil {
			err = t.create(target, nil)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		t.changed[target] = content
	}
	return nil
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

func rewriteImports(src []byte) ([]byte, error) {
	s, err := parseSource(src)
	if err != nil {
		return nil, err
	}
	for _, spec := range s.file.Imports {
		dir, ours := strings.CutPrefix(importOf(spec), ownModule+"/")
		if !ours {
			continue
		}
		target, taken := upstreamPath(dir)
		if !taken {
			return nil, fmt.Errorf("imports %s, which the series does not take into Kubernetes", spec.Path.Value)
		}
		spec.Path.Value = strconv.Quote(importPath(target))
	}
	var out bytes.Buffer
	err = format.Node(&out, s.fset, s.file)
	return out.Bytes(), err
}

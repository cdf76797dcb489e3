package main

import (
	"bytes"
	"fmt"
	"go/ast"
	"go/format"
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
)

// ownFiles are some of this repository's, by their paths here.
type ownFiles map[string][]byte

// readOwn returns every file below the directories that the series takes from.
func readOwn(repo string) (ownFiles, error) {
	files, root := ownFiles{}, os.DirFS(repo)
	for _, source := range sources {
		err := fs.WalkDir(root, source.from, func(name string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				files[name], err = fs.ReadFile(root, name)
			}
			return err
		})
		if err != nil && !os.IsNotExist(err) {
			return nil, err
		}
	}
	return files, nil
}

// ownAfterEach returns our files as they are after each recipe. This repository has only
// the last state, so it works backwards, and takes out what each recipe brings.
func ownAfterEach(repo string, recipes []recipe) ([]ownFiles, error) {
	files, err := readOwn(repo)
	if err != nil {
		return nil, err
	}
	states := make([]ownFiles, len(recipes))
	for i, r := range slices.Backward(recipes) {
		states[i] = maps.Clone(files)
		if err := r.takeOut(files); err != nil {
			return nil, fmt.Errorf("%s: %w", r.name, err)
		}
	}
	if len(files) > 0 {
		return nil, fmt.Errorf("no recipe in %s adds %s", seriesDir, strings.Join(slices.Sorted(maps.Keys(files)), ", "))
	}
	return states, nil
}

func (r recipe) takeOut(files ownFiles) error {
	for _, pattern := range r.Adds {
		before := len(files)
		maps.DeleteFunc(files, func(name string, _ []byte) bool { return matches(pattern, name) })
		if len(files) == before {
			return fmt.Errorf("%q matches no file that a later recipe has not added", pattern)
		}
	}
	for _, part := range r.Parts {
		name, err := only(slices.DeleteFunc(slices.Collect(maps.Keys(files)), func(name string) bool { return !matches(part.Path, name) }))
		if err == nil {
			files[name], err = part.apply(files[name])
		}
		if err == nil {
			files[name], err = withoutUnusedImports(files[name])
		}
		if err != nil {
			return fmt.Errorf("%s: %w", part.Path, err)
		}
	}
	return takeOutTests(files, r.Tests)
}

// matches reports whether a pattern fits the end of a file's path, or of a directory above it.
func matches(pattern, name string) bool {
	elements, length := strings.Split(name, "/"), strings.Count(pattern, "/")+1
	for start := range len(elements) - length + 1 {
		if fits, _ := path.Match(pattern, path.Join(elements[start:start+length]...)); fits {
			return true
		}
	}
	return false
}

// takeOutTests removes each declaration of a test file that has one of the words in it,
// and then those of the same package that use what has been removed.
func takeOutTests(files ownFiles, words []string) error {
	gone := map[string][]string{}
	for again := len(words) > 0; again; {
		again = false
		for name, src := range files {
			if !strings.HasSuffix(name, "_test.go") {
				continue
			}
			dir := path.Dir(name)
			rest, removed, err := withoutDeclarations(src, slices.Concat(words, gone[dir]))
			if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			files[name], gone[dir] = rest, append(gone[dir], removed...)
			again = again || len(removed) > 0
			if rest == nil {
				delete(files, name)
			}
		}
	}
	return nil
}

// withoutDeclarations returns nil if it has removed them all, and the names that they had.
func withoutDeclarations(src []byte, words []string) (rest []byte, removed []string, err error) {
	s, err := parseSource(src)
	if err != nil {
		return nil, nil, err
	}
	hasWord := regexp.MustCompile(`\b(` + strings.Join(words, "|") + `)\b`)
	kept := 0
	for _, decl := range slices.Backward(s.file.Decls) {
		names := namesOf(decl)
		switch {
		case len(names) == 0:
		case hasWord.Match(s.textOf(decl)):
			start, end := s.lines(decl)
			src, removed = slices.Concat(src[:start], src[end:]), append(removed, names...)
		default:
			kept++
		}
	}
	if kept > 0 {
		rest, err = withoutUnusedImports(src)
	}
	return rest, removed, err
}

var majorVersion = regexp.MustCompile(`/v\d+$`)

func withoutUnusedImports(src []byte) ([]byte, error) {
	s, err := parseSource(src)
	if err != nil {
		return nil, err
	}
	used := map[string]bool{"_": true}
	for node := range ast.Preorder(s.file) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			used[string(s.textOf(selector.X))] = true
		}
	}
	for _, spec := range slices.Backward(s.file.Imports) {
		name := path.Base(majorVersion.ReplaceAllString(importOf(spec), ""))
		if spec.Name != nil {
			name = spec.Name.Name
		}
		if !used[name] {
			start, end := s.lines(spec)
			src = slices.Concat(src[:start], src[end:])
		}
	}
	return format.Source(bytes.Replace(src, []byte("import (\n)\n"), nil, 1))
}

package main

import (
	"bytes"
	"errors"
	"fmt"
	"go/ast"
	"go/token"
	"regexp"
	"slices"
	"strings"
)

var errNotFound = errors.New("not found")

// source is a parsed Go file in which anchors are looked up.
type source struct {
	text []byte
	fset *token.FileSet
	file *ast.File
}

func (s *source) offset(pos token.Pos) int { return s.fset.Position(pos).Offset }
func (s *source) line(pos token.Pos) int   { return s.fset.Position(pos).Line }

func (s *source) textOf(node ast.Node) []byte {
	return s.text[s.offset(node.Pos()):s.offset(node.End())]
}

// declaration returns the top-level function, method, type, or group of
// constants or variables that declares name.
func (s *source) declaration(name string) (ast.Decl, error) {
	found := slices.DeleteFunc(slices.Clone(s.file.Decls), func(decl ast.Decl) bool { return !slices.Contains(namesOf(decl), name) })
	decl, err := only(found)
	if err != nil {
		return nil, fmt.Errorf("declaration %w", err)
	}
	return decl, nil
}

// namesOf returns none for imports.
func namesOf(decl ast.Decl) (names []string) {
	if fn, ok := decl.(*ast.FuncDecl); ok {
		return []string{fn.Name.Name}
	}
	for _, spec := range decl.(*ast.GenDecl).Specs {
		switch spec := spec.(type) {
		case *ast.TypeSpec:
			names = append(names, spec.Name.Name)
		case *ast.ValueSpec:
			names = append(names, spec.Names[0].Name)
		}
	}
	return names
}

// item returns the one statement, field, constant, variable or map entry in decl
// that begins with the given whole words.
func (s *source) item(decl ast.Decl, beginning string) (ast.Node, error) {
	pattern := `^` + regexp.QuoteMeta(beginning)
	if regexp.MustCompile(`\w$`).MatchString(beginning) {
		pattern += `\b`
	}
	begins := regexp.MustCompile(pattern)
	var found []ast.Node
	for node := range ast.Preorder(decl) {
		switch node.(type) {
		case ast.Stmt, *ast.Field, *ast.ValueSpec, *ast.KeyValueExpr:
			if begins.Match(s.textOf(node)) {
				found = append(found, node)
			}
		}
	}
	return only(found)
}

// calls returns the calls in decl that pass arguments to the named function.
func (s *source) calls(decl ast.Decl, function string) ([]*ast.CallExpr, error) {
	var found []*ast.CallExpr
	for node := range ast.Preorder(decl) {
		if call, ok := node.(*ast.CallExpr); ok && len(call.Args) > 0 && string(s.textOf(call.Fun)) == function {
			found = append(found, call)
		}
	}
	if len(found) == 0 {
		return nil, errNotFound
	}
	return found, nil
}

// only refuses to guess between matches: a hook in the wrong place may well compile.
func only[T any](found []T) (T, error) {
	var none T
	switch len(found) {
	case 0:
		return none, errNotFound
	case 1:
		return found[0], nil
	default:
		return none, fmt.Errorf("found %d times, and must be unique", len(found))
	}
}

// lines returns the offsets of the whole lines that hold node and the comment
// above it.
func (s *source) lines(node ast.Node) (start, end int) {
	lineStart := func(pos token.Pos) int { return bytes.LastIndexByte(s.text[:s.offset(pos)], '\n') + 1 }
	start = lineStart(node.Pos())
	for _, comment := range s.file.Comments {
		alone := len(bytes.TrimSpace(s.text[lineStart(comment.Pos()):s.offset(comment.Pos())])) == 0
		if alone && s.line(comment.End()) == s.line(node.Pos())-1 {
			start = lineStart(comment.Pos())
		}
	}
	end = s.offset(node.End())
	return start, end + bytes.IndexByte(s.text[end:], '\n') + 1
}

func importOf(spec *ast.ImportSpec) string {
	return strings.Trim(spec.Path.Value, "\"`")
}

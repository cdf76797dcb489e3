package main

import (
	"bytes"
	"errors"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/ast/astutil"
)

// fileEdits are the changes to one Go file. They apply in order,
// so one may anchor on what an earlier one added.
type fileEdits struct {
	Path    string   `json:"path"`
	Imports []string `json:"imports"`
	Edits   []edit   `json:"edits"`
}

// edit puts Text at an anchor: the node that begins with At, inside the
// top-level declaration named In.
type edit struct {
	In   string `json:"in"`
	At   string `json:"at"`
	Do   action `json:"do"`
	Text string `json:"text"`
	// Span is the first and last words of what reword replaces.
	Span [2]string `json:"span"`
}

type action string

const (
	// An edit without an action removes the lines of its anchor: the whole declaration, if it has no At.
	remove action = ""
	// Lines next to a statement, a field, a constant or variable, or a map entry.
	before action = "before"
	after  action = "after"
	// The end of an if statement's condition.
	condition action = "condition"
	// A last argument, in every call of the function At.
	argument action = "argument"
	// A last parameter of the function In.
	parameter action = "parameter"
	// Part of a field's comment, or of a statement. Without an anchor, part of the file.
	reword action = "reword"
)

// splice replaces the bytes from start to end.
type splice struct {
	start, end int
	text       string
}

func (f fileEdits) apply(src []byte) ([]byte, error) {
	for _, e := range f.Edits {
		s, err := parseSource(src)
		if err != nil {
			return nil, err
		}
		splices, err := e.plan(s)
		if err != nil {
			return nil, fmt.Errorf("anchor %q in %s: %w", e.At, e.In, err)
		}
		// From the end, so that the offsets of the others stay right.
		slices.SortFunc(splices, func(a, b splice) int { return b.start - a.start })
		for _, sp := range splices {
			src = slices.Concat(src[:sp.start], []byte(sp.text), src[sp.end:])
		}
		if src, err = format.Source(src); err != nil {
			return nil, fmt.Errorf("the text for anchor %q in %s does not parse there: %w", e.At, e.In, err)
		}
	}

	s, err := parseSource(src)
	if err != nil {
		return nil, err
	}
	for _, path := range f.Imports {
		astutil.AddImport(s.fset, s.file, path)
	}
	var out bytes.Buffer
	err = format.Node(&out, s.fset, s.file)
	return out.Bytes(), err
}

func parseSource(text []byte) (*source, error) {
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, "", text, parser.ParseComments|parser.SkipObjectResolution)
	return &source{text: text, fset: fset, file: file}, err
}

func (e edit) plan(s *source) ([]splice, error) {
	text := strings.TrimSpace(e.Text)
	if e.In == "" && e.Do == reword {
		return e.reword(s, 0, len(s.text), text)
	}
	decl, err := s.declaration(e.In)
	if err != nil {
		return nil, err
	}
	if e.At == "" && e.Do == remove {
		return e.planAt(s, decl, text)
	}
	switch e.Do {
	case parameter:
		fn, ok := decl.(*ast.FuncDecl)
		if !ok || fn.Type.Params.NumFields() == 0 {
			return nil, errors.New("not a function with parameters")
		}
		params := fn.Type.Params
		return []splice{s.extendList(params.List[len(params.List)-1], params.Closing, text)}, nil
	case argument:
		calls, err := s.calls(decl, e.At)
		var splices []splice
		for _, call := range calls {
			splices = append(splices, s.extendList(call.Args[len(call.Args)-1], call.Rparen, text))
		}
		return splices, err
	case remove, before, after, condition, reword:
		node, err := s.item(decl, e.At)
		if err != nil {
			return nil, err
		}
		return e.planAt(s, node, text)
	default:
		return nil, fmt.Errorf("unknown action %q", e.Do)
	}
}

func (e edit) planAt(s *source, node ast.Node, text string) ([]splice, error) {
	start, end := s.lines(node)
	switch e.Do {
	case remove:
		return []splice{{start, end, ""}}, nil
	case before:
		return []splice{{start, start, text + "\n\n"}}, nil
	case after:
		return []splice{{end, end, "\n" + text + "\n"}}, nil
	case condition:
		stmt, ok := node.(*ast.IfStmt)
		if !ok {
			return nil, errors.New("not an if statement")
		}
		at := s.offset(stmt.Cond.End())
		return []splice{{at, at, " " + text}}, nil
	default:
		lineBreak := " "
		if _, ok := node.(*ast.Field); ok {
			lineBreak = "\n// "
		}
		return e.reword(s, start, end, strings.ReplaceAll(text, "\n", lineBreak))
	}
}

func (e edit) reword(s *source, start, end int, text string) ([]splice, error) {
	span := regexp.MustCompile(`(?s)` + wrappable(e.Span[0]) + `.*?` + wrappable(e.Span[1])).FindIndex(s.text[start:end])
	if span == nil || slices.Contains(e.Span[:], "") {
		return nil, fmt.Errorf("no words from %q to %q", e.Span[0], e.Span[1])
	}
	return []splice{{start + span[0], start + span[1], text}}, nil
}

// wrappable returns a pattern for words wherever a comment breaks its lines.
func wrappable(words string) string {
	return strings.ReplaceAll(regexp.QuoteMeta(words), " ", `(?:\s|//)+`)
}

// extendList follows the list's layout: one item a line, or all in a row.
func (s *source) extendList(last ast.Node, closing token.Pos, text string) splice {
	separator := ", "
	if s.line(closing) > s.line(last.End()) {
		separator = ",\n"
	}
	at := s.offset(last.End())
	return splice{at, at, separator + text}
}

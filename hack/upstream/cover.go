package main

import (
	"bytes"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"text/template"
)

// coverLetter fills in the template, so that its figures are the docs' and its counts the series' own.
func coverLetter(repo string, patches []patch) (string, error) {
	last := patches[len(patches)-1].own
	letter, err := template.New(coverFile).Funcs(template.FuncMap{
		"lines": last.sourceLines,
		"table": func(file, heading string) (string, error) { return tableIn(filepath.Join(repo, file), heading) },
	}).ParseFiles(filepath.Join(repo, seriesDir, coverFile))
	if err != nil {
		return "", err
	}
	var text strings.Builder
	err = letter.Execute(&text, patches)
	return text.String(), err
}

// sourceLines counts those of the Go files that match a pattern, apart from tests.
func (files ownFiles) sourceLines(patterns ...string) (lines int) {
	for name, content := range files {
		if isSource(name) && slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, name) }) {
			lines += bytes.Count(content, []byte("\n"))
		}
	}
	return lines
}

func isSource(name string) bool {
	return path.Ext(name) == ".go" && !strings.HasSuffix(name, "_test.go") && !matches("nettest", name)
}

// tableIn returns the first Markdown table after a heading.
func tableIn(file, heading string) (string, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	_, section, _ := strings.Cut(string(text), "# "+heading)
	_, rows, found := strings.Cut(section, "\n|")
	if !found {
		return "", fmt.Errorf("%s has no table under %q", file, heading)
	}
	rows, _, _ = strings.Cut(rows, "\n\n")
	return "|" + rows, nil
}

package main

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rogpeppe/go-internal/diff"
	"sigs.k8s.io/yaml"
)

const (
	seriesDir = "hack/upstream/series"
	coverFile = "cover-letter.txt"
)

// recipe is one file of seriesDir, and becomes one patch.
type recipe struct {
	name string

	// Subject is empty in the last recipe, which has what stays in this repository.
	Subject string `json:"subject"`
	Body    string `json:"body"`
	// Adds has patterns for the files of ours that the patch brings.
	Adds []string `json:"adds"`
	// Parts has the edits that take what it brings out of the files of earlier patches.
	Parts []fileEdits `json:"parts"`
	// Tests has words. It brings each test and helper that has one, or uses a helper that does.
	Tests []string `json:"tests"`
	// Files has its edits to Kubernetes' own.
	Files []fileEdits `json:"files"`
}

type patch struct {
	name string
	// mail is in the form that git am reads.
	mail string
	// own has our files as they are once it is applied.
	own ownFiles

	// These are for the cover letter. Lines is by how many the source grows, without tests and licences.
	Subject string
	Lines   int
}

func readRecipes(repo string) ([]recipe, error) {
	entries, err := os.ReadDir(filepath.Join(repo, seriesDir))
	if err != nil {
		return nil, fmt.Errorf("%w; run this from the root of the repository", err)
	}
	var recipes []recipe
	for _, entry := range entries {
		name, ok := strings.CutSuffix(entry.Name(), ".yaml")
		if !ok {
			continue
		}
		content, err := os.ReadFile(filepath.Join(repo, seriesDir, entry.Name()))
		if err != nil {
			return nil, err
		}
		r := recipe{name: name}
		if err := yaml.UnmarshalStrict(content, &r); err != nil {
			return nil, fmt.Errorf("%s/%s: %w", seriesDir, entry.Name(), err)
		}
		recipes = append(recipes, r)
	}
	return recipes, nil
}

// generate returns the series for base, which it leaves as it is.
func generate(repo string, base *tree, author string) ([]patch, error) {
	recipes, err := readRecipes(repo)
	if err != nil {
		return nil, err
	}
	states, err := ownAfterEach(repo, recipes)
	if err != nil {
		return nil, err
	}
	recipes = slices.DeleteFunc(recipes, func(r recipe) bool { return r.Subject == "" })

	var patches []patch
	before, earlier := base, ownFiles{}
	for i, r := range recipes {
		after := before.clone()
		if err := errors.Join(states[i].copyInto(after, earlier), r.edit(after)); err != nil {
			return nil, fmt.Errorf("%s: %w", r.name, err)
		}
		mail := header(author, i+1, len(recipes), r.Subject) + r.Body + "---\n" + gitDiff(before, after)
		lines := states[i].sourceLines("*") - earlier.sourceLines("*") + r.editedLines(before, after)
		patches = append(patches, patch{name: r.name + ".patch", mail: mail, own: states[i], Subject: r.Subject, Lines: lines})
		before, earlier = after, states[i]
	}
	return patches, nil
}

func header(author string, number, total int, subject string) string {
	return fmt.Sprintf("From %040d Mon Sep 17 00:00:00 2001\nFrom: %s\nSubject: [PATCH %02d/%d] %s\nContent-Type: text/plain; charset=UTF-8\n\n",
		0, author, number, total, subject)
}

// editedLines returns by how many Kubernetes' own files grow.
func (r recipe) editedLines(before, after *tree) (lines int) {
	for _, f := range r.Files {
		old, _ := before.read(f.Path)
		lines += bytes.Count(after.changed[f.Path], []byte("\n")) - bytes.Count(old, []byte("\n"))
	}
	return lines
}

func (r recipe) edit(t *tree) error {
	for _, f := range r.Files {
		src, err := t.read(f.Path)
		if err == nil {
			t.changed[f.Path], err = f.apply(src)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", f.Path, err)
		}
	}
	return nil
}

func gitDiff(before, after *tree) string {
	var out strings.Builder
	for _, name := range slices.Sorted(maps.Keys(after.changed)) {
		// A file that was edited has been read, so one that cannot be read is new.
		old, err := before.read(name)
		oldLabel, mode := "a/"+name, ""
		if err != nil {
			oldLabel, mode = "/dev/null", "new file mode 100644\n"
		} else if bytes.Equal(old, after.changed[name]) {
			continue
		}
		// Git has its own form of the first line.
		_, unified, _ := bytes.Cut(diff.Diff(oldLabel, old, "b/"+name, after.changed[name]), []byte("\n"))
		fmt.Fprintf(&out, "diff --git a/%s b/%s\n%s%s", name, name, mode, unified)
	}
	return out.String()
}

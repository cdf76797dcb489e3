package main

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/rogpeppe/go-internal/diff"
	"sigs.k8s.io/yaml"
)

const seriesDir = "hack/upstream/series"

// recipe is one file of seriesDir, and becomes one patch.
type recipe struct {
	name string

	Subject string      `json:"subject"`
	Body    string      `json:"body"`
	Copies  []dirCopy   `json:"copies"`
	Files   []fileEdits `json:"files"`
}

type patch struct {
	name string
	// mail is in the form that git am reads.
	mail string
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
	var copies []dirCopy
	for _, r := range recipes {
		copies = append(copies, r.Copies...)
	}

	var patches []patch
	before := base
	for i, r := range recipes {
		after := before.clone()
		if err := r.apply(repo, after, copies); err != nil {
			return nil, fmt.Errorf("%s: %w", r.name, err)
		}
		header := fmt.Sprintf("From %040d Mon Sep 17 00:00:00 2001\nFrom: %s\nSubject: [PATCH %d/%d] %s\nContent-Type: text/plain; charset=UTF-8\n",
			0, author, i+1, len(recipes), r.Subject)
		patches = append(patches, patch{name: r.name + ".patch", mail: header + "\n" + r.Body + "---\n" + gitDiff(before, after)})
		before = after
	}
	return patches, nil
}

func (r recipe) apply(repo string, t *tree, allCopies []dirCopy) error {
	for _, c := range r.Copies {
		if err := c.apply(repo, t, allCopies); err != nil {
			return err
		}
	}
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

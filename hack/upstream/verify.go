package main

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/bluekeyes/go-gitdiff/gitdiff"
	"golang.org/x/mod/modfile"
)

type platform struct{ os, arch string }

func (p platform) String() string { return p.os + "/" + p.arch }

// platforms are those for which the whole series must type-check: all of
// Kubernetes' servers and nodes, and the Macs on which its tests are compiled.
// Each prefix of it must for the first.
var platforms = []platform{
	{"linux", "amd64"}, {"linux", "arm64"}, {"linux", "s390x"}, {"linux", "ppc64le"}, {"windows", "amd64"}, {"darwin", "arm64"},
}

// verify works from the patches' text, with an applier that shares no code with
// the generator.
func verify(repo string, base *tree, patches []patch) error {
	patched, files := base.clone(), newFileCache()
	for i, p := range patches {
		if err := applyPatch(patched, p.mail); err != nil {
			return fmt.Errorf("%s does not apply: %w", p.name, err)
		}
		whole, due := i == len(patches)-1, platforms[:1]
		if whole {
			due = platforms
		}
		for _, platform := range due {
			if err := checkTree(repo, patched, platform, files, whole && platform == platforms[0]); err != nil {
				return fmt.Errorf("with the series applied up to %s, for %s:\n%w", p.name, platform, err)
			}
		}
		fmt.Printf("%s applies, and type-checks with its tests for %v\n", p.name, due)
	}
	return nil
}

func checkTree(repo string, t *tree, platform platform, files *fileCache, withExports bool) error {
	prog, err := loadProgram(repo, t, platform, files)
	if err != nil {
		return err
	}
	c := newChecker(prog)
	if err := errors.Join(checkRequirements(t, prog), c.typeCheck()); err != nil || !withExports {
		return err
	}
	return c.checkExports()
}

func applyPatch(t *tree, mail string) error {
	files, _, err := gitdiff.Parse(strings.NewReader(mail))
	if err != nil {
		return err
	}
	if len(files) == 0 {
		return errors.New("it changes no file")
	}
	for _, file := range files {
		if file.IsNew {
			if err := t.create(file.NewName, nil); err != nil {
				return err
			}
		}
		old, err := t.read(file.NewName)
		if err != nil {
			return err
		}
		var out bytes.Buffer
		if err := errors.Join(checkPositions(file), gitdiff.Apply(&out, bytes.NewReader(old), file)); err != nil {
			return fmt.Errorf("%s: %w", file.NewName, err)
		}
		t.changed[file.NewName] = out.Bytes()
	}
	return nil
}

// checkPositions covers the line numbers that gitdiff ignores. Git starts from
// them when it looks for a hunk's place.
func checkPositions(file *gitdiff.File) error {
	var added int64
	for _, hunk := range file.TextFragments {
		if !file.IsNew && hunk.NewPosition != hunk.OldPosition+added {
			return fmt.Errorf("hunk %s should start at line %d of the new file", strings.TrimSpace(hunk.Header()), hunk.OldPosition+added)
		}
		added += hunk.NewLines - hunk.OldLines
	}
	return nil
}

// checkRequirements finds imports that resolve here only because this repository
// requires more than Kubernetes does.
func checkRequirements(t *tree, prog *program) error {
	content, err := t.read("go.mod")
	if err != nil {
		return err
	}
	goMod, err := modfile.ParseLax("go.mod", content, nil)
	if err != nil {
		return err
	}
	required := map[string]bool{kubernetes: true}
	for _, r := range goMod.Require {
		required[r.Mod.Path] = true
	}
	var errs []error
	for _, pkg := range prog.touched {
		for _, spec := range pkg.imports() {
			if dep := prog.dependencies[importOf(spec)]; dep != nil && dep.Module != nil && !required[dep.Module.Path] {
				errs = append(errs, fmt.Errorf("%s: Kubernetes' go.mod lacks %s", prog.files.fset.Position(spec.Pos()), dep.Module.Path))
			}
		}
	}
	return errors.Join(errs...)
}

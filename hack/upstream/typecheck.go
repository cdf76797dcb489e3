package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/types"
	"maps"
	"slices"
)

// typeCheck checks the touched packages in full, without and with their tests.
func (c *checker) typeCheck() error {
	for _, path := range slices.Sorted(maps.Keys(c.touched)) {
		if _, err := c.Import(path); err != nil {
			return err
		}
		pkg := c.touched[path]
		withTests, err := c.check(path, slices.Concat(pkg.code, pkg.tests), c, &types.Info{})
		if err != nil {
			return err
		}
		if len(pkg.externalTests) > 0 {
			external := c.replacing(withTests)
			if _, err := external.check(path+"_test", pkg.externalTests, external, &types.Info{}); err != nil {
				return err
			}
		}
	}
	return nil
}

// checker is a types.Importer that works from source.
type checker struct {
	*program
	// done holds nil for a package that is being checked.
	done map[string]*types.Package
	// uses has the names in each touched package, without its tests.
	uses map[string]*types.Info
}

func newChecker(p *program) *checker {
	return &checker{program: p, done: map[string]*types.Package{"unsafe": types.Unsafe}, uses: map[string]*types.Info{}}
}

func (c *checker) Import(path string) (*types.Package, error) {
	if pkg, seen := c.done[path]; pkg != nil {
		return pkg, nil
	} else if seen {
		return nil, fmt.Errorf("import cycle through %s", path)
	}
	c.done[path] = nil
	pkg, err := c.load(path)
	if err != nil {
		delete(c.done, path)
		return nil, err
	}
	c.done[path] = pkg
	return pkg, nil
}

func (c *checker) load(path string) (*types.Package, error) {
	if pkg := c.touched[path]; pkg != nil {
		c.uses[path] = &types.Info{Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{}}
		return c.check(path, pkg.code, c, c.uses[path])
	}
	dep := c.dependencies[path]
	if dep == nil {
		return nil, fmt.Errorf("%s was not loaded", path)
	}
	var files []*ast.File
	for _, name := range dep.GoFiles {
		file, err := c.files.declarations(name)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	// The standard library imports its vendored packages under other paths.
	return c.check(path, files, importerFunc(func(path string) (*types.Package, error) {
		if resolved := dep.Imports[path]; resolved != nil {
			path = resolved.PkgPath
		}
		return c.Import(path)
	}), nil)
}

// check stops at the first import that fails, so that one mistake is reported
// once, and not by every package above it. Without info, it looks only at declarations.
func (c *checker) check(path string, files []*ast.File, importer types.Importer, info *types.Info) (*types.Package, error) {
	for _, file := range files {
		for _, spec := range file.Imports {
			if _, err := importer.Import(importOf(spec)); err != nil {
				return nil, err
			}
		}
	}
	var errs []error
	config := types.Config{
		Importer:         importer,
		IgnoreFuncBodies: info == nil,
		Sizes:            types.SizesFor("gc", c.platform.arch),
		Error:            func(err error) { errs = append(errs, err) },
	}
	pkg, _ := config.Check(path, c.files.fset, files, info) // errs has the first error too.
	return pkg, errors.Join(errs...)
}

// replacing returns a checker that imports variant in place of the package of
// the same path. Whatever depends on that is checked anew, as "go test" does.
func (c *checker) replacing(variant *types.Package) *checker {
	stale := map[string]bool{variant.Path(): true}
	var isStale func(*types.Package) bool
	isStale = func(pkg *types.Package) bool {
		if _, known := stale[pkg.Path()]; !known {
			stale[pkg.Path()] = slices.ContainsFunc(pkg.Imports(), isStale)
		}
		return stale[pkg.Path()]
	}
	done := maps.Clone(c.done)
	maps.DeleteFunc(done, func(_ string, pkg *types.Package) bool { return isStale(pkg) })
	done[variant.Path()] = variant
	return &checker{program: c.program, done: done, uses: map[string]*types.Info{}}
}

type importerFunc func(path string) (*types.Package, error)

func (f importerFunc) Import(path string) (*types.Package, error) { return f(path) }

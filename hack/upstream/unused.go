package main

import (
	"errors"
	"fmt"
	"go/types"
	"slices"
	"strings"
)

// calledByTheLibrary has methods that only the standard library calls.
var calledByTheLibrary = []string{"String", "Error", "Write"}

// checkExports finds the exported names of the series' own packages that only tests use, or nothing.
// What any package could import must be used by another one.
func (c *checker) checkExports() error {
	used, usedElsewhere := map[types.Object]bool{}, map[types.Object]bool{}
	// A method may be called through an interface that has one of its name.
	called := slices.Clone(calledByTheLibrary)
	for path, info := range c.uses {
		for _, object := range info.Uses {
			used[object] = true
			usedElsewhere[object] = usedElsewhere[object] || object.Pkg() != nil && object.Pkg().Path() != path
			if method, ok := object.(*types.Func); ok && method.Signature().Recv() != nil && types.IsInterface(method.Signature().Recv().Type()) {
				called = append(called, method.Name())
			}
		}
	}
	var errs []error
	for path, info := range c.uses {
		pkg := c.done[path]
		isForTests := slices.ContainsFunc(pkg.Imports(), func(imported *types.Package) bool { return imported.Path() == "testing" })
		if _, ours := upstreamPath(strings.TrimPrefix(path, kubernetes+"/")); !ours || isForTests {
			continue
		}
		public := publicNames(pkg)
		for _, object := range info.Defs {
			if object == nil || !object.Exported() || usedElsewhere[object] || used[object] && !public[object] || isCalled(object, called) {
				continue
			}
			errs = append(errs, fmt.Errorf("%s: the patched tree does not use %s", c.files.fset.Position(object.Pos()), object.Name()))
		}
	}
	slices.SortFunc(errs, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return errors.Join(errs...)
}

// isCalled is also true of an embedded field, which is used through what it promotes.
func isCalled(object types.Object, called []string) bool {
	switch object := object.(type) {
	case *types.Var:
		return object.Embedded()
	case *types.Func:
		receiver := object.Signature().Recv()
		return receiver != nil && !types.IsInterface(receiver.Type()) && slices.Contains(called, object.Name())
	default:
		return false
	}
}

// publicNames returns a package's top-level names, with the fields and methods of its exported types.
func publicNames(pkg *types.Package) map[types.Object]bool {
	public := map[types.Object]bool{}
	if strings.Contains(pkg.Path(), "/internal/") {
		return public
	}
	for _, name := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(name)
		public[object] = true
		named, ok := object.Type().(*types.Named)
		if !ok || !named.Obj().Exported() {
			continue
		}
		for method := range named.Methods() {
			public[method] = true
		}
		if fields, ok := named.Underlying().(*types.Struct); ok {
			for field := range fields.Fields() {
				public[field] = true
			}
		}
	}
	return public
}

package main

import (
	"bytes"
	"go/ast"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const repoRoot = "../.."

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// patchedTree returns the pinned Kubernetes with the series applied.
func patchedTree(t *testing.T) *tree {
	t.Helper()
	patched := must(openTree(repoRoot, ""))
	patches, err := generate(repoRoot, patched, "tests <tests@example.invalid>")
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range patches {
		if err := applyPatch(patched, p.mail); err != nil {
			t.Fatalf("%s: %v", p.name, err)
		}
	}
	return patched
}

func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		file := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(file, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func TestPackageGoesUpstreamUnderKubernetesNamesWithoutTheAddonsFiles(t *testing.T) {
	const dir = "pkg/proxy/localhostproxy"
	patched := patchedTree(t)
	var names []string
	for _, entry := range must(os.ReadDir(filepath.Join(repoRoot, dir))) {
		name := path.Join(dir, entry.Name())
		wanted := entry.Type().IsRegular() && !strings.HasPrefix(entry.Name(), "addon")
		included := patched.changed[name] != nil
		if included != wanted {
			t.Errorf("the series has %s: %t, want %t", name, included, wanted)
		}
		if included {
			names = append(names, entry.Name())
		}
	}
	if !slices.Contains(names, "OWNERS") || !slices.ContainsFunc(names, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		t.Errorf("want OWNERS and tests among %q", names)
	}

	licence := must(patched.read(licenceFile))
	for name, content := range patched.changed {
		if bytes.Contains(content, []byte(ownModule)) {
			t.Errorf("%s names this repository's module", name)
		}
		if _, err := os.Stat(patched.onDisk(name)); err == nil || path.Ext(name) != ".go" {
			continue
		}
		if bytes.HasPrefix(content, []byte("//go:build")) {
			_, content, _ = bytes.Cut(content, []byte("\n\n"))
		}
		if !bytes.HasPrefix(content, licence) || bytes.Contains(content, []byte("\n//go:build")) {
			t.Errorf("%s does not begin with its build constraint, if any, and then the licence", name)
		}
	}
}

// The traffic test imitates these statements. Being at the top level of the
// function, they run on partial syncs too.
func TestEveryProxierSyncsRightAfterUpdatingItsMaps(t *testing.T) {
	patched := patchedTree(t)
	for _, mode := range []string{"iptables", "ipvs", "nftables"} {
		s := must(parseSource(must(patched.read("pkg/proxy/" + mode + "/proxier.go"))))
		var statements []string
		for _, stmt := range must(s.declaration("syncProxyRules")).(*ast.FuncDecl).Body.List {
			statements = append(statements, string(s.textOf(stmt)))
		}
		i := slices.Index(statements, "proxier.localhost.Sync(proxier.svcPortMap, proxier.endpointsMap, proxier.topologyLabels, serviceUpdateResult, endpointUpdateResult)")
		if i < 2 || !strings.Contains(statements[i-2], "svcPortMap.Update(") || !strings.Contains(statements[i-1], "endpointsMap.Update(") {
			t.Errorf("%s: the hook is statement %d, and does not follow the two updates", mode, i)
		}
	}
}

func TestACheckoutIsReadAndLeftAlone(t *testing.T) {
	const staged = staging + kubeProxy + "/kettle.go"
	repo := writeFiles(t, map[string]string{
		seriesDir + "/0001-a.yaml": "{subject: Heat, files: [{path: " + staged + ", edits: [{in: Boil, at: wait(, do: before, text: heat()}]}]}",
		seriesDir + "/0002-b.yaml": "{subject: Cool, files: [{path: " + staged + ", edits: [{in: Boil, at: heat(, do: after, text: cool()}]}]}",
	})
	checkout := writeFiles(t, map[string]string{staged: kettle})
	out := writeFiles(t, map[string]string{"0003-stale.patch": ""})
	t.Chdir(repo)
	if err := run(out, false, checkout, "tests <tests@example.invalid>"); err != nil {
		t.Fatal(err)
	}

	patched := must(openTree(repo, checkout))
	if string(must(patched.read(staged))) != kettle {
		t.Error("the checkout was changed")
	}
	for _, entry := range must(os.ReadDir(out)) {
		if err := applyPatch(patched, string(must(os.ReadFile(filepath.Join(out, entry.Name()))))); err != nil {
			t.Fatalf("%s: %v", entry.Name(), err)
		}
	}
	if got := string(patched.changed[staged]); !strings.Contains(got, "heat()\n\n\tcool()") {
		t.Errorf("the second patch did not build on the first:\n%s", got)
	}
}

func TestAMissingAnchorIsNamedWithItsFile(t *testing.T) {
	moved := must(openTree(repoRoot, ""))
	const file = "pkg/proxy/ipvs/proxier.go"
	moved.changed[file] = bytes.ReplaceAll(must(moved.read(file)), []byte("endpointUpdateResult"), []byte("renamed"))
	_, err := generate(repoRoot, moved, "")
	wantError(t, err, file, `anchor "endpointUpdateResult :=" in syncProxyRules: not found`)
}

func TestUnusableInputIsRefused(t *testing.T) {
	_, err := openTree(repoRoot, t.TempDir())
	wantError(t, err, "is not a checkout of Kubernetes")

	_, err = generate(repoRoot, patchedTree(t), "")
	wantError(t, err, "exists already")

	_, err = readRecipes(writeFiles(t, map[string]string{seriesDir + "/0001-a.yaml": "subjcet: x"}))
	wantError(t, err, "0001-a.yaml", "subjcet")

	_, err = rewriteImports([]byte(`package p; import "`+ownModule+`/pkg/ab"`), []dirCopy{{From: "pkg/a", To: "pkg/a"}})
	wantError(t, err, "/pkg/ab", "does not take into Kubernetes")

	wantError(t, run("", false, "", ""), "either -out")
	wantError(t, run("", true, "checkout", ""), "either -out")
}

package main

import (
	"bytes"
	"fmt"
	"go/ast"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const repoRoot = "../.."

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

var series = sync.OnceValues(func() ([]patch, error) {
	return generate(repoRoot, must(openTree(repoRoot, "")), "tests <tests@example.invalid>")
})

// patchedTree returns the pinned Kubernetes with the series applied.
func patchedTree(t *testing.T) *tree {
	t.Helper()
	patched := must(openTree(repoRoot, ""))
	for _, p := range must(series()) {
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

func TestEachPatchCanBeReadAtASittingAndHasTests(t *testing.T) {
	// About a thousand.
	const mostLines = 1100
	for _, p := range must(series()) {
		if p.Lines > mostLines {
			t.Errorf("%s adds %d lines of source", p.name, p.Lines)
		}
		if !regexp.MustCompile(`(?m)^\+(func Test|\s+(ginkgo|f)\.It\()`).MatchString(p.mail) {
			t.Errorf("%s adds no test", p.name)
		}
	}
}

func TestSeriesSaysNothingOfWhatStaysHere(t *testing.T) {
	ours := regexp.MustCompile(`(?im)^\+.*(add-?on|drop-in|hand-?over|snapshot|\bpublish|self-check|redirect|rootless).*`)
	for _, p := range must(series()) {
		for _, line := range ours.FindAllString(p.mail, -1) {
			t.Errorf("%s has %q", p.name, line)
		}
	}
}

func TestEveryTestOutsideTheAddonsFilesIsShipped(t *testing.T) {
	patches := must(series())
	shipped := patches[len(patches)-1].own
	for name, content := range must(readOwn(repoRoot)) {
		if strings.HasSuffix(name, "_test.go") && !matches("addon*", name) && !matches("snapshot", name) && !bytes.Equal(shipped[name], content) {
			t.Errorf("the series has another %s than this repository", name)
		}
	}
}

func TestCoverLetterHasTheDocsTablesAndTheSeriesCounts(t *testing.T) {
	patches := must(series())
	letter := must(coverLetter(repoRoot, patches))
	for _, want := range []string{"| **Total** |", "| one bulk stream", fmt.Sprintf("%d  %s\n", patches[1].Lines, patches[1].Subject)} {
		if !strings.Contains(letter, want) {
			t.Errorf("the letter lacks %q", want)
		}
	}
	if line := regexp.MustCompile(`(?m)^ +0  .*`).FindString(letter); line != "" {
		t.Errorf("no file fits the patterns of %q", line)
	}
}

func TestEarlierPatchLacksWhatALaterOneBrings(t *testing.T) {
	const dir = "pkg/proxy/localhostproxy/"
	files := map[string]string{
		seriesDir + "/0001-a.yaml": "{subject: A, adds: [localhostproxy]}",
		seriesDir + "/0002-b.yaml": "{subject: B, adds: [later.go], tests: [later], parts: [{path: a.go, edits: [{in: F, at: fmt}]}]}",
		dir + "a.go":               "package p\n\nimport (\n\t\"fmt\"\n)\n\nfunc F() {\n\t// Later.\n\tfmt.Print(later)\n}\n",
		dir + "later.go":           "package p\n\nconst later = 1\n",
		dir + "a_test.go":          "package p\n\nfunc TestA() {}\n\nfunc helper() { _ = later }\n",
		dir + "b_test.go":          "package p\n\nfunc TestB() { helper() }\n",
	}
	repo := writeFiles(t, files)
	states := must(ownAfterEach(repo, must(readRecipes(repo))))
	want := ownFiles{dir + "a.go": []byte("package p\n\nfunc F() {\n}\n"), dir + "a_test.go": []byte("package p\n\nfunc TestA() {}\n")}
	if diff := cmp.Diff(want, states[0]); diff != "" || len(states[1]) != 4 {
		t.Errorf("%d files after the second patch; after the first (-want +got):\n%s", len(states[1]), diff)
	}

	files["pkg/proxy/localhosthook/forgotten.go"] = "package p"
	repo = writeFiles(t, files)
	_, err := ownAfterEach(repo, must(readRecipes(repo)))
	wantError(t, err, "no recipe", "forgotten.go")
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
		seriesDir + "/" + coverFile: "Boil water.",
		seriesDir + "/0001-a.yaml":  "{subject: Heat, files: [{path: " + staged + ", edits: [{in: Boil, at: wait(, do: before, text: heat()}]}]}",
		seriesDir + "/0002-b.yaml":  "{subject: Cool, files: [{path: " + staged + ", edits: [{in: Boil, at: heat(, do: after, text: cool()}]}]}",
	})
	checkout := writeFiles(t, map[string]string{staged: kettle})
	out := writeFiles(t, map[string]string{"0003-stale.patch": ""})
	t.Chdir(repo)
	if err := run(options{out: out, kubeRoot: checkout, author: "tests <tests@example.invalid>"}); err != nil {
		t.Fatal(err)
	}

	patched := must(openTree(repo, checkout))
	if string(must(patched.read(staged))) != kettle {
		t.Error("the checkout was changed")
	}
	for _, name := range must(filepath.Glob(filepath.Join(out, "*.patch"))) {
		if err := applyPatch(patched, string(must(os.ReadFile(name)))); err != nil {
			t.Fatalf("%s: %v", name, err)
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

	_, err = rewriteImports([]byte(`package p; import "` + ownModule + `/pkg/ab"`))
	wantError(t, err, "/pkg/ab", "does not take into Kubernetes")

	wantError(t, run(options{}), "either -out")
	wantError(t, run(options{check: true, kubeRoot: "checkout"}), "either -out")
}

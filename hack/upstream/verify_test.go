package main

import (
	"testing"
)

func TestAPatchThatDoesNotFitIsRefused(t *testing.T) {
	const header = "diff --git a/f b/f\n--- a/f\n+++ b/f\n"
	for want, mail := range map[string]string{
		"conflict":               header + "@@ -1,1 +1,2 @@\n other\n+two\n",
		"should start at line 1": header + "@@ -1,1 +7,2 @@\n one\n+two\n",
		"exists already":         "diff --git a/f b/f\nnew file mode 100644\n--- /dev/null\n+++ b/f\n@@ -0,0 +1,1 @@\n+one\n",
		"changes no file":        "Subject: nothing\n",
	} {
		base := &tree{root: writeFiles(t, map[string]string{"f": "one\n"}), changed: map[string][]byte{}}
		wantError(t, verify(repoRoot, base, []patch{{name: "0001.patch", mail: mail}}), "0001.patch", want)
	}
}

// verifyFiles verifies a patch that adds files to a tree of one small package.
func verifyFiles(t *testing.T, files map[string]string) error {
	base := &tree{changed: map[string][]byte{}, root: writeFiles(t, map[string]string{
		"go.mod":          "module " + kubernetes + "\n",
		"pkg/a/a.go":      "package a\n\ntype T int\n\nfunc f() { _ = added }\n",
		"pkg/a/a_test.go": "package a\n\nvar ForTests T = added\n",
	})}
	patched := base.clone()
	for name, content := range files {
		patched.changed[name] = []byte(content + "\n")
	}
	return verify(repoRoot, base, []patch{{name: "0001.patch", mail: gitDiff(base, patched)}})
}

func TestVerifyFindsWhatWouldNotBuildInKubernetes(t *testing.T) {
	const good = "package a; const added = 1"
	for want, files := range map[string]map[string]string{
		"pkg/a/a.go:5":            {"pkg/a/new.go": "package a"},
		"pkg/a/a_test.go:3":       {"pkg/a/new.go": `package a; const added = "text"`},
		"undefined: ForTests":     {"pkg/a/new.go": good + "; var _ = ForTests"},
		"undefined: a.Missing":    {"pkg/a/new.go": good, "pkg/a/x_test.go": `package a_test; import "k8s.io/kubernetes/pkg/a"; var _ = a.Missing`},
		"undefined: math.Missing": {"pkg/a/new.go": `package a; import "math"; const added = math.Missing`},
		"for windows":             {"pkg/a/new_linux.go": good},
		"for linux/s390x":         {"pkg/a/new.go": good, "pkg/a/new_s390x.go": good},
		"import cycle":            {"pkg/a/new.go": `package a; import _ "k8s.io/kubernetes/pkg/a"`},
		"go.mod lacks golang.org/x/mod": {
			"pkg/a/new.go": good, "pkg/a/new_test.go": `package a; import _ "golang.org/x/mod/semver"`,
		},
	} {
		wantError(t, verifyFiles(t, files), want)
	}
}

func TestExternalTestsShareTypesWithTheirHelpers(t *testing.T) {
	err := verifyFiles(t, map[string]string{
		"pkg/0/helper.go": `package helper; import "k8s.io/kubernetes/pkg/a"; func Use(a.T) {}`,
		"pkg/a/new.go":    "package a; const added = 1",
		"pkg/a/x_test.go": `package a_test; import ("k8s.io/kubernetes/pkg/0"; "k8s.io/kubernetes/pkg/a"); func _() { helper.Use(a.ForTests) }`,
	})
	if err != nil {
		t.Error(err)
	}
}

func TestVerifyFindsAnExportedNameThatThePatchedTreeDoesNotUse(t *testing.T) {
	const caller = `package a; import "k8s.io/kubernetes/pkg/proxy/localhosthook"; const added = 1; var _ = localhosthook.Used{}`
	for want, code := range map[string]string{
		"does not use Spare":    "func Spare() {}",
		"does not use OnlyHere": "func OnlyHere() {}; var _ = OnlyHere",
		"does not use Method":   "func (Used) Method() {}",
		"does not use Field":    "type inner struct{ Field int }",
	} {
		wantError(t, verifyFiles(t, map[string]string{
			"pkg/a/new.go":                 caller,
			"pkg/proxy/localhosthook/h.go": "package localhosthook; type Used struct{}; " + code,
		}), want)
	}
}

func TestVerifyFindsAPrefixThatOnlyALaterPatchMends(t *testing.T) {
	base := &tree{changed: map[string][]byte{}, root: writeFiles(t, map[string]string{"go.mod": "module " + kubernetes + "\n"})}
	first := base.clone()
	first.changed["pkg/a/a.go"] = []byte("package a; var _ = later\n")
	second := first.clone()
	second.changed["pkg/a/b.go"] = []byte("package a; const later = 1\n")
	patches := []patch{{name: "0001.patch", mail: gitDiff(base, first)}, {name: "0002.patch", mail: gitDiff(first, second)}}
	wantError(t, verify(repoRoot, base, patches), "up to 0001.patch", "undefined: later")
}

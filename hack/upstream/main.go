// Command upstream writes the feature as a patch series for kubernetes/kubernetes,
// or checks that series in memory. It runs from the root of this repository.
// README.md describes it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// options are the flags, of which exactly one of the first three is given.
type options struct {
	out, overlays    string
	check            bool
	kubeRoot, author string
}

func main() {
	var o options
	flag.StringVar(&o.out, "out", "", "write the series to this `directory`")
	flag.StringVar(&o.overlays, "overlays", "", "write to this `directory`, for each patch, an overlay that shows the go command our packages as they are after it")
	flag.BoolVar(&o.check, "check", false, "apply the series to the pinned Kubernetes and type-check it, in memory")
	flag.StringVar(&o.kubeRoot, "kube-root", "", "with -out, read this Kubernetes `checkout` instead of the pinned module")
	flag.StringVar(&o.author, "author", "localhostproxy <localhostproxy@example.invalid>", "the patches' `author`")
	flag.Parse()

	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "upstream:", err)
		os.Exit(1)
	}
}

func run(o options) error {
	asked := slices.DeleteFunc([]bool{o.out != "", o.overlays != "", o.check}, func(given bool) bool { return !given })
	if len(asked) != 1 || o.out == "" && o.kubeRoot != "" || flag.NArg() > 0 {
		return errors.New("give either -out, with or without -kube-root, or -overlays, or -check")
	}
	base, err := openTree(".", o.kubeRoot)
	if err != nil {
		return err
	}
	patches, err := generate(".", base, o.author)
	switch {
	case err != nil:
		return err
	case o.check:
		return verify(".", base, patches)
	case o.overlays != "":
		return writeOverlays(o.overlays, patches)
	}
	letter, err := coverLetter(".", patches)
	if err != nil {
		return err
	}
	// This is no patch, and "git am" must not find it.
	cover := patch{name: "0000-" + coverFile, mail: header(o.author, 0, len(patches), "kube-proxy: serve localhost NodePorts in every mode") + letter}
	return write(o.out, append([]patch{cover}, patches...))
}

// write replaces the series in dir, so that "git am dir/*.patch" finds nothing stale.
func write(dir string, patches []patch) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == ".patch" {
			if err := os.Remove(filepath.Join(dir, entry.Name())); err != nil {
				return err
			}
		}
	}
	for _, p := range patches {
		file := filepath.Join(dir, p.name)
		if err := os.WriteFile(file, []byte(p.mail), 0o644); err != nil {
			return err
		}
		fmt.Println(file)
	}
	return nil
}

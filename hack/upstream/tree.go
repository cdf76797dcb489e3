package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const (
	kubernetes = "k8s.io/kubernetes"
	staging    = "staging/src/"
	kubeProxy  = "k8s.io/kube-proxy"
)

// tree is Kubernetes' source with changes that exist only in memory. Its paths
// are relative to the root of a checkout.
type tree struct {
	root string
	// kubeProxyRoot is the one staging module that the series edits. The module
	// cache keeps it apart from the rest.
	kubeProxyRoot string
	changed       map[string][]byte
}

// openTree opens the checkout at kubeRoot or, if that is empty, the version that
// the repository at repo pins.
func openTree(repo, kubeRoot string) (*tree, error) {
	t := &tree{root: kubeRoot, kubeProxyRoot: filepath.Join(kubeRoot, staging, kubeProxy), changed: map[string][]byte{}}
	if kubeRoot != "" {
		if _, err := os.Stat(t.kubeProxyRoot); err != nil {
			return nil, fmt.Errorf("%s is not a checkout of Kubernetes: %w", kubeRoot, err)
		}
		return t, nil
	}
	var err error
	if t.root, err = moduleDir(repo, kubernetes); err != nil {
		return nil, err
	}
	t.kubeProxyRoot, err = moduleDir(repo, kubeProxy)
	return t, err
}

func moduleDir(repo, module string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.Command("go", "mod", "download", "-json", module)
	cmd.Dir, cmd.Stderr = repo, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("fetching the pinned %s: %w\n%s%s", module, err, out, &stderr)
	}
	var info struct{ Dir string }
	if err := json.Unmarshal(out, &info); err != nil {
		return "", fmt.Errorf("locating the pinned %s: %w", module, err)
	}
	return info.Dir, nil
}

func (t *tree) clone() *tree {
	return &tree{root: t.root, kubeProxyRoot: t.kubeProxyRoot, changed: maps.Clone(t.changed)}
}

func (t *tree) onDisk(name string) string {
	if rest, ok := strings.CutPrefix(name, staging+kubeProxy); ok {
		return filepath.Join(t.kubeProxyRoot, rest)
	}
	return filepath.Join(t.root, name)
}

func (t *tree) read(name string) ([]byte, error) {
	if content, ok := t.changed[name]; ok {
		return content, nil
	}
	return os.ReadFile(t.onDisk(name))
}

// create refuses to replace a file, as git would.
func (t *tree) create(name string, content []byte) error {
	if _, err := t.read(name); err == nil {
		return fmt.Errorf("%s exists already; is the series applied?", name)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	t.changed[name] = content
	return nil
}

// goFiles returns the paths of the Go files in dir, in order.
func (t *tree) goFiles(dir string) ([]string, error) {
	entries, err := os.ReadDir(t.onDisk(dir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	names := slices.Collect(maps.Keys(t.changed))
	for _, entry := range entries {
		names = append(names, path.Join(dir, entry.Name()))
	}
	slices.Sort(names)
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool {
		return path.Dir(name) != dir || path.Ext(name) != ".go"
	}), nil
}

// importPath returns the name under which the package in dir is imported.
func importPath(dir string) string {
	if rest, ok := strings.CutPrefix(dir, staging); ok {
		return rest
	}
	return path.Join(kubernetes, dir)
}

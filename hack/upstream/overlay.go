package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// writeOverlays writes one for each patch that changes our packages. With it, the go command sees our packages as they are after that patch.
func writeOverlays(dir string, patches []patch) error {
	all, err := readOwn(".")
	errs := []error{err, os.RemoveAll(dir), os.MkdirAll(dir, 0o755)}
	for _, p := range patches {
		if !strings.Contains(p.mail, "\n+++ b/pkg/proxy/localhost") {
			continue
		}
		replace := map[string]string{}
		for name, content := range all {
			if p.own[name] == nil {
				replace[name] = ""
			} else if !bytes.Equal(p.own[name], content) {
				replace[name] = filepath.Join(dir, p.name+"-"+strings.ReplaceAll(name, "/", "-")+".txt")
				errs = append(errs, os.WriteFile(replace[name], p.own[name], 0o644))
			}
		}
		overlay, err := json.Marshal(struct{ Replace map[string]string }{replace})
		errs = append(errs, err, os.WriteFile(filepath.Join(dir, strings.TrimSuffix(p.name, ".patch")+".json"), overlay, 0o644))
	}
	return errors.Join(errs...)
}

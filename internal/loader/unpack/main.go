//go:build linux

// Command unpack checks the parts in its working directory, and writes the add-on's
// program from them.
//
//	unpack -digest=sha256:HEX -output=FILE [-capabilities] PART...
//
// The parts together are the image's layer that has that digest.
package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/localhostproxy/localhostproxy/internal/loader"
)

const (
	capabilityAttribute = "security.capability"
	fix                 = `run "kubectl localhost-nodeport install" again`
)

func main() {
	digest := flag.String("digest", "", "the layer's digest")
	output := flag.String("output", "", "the file to write")
	capabilities := flag.Bool("capabilities", false, "give the file the capabilities that it has in the image, which takes CAP_SETFCAP")
	flag.Parse()

	layer, err := readLayer(flag.Args(), *digest)
	if err == nil {
		err = writeProgram(layer, *output, *capabilities)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "The add-on was not started:", err)
		os.Exit(1)
	}
}

// readLayer checks the loader's own parts too.
func readLayer(parts []string, digest string) ([]byte, error) {
	var contents [][]byte
	for _, name := range parts {
		content, err := os.ReadFile(name)
		if err != nil {
			return nil, err
		}
		contents = append(contents, content)
	}
	layer := slices.Concat(contents...)
	found := fmt.Sprintf("sha256:%x", sha256.Sum256(layer))

	// The pattern is well formed.
	suspects, _ := filepath.Glob(loader.Program + "-*")
	if found == digest {
		suspects = slices.DeleteFunc(suspects, func(name string) bool { return slices.Contains(parts, name) })
	}
	for _, name := range suspects {
		if content, _ := os.ReadFile(name); !loader.Intact(name, content) {
			return nil, fmt.Errorf("the ConfigMap %s does not match its checksum; %s", name, fix)
		}
	}
	if found != digest {
		return nil, fmt.Errorf("its ConfigMaps have the checksum %s, and the pod's spec has %s; %s", found, digest, fix)
	}
	return layer, nil
}

func writeProgram(layer []byte, path string, capabilities bool) error {
	unzipped, err := gzip.NewReader(bytes.NewReader(layer))
	if err != nil {
		return err
	}
	files := tar.NewReader(unzipped)
	header, err := files.Next()
	if err != nil {
		return err
	}
	// After a node's restart, the volume still has the file.
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, files)
	if err := errors.Join(err, file.Chmod(0o755), file.Close()); err != nil || !capabilities {
		return err
	}
	value := header.PAXRecords["SCHILY.xattr."+capabilityAttribute]
	if err := syscall.Setxattr(path, capabilityAttribute, []byte(value), 0); err != nil {
		return fmt.Errorf("setting the capabilities of %s: %w", path, err)
	}
	return nil
}

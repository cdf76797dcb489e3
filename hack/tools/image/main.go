// Command image writes the add-on's image as an OCI layout.
//
//	image -layout=DIRECTORY -version=VERSION -created=SECONDS ARCH=PROGRAM...
package main

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	program = "localhost-nodeport-proxy"
	// A name with no host at all would be pulled from a public registry
	// wherever the image is missing.
	repository = "localhost/" + program
)

func main() {
	directory := flag.String("layout", "", "the directory to write")
	version := flag.String("version", "", "the image's tag, beside latest")
	created := flag.Int64("created", 0, "the image's date, in seconds since 1970")
	flag.Parse()
	if err := write(*directory, *version, time.Unix(*created, 0).UTC(), flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func write(directory, version string, created time.Time, programs []string) error {
	if directory == "" || version == "" || len(programs) == 0 {
		return errors.New("give -layout, -version and at least one ARCH=PROGRAM")
	}
	var index v1.ImageIndex = empty.Index
	for _, argument := range programs {
		arch, path, ok := strings.Cut(argument, "=")
		if !ok {
			return fmt.Errorf("%q is not ARCH=PROGRAM", argument)
		}
		image, err := imageOf(path, arch, version, created)
		if err != nil {
			return fmt.Errorf("making the %s image: %w", arch, err)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{
			Add: image, Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: arch}},
		})
	}

	out, err := layout.Write(directory, empty.Index)
	if err != nil {
		return err
	}
	for _, tag := range []string{version, "latest"} {
		err := out.AppendIndex(index, layout.WithAnnotations(map[string]string{
			"io.containerd.image.name":          repository + ":" + tag,
			"org.opencontainers.image.ref.name": repository + ":" + tag,
		}))
		if err != nil {
			return err
		}
	}
	return nil
}

func imageOf(path, arch, version string, created time.Time) (v1.Image, error) {
	layer, err := layerOf(path, created)
	if err != nil {
		return nil, err
	}
	base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	base, err = mutate.ConfigFile(base, &v1.ConfigFile{
		OS: "linux", Architecture: arch, Created: v1.Time{Time: created},
		RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/" + program},
			User:       "65532:65532",
			Labels: map[string]string{
				"org.opencontainers.image.version":  version,
				"org.opencontainers.image.licenses": "Apache-2.0",
			},
		},
	})
	if err != nil {
		return nil, err
	}
	return mutate.Append(base, mutate.Addendum{Layer: layer, History: v1.History{Created: v1.Time{Time: created}}})
}

func layerOf(path string, created time.Time) (v1.Layer, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	err = archive.WriteHeader(&tar.Header{
		Name: program, Mode: 0o755, Size: int64(len(content)), ModTime: created,
		PAXRecords: map[string]string{"SCHILY.xattr.security.capability": bindCapability()},
	})
	if err != nil {
		return nil, err
	}
	if _, err := archive.Write(content); err != nil {
		return nil, err
	}
	if err := archive.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(layer.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
}

// bindCapability returns what "setcap cap_net_bind_service=p" stores: the
// kernel's vfs_cap_data. It gives nothing to a pod that drops the capability.
// With the effective flag too, such a pod could not start at all.
func bindCapability() string {
	const revision2, netBindService = 0x02000000, 10
	var data [20]byte
	binary.LittleEndian.PutUint32(data[0:], revision2)
	binary.LittleEndian.PutUint32(data[4:], 1<<netBindService)
	return string(data[:])
}

// Package archive reads the add-on's program, and its loader, from a release's image archive.
package archive

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	imagev1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/localhostproxy/localhostproxy/internal/loader"
)

// MaxSize bounds an archive, and each file in its layers.
const MaxSize = 256 << 20

var (
	errDamaged = errors.New("it is damaged; copy it again, and check it against SHA256SUMS")
	errWrong   = errors.New("give the release's localhost-nodeport-proxy_VERSION_oci.tar")

	machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}
)

// Image is the add-on's image for one architecture.
type Image struct {
	Arch    string
	Version string
	// Layer holds the program. It is compressed, as it is in the archive.
	Layer  []byte
	Digest string
	// Join and Unpack are the loader's stages.
	Join, Unpack []byte
}

// Read returns an archive's images, by architecture. It checks every byte that it returns.
func Read(path string) (map[string]Image, error) {
	images, err := read(path)
	if err != nil {
		return nil, fmt.Errorf("the archive %s: %w", path, err)
	}
	return images, nil
}

func read(path string) (map[string]Image, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer func() { _ = file.Close() }()
	layout, err := readLayout(file)
	if err != nil {
		return nil, err
	}
	manifests, err := layout.manifests(layout["index.json"])
	if err != nil {
		return nil, err
	}
	images := map[string]Image{}
	for _, manifest := range manifests {
		image, err := layout.image(manifest)
		if err != nil {
			return nil, err
		}
		if other, found := images[image.Arch]; found && other.Digest != image.Digest {
			return nil, fmt.Errorf("it has several images for %s; %w", image.Arch, errWrong)
		}
		images[image.Arch] = image
	}
	if len(images) == 0 {
		return nil, fmt.Errorf("it has no image; %w", errWrong)
	}
	return images, nil
}

func (l layout) image(manifest imagev1.Manifest) (Image, error) {
	var config imagev1.ConfigFile
	if err := l.decode(manifest.Config.Digest, &config); err != nil {
		return Image{}, err
	}
	if !slices.Equal(config.Config.Entrypoint, []string{"/" + loader.Program}) {
		return Image{}, fmt.Errorf("its image is not the add-on's; %w", errWrong)
	}
	files := []string{loader.Program, "loader-join", "loader-unpack"}
	if len(manifest.Layers) != len(files) {
		return Image{}, errors.New("its image has no loader, so it is of an older release; import it on the nodes, and use --from-image")
	}
	var layers, programs [][]byte
	for i, name := range files {
		layer, err := l.blob(manifest.Layers[i].Digest)
		if err != nil {
			return Image{}, err
		}
		program, err := programIn(layer, name, config.Architecture)
		if err != nil {
			return Image{}, fmt.Errorf("%s for %q: %w; %w", name, config.Architecture, err, errWrong)
		}
		layers, programs = append(layers, layer), append(programs, program)
	}
	return Image{
		Arch:    config.Architecture,
		Version: strings.TrimSpace(config.Config.Labels["org.opencontainers.image.version"]),
		Layer:   layers[0],
		Digest:  manifest.Layers[0].Digest.String(),
		Join:    programs[1],
		Unpack:  programs[2],
	}, nil
}

// programIn returns a layer's first file.
func programIn(layer []byte, name, arch string) ([]byte, error) {
	unzipped, err := gzip.NewReader(bytes.NewReader(layer))
	if err != nil {
		return nil, err
	}
	files := tar.NewReader(unzipped)
	header, err := files.Next()
	if err != nil || header.Name != name || header.Size > MaxSize {
		return nil, errors.New("its layer holds something else")
	}
	content, err := io.ReadAll(files)
	if err != nil {
		return nil, err
	}
	program, err := elf.NewFile(bytes.NewReader(content))
	if err != nil || program.Machine != machines[arch] {
		return nil, errors.New("it is no program for that architecture")
	}
	return content, nil
}

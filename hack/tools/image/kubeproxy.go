package main

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"maps"
	"path"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

const (
	// kubeadm's DaemonSet pulls an image that a node lacks, and runs it privileged.
	// So the name has a host that cannot exist.
	kubeProxyRepository = "localhostproxy.invalid/kube-proxy"
	// kubeProxyPath is where the stock image has the program, and where kubeadm runs it.
	kubeProxyPath = "usr/local/bin/kube-proxy"
)

// ociLayerTypes renames Docker's layers, which skopeo refuses in an OCI manifest.
var ociLayerTypes = map[types.MediaType]types.MediaType{
	types.DockerLayer:             types.OCILayer,
	types.DockerUncompressedLayer: types.OCIUncompressedLayer,
}

// check returns those of the architectures for which b has a kube-proxy image.
// That must be one at least, or all of them.
func (b base) check(wanted []string, all bool) ([]string, error) {
	var found []string
	for _, arch := range wanted {
		image := b[platform{"linux", arch}]
		if image == nil {
			continue
		}
		if err := findKubeProxy(image); err != nil {
			return nil, fmt.Errorf("the base's image for linux/%s: %w", arch, err)
		}
		found = append(found, arch)
	}
	if len(found) == 0 || all && len(found) < len(wanted) {
		return nil, fmt.Errorf("wrong architecture: the base is for %v, and ARCHES asks for %v", slices.Collect(maps.Keys(b)), wanted)
	}
	return found, nil
}

func findKubeProxy(image v1.Image) error {
	files := mutate.Extract(image)
	defer func() { _ = files.Close() }()
	for archive := tar.NewReader(files); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("it has no /%s, so it is not kube-proxy's image", kubeProxyPath)
		}
		if err != nil || path.Join("/", header.Name) == "/"+kubeProxyPath {
			return err
		}
	}
}

// kubeProxyImage keeps the base's layers and settings, and covers its kube-proxy.
func (b base) kubeProxyImage(r release, arch, program string) (v1.Image, error) {
	image := b[platform{"linux", arch}]
	if image == nil {
		return nil, errors.New("the base has no image of this architecture")
	}
	config, err := image.ConfigFile()
	if err != nil {
		return nil, err
	}
	layers, err := image.Layers()
	if err != nil {
		return nil, err
	}
	var below []mutate.Addendum
	for _, layer := range layers {
		mediaType, err := layer.MediaType()
		if err != nil {
			return nil, err
		}
		below = append(below, mutate.Addendum{Layer: layer, MediaType: ociLayerTypes[mediaType]})
	}
	return r.assemble(*config, below, file{tar.Header{Name: kubeProxyPath}, program})
}

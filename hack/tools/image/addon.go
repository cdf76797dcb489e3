package main

import (
	"archive/tar"
	"encoding/binary"
	"path/filepath"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	addon = "localhost-nodeport-proxy"
	// A name with no host at all would stand for an image in a public registry.
	addonRepository = "localhost/" + addon
)

// addonImage holds the program, and the two stages of internal/loader, which must lie beside
// it. The kubectl plugin carries the first layer to the nodes as it is.
func addonImage(r release, arch, program string) (v1.Image, error) {
	config := v1.ConfigFile{OS: "linux", Architecture: arch, Config: v1.Config{
		Entrypoint: []string{"/" + addon},
		// This lets "kubectl exec" find the program by its name.
		Env:    []string{"PATH=/"},
		User:   "65532:65532",
		Labels: map[string]string{"org.opencontainers.image.licenses": "Apache-2.0"},
	}}
	header := tar.Header{Name: addon, PAXRecords: map[string]string{"SCHILY.xattr.security.capability": fileCapabilities()}}
	files := []file{{header, program}}
	for _, stage := range []string{"join", "unpack"} {
		files = append(files, file{tar.Header{Name: "loader-" + stage}, filepath.Join(filepath.Dir(program), stage)})
	}
	return r.assemble(config, nil, files...)
}

// fileCapabilities returns what "setcap cap_net_bind_service,cap_net_admin,cap_bpf=p"
// stores: the kernel's vfs_cap_data. It gives a pod none that the pod drops. With the
// effective flag too, such a pod could not start at all.
func fileCapabilities() string {
	const revision2, netBindService, netAdmin, bpf = 0x02000000, 10, 12, 39
	var data [20]byte
	binary.LittleEndian.PutUint32(data[0:], revision2)
	binary.LittleEndian.PutUint32(data[4:], 1<<netBindService|1<<netAdmin)
	binary.LittleEndian.PutUint32(data[12:], 1<<(bpf-32))
	return string(data[:])
}

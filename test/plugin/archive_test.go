//go:build linux

package plugin

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	. "github.com/onsi/gomega"
)

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

// standIn is an ELF header, and then noise that depends on the seed.
func standIn(arch, seed string, size int) []byte {
	header := elf.Header64{Machine: uint16(machines[arch]), Version: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	noise := make([]byte, size)
	must(rand.NewChaCha8(sha256.Sum256([]byte(arch + seed))).Read(noise))
	return append(must(binary.Append(nil, binary.LittleEndian, header)), noise...)
}

// archive has the release's image builder pack programs that only look like ours. Each
// version's takes two ConfigMaps, and the loader takes two that all versions share.
func (f *fixture) archive(version string, arches ...string) string {
	var programs string
	for _, arch := range arches {
		dir := f.t.TempDir()
		check(os.WriteFile(dir+"/program", standIn(arch, version, 1<<20), 0o755))
		check(os.WriteFile(dir+"/join", standIn(arch, "join", 100), 0o755))
		check(os.WriteFile(dir+"/unpack", standIn(arch, "unpack", 100), 0o755))
		programs += fmt.Sprintf(" %s=%s/program", arch, dir)
	}
	return f.pack(version, programs)
}

func (f *fixture) pack(version, programs string) string {
	dir := f.t.TempDir()
	f.run(fmt.Sprintf("image-builder %s -latest -layout=%[2]s/layout -version=%s %s; tar -cf %[2]s/oci.tar -C %[2]s/layout .", addon, dir, version, programs))
	return dir + "/oci.tar"
}

func TestBadArchiveIsNamedBeforeTheClusterIsAsked(t *testing.T) {
	f := &fixture{WithT: NewWithT(t), t: t}
	path := f.archive("v1", "amd64")
	good := must(os.ReadFile(path))
	write := func(content []byte) string {
		path := filepath.Join(t.TempDir(), "my archive.tar")
		check(os.WriteFile(path, content, 0o644))
		return path
	}
	changed := bytes.Clone(good)
	changed[len(changed)/2]++

	var huge bytes.Buffer
	check(tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "blob", Size: 1 << 32}))

	dir := t.TempDir()
	for _, name := range []string{"program", "join", "unpack"} {
		check(os.WriteFile(dir+"/"+name, standIn("amd64", "", 1), 0o755))
	}
	// Each is the layout with another manifest or config, under its true digest.
	rewritten := func(from, to string) string {
		dir := t.TempDir()
		f.run(fmt.Sprintf(`cd %s; tar -xf %s; replace() {
				for file in $(grep -lE -- "$1" index.json blobs/*/*); do
					sed -Ei "s|$1|$2|" $file
					[[ $file == index.json ]] || { sum=$(sha256sum $file | cut -c-64); mv $file blobs/sha256/$sum; replace ${file##*/} $sum; }
				done
			}; replace '%s' '%s'; tar -cf other.tar index.json blobs`, dir, path, from, to))
		return dir + "/other.tar"
	}
	f.run("tar -cf " + dir + "/files.tar README.md; tar -czf " + dir + "/release.tar.gz README.md")

	for archive, want := range map[string]string{
		write(changed):                            "does not match its checksum, so it is damaged",
		write(good[:len(good)/2]):                 "it is damaged",
		write(huge.Bytes()):                       "larger than 256 MiB",
		write(nil):                                "no OCI image archive",
		dir + "/files.tar":                        "no OCI image archive",
		dir + "/release.tar.gz":                   "not a plain tar archive",
		dir + "/missing.tar":                      "no such file",
		f.pack("v1", "arm64="+dir+"/program"):     "no program for that architecture",
		rewritten(`"/`+addon+`"`, `"/other"`):     "its image is not the add-on's",
		rewritten(`("layers":[^}]*\}).*`, `\1]}`): "of an older release",
	} {
		out := f.fail(fmt.Sprintf("plugin install --kubeconfig=/missing --archive '%s'", archive))
		f.Expect(out).To(And(ContainSubstring(archive), ContainSubstring(want)))
	}
}

//go:build linux

package plugin

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/internal/plugin/archive"
	"github.com/localhostproxy/localhostproxy/internal/plugin/manifest"
)

// TestLoaderWritesOnlyAnIntactProgram runs the init container's own command on the real loader.
func TestLoaderWritesOnlyAnIntactProgram(t *testing.T) {
	for arch := range machines {
		t.Run(arch, func(t *testing.T) {
			f := &fixture{WithT: NewWithT(t), t: t}
			program, built := standIn(arch, "", 3<<20), t.TempDir()
			f.run("source hack/lib.sh; source hack/lib-release.sh; STATIC=" + built + "; build_loader " + arch)
			path := filepath.Join(built, arch, "program")
			check(os.WriteFile(path, program, 0o755))
			image := must(archive.Read(f.pack("v1", arch+"="+path)))[arch]
			f.Expect(len(image.Join)).To(BeNumerically("<=", v1.MaxSecretSize))
			if arch != runtime.GOARCH {
				return
			}
			objects := must(manifest.Render("kube-system", manifest.Values{}, &manifest.Cargo{BaseImage: pause, Images: []archive.Image{image}}))
			container := objects.Template().Spec.InitContainers[0]

			// load returns the container's log, and the program if there is one.
			load := func(change func(dir string, command []string)) (string, []byte) {
				dir := t.TempDir()
				check(os.Mkdir(dir+"/parts", 0o755))
				check(os.Mkdir(dir+"/program", 0o755))
				for _, part := range objects.Parts {
					check(os.WriteFile(dir+"/parts/"+part.Name, part.BinaryData[manifest.PartKey], 0o755))
				}
				command := strings.Fields(strings.ReplaceAll(strings.Join(container.Command, " "), "/run/", dir+"/"))
				change(dir+"/parts/", command)
				cmd := exec.Command(command[0], command[1:]...)
				cmd.Dir = dir + "/parts"
				log, err := cmd.CombinedOutput()
				written, _ := os.ReadFile(dir + "/program/" + addon)
				f.Expect(err == nil).To(Equal(written != nil), "%s", log)
				return string(log), written
			}

			_, written := load(func(string, []string) {})
			f.Expect(bytes.Equal(written, program)).To(BeTrue())

			// What a change to the loader's running code does is undefined. The end of join is not run.
			for _, name := range []string{filepath.Base(container.Command[0]), container.Command[len(container.Command)-2]} {
				log, _ := load(func(dir string, _ []string) {
					content := must(os.ReadFile(dir + name))
					content[len(content)-1]++
					check(os.WriteFile(dir+name, content, 0o755))
				})
				f.Expect(log).To(ContainSubstring("the ConfigMap %s does not match its checksum", name))
			}

			log, _ := load(func(_ string, command []string) { slices.Reverse(command[len(command)-2:]) })
			f.Expect(log).To(ContainSubstring("the pod's spec has " + image.Digest))

			log, _ = load(func(dir string, command []string) { check(os.Remove(dir + command[2])) })
			f.Expect(log).To(MatchRegexp(`^Cannot write or run the loader.*damaged\.\n$`))
		})
	}
}

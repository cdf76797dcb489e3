//go:build linux

package main

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	. "github.com/onsi/gomega"

	"github.com/localhostproxy/localhostproxy/test/docs"
)

func TestDemoPrintsWhatTheReadmeShows(t *testing.T) {
	g := NewWithT(t)
	example, err := docs.Find("../../README.md", docs.Demo)
	g.Expect(err).NotTo(HaveOccurred())
	var table, progress strings.Builder
	cmd := exec.CommandContext(t.Context(), "bash", "-euc", example.Commands)
	cmd.Dir, cmd.Stdout, cmd.Stderr = "../..", &table, &progress
	// Whoever runs the tests may have set these.
	cmd.Env = append(os.Environ(), "MODE=", "MAKEFLAGS=--no-print-directory")
	g.Expect(cmd.Run()).To(Succeed(), progress.String)
	g.Expect(table.String()).To(ContainSubstring(example.Output))
}

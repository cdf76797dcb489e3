// Command bench measures the localhost proxy beside the kernel path and other
// userspace proxies, on a throwaway cluster. Run it with "make bench".
//
// It writes results.md and traffic.svg. A missed target is reported there and
// is no error: figures depend on the machine and on what else it is doing.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// The arguments with which the program starts itself inside a pod or a node.
const (
	serverRole = "serve"
	clientRole = "drive"
)

// bench is what the parts of one run share.
type bench struct {
	options
	cluster *cluster.Cluster
	report  *report
	// cgroup is the benchmark's own, if a path needs one.
	cgroup string
}

// part is one section of the report.
type part struct {
	name string
	run  func(*bench, context.Context) error
}

func (p part) String() string { return p.name }

var allParts = []part{
	{"traffic", (*bench).traffic},
	{"idle", (*bench).idle},
	{"stalled", (*bench).stalled},
	{"neighbours", (*bench).neighbours},
	{"distance", (*bench).distance},
	{"busy", (*bench).busyNode},
	{"pull", (*bench).pull},
	{"memory", (*bench).addonMemory},
	{"scale", (*bench).scaling},
}

func main() {
	var err error
	switch {
	case len(os.Args) == 2 && os.Args[1] == serverRole:
		err = load.Serve()
	case len(os.Args) == 2 && os.Args[1] == clientRole:
		err = drive()
	default:
		err = run(context.Background())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "error:", err)
		os.Exit(1)
	}
}

func drive() error {
	var job load.Job
	if err := json.NewDecoder(os.Stdin).Decode(&job); err != nil {
		return fmt.Errorf("reading the job: %w", err)
	}
	result, err := load.Run(job)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

func run(ctx context.Context) error {
	o, err := parseOptions(os.Args[1:])
	if err != nil {
		return err
	}
	cluster.Isolate()
	if err := os.MkdirAll(o.output, 0o755); err != nil {
		return err
	}
	b := &bench{options: o, report: &report{}}
	if b.cluster, err = cluster.Start(ctx); err != nil {
		return err
	}
	defer b.enterCgroup()()
	if err := b.describeMachine(ctx); err != nil {
		return err
	}
	file := filepath.Join(o.output, "results.md")
	for _, p := range o.parts {
		if err := b.report.reportingSteal(func() error { return p.run(b, ctx) }); err != nil {
			return fmt.Errorf("%s: %w", p, err)
		}
		// Saved after each part, so that a later failure loses nothing.
		if err := b.report.save(file); err != nil {
			return err
		}
	}
	fmt.Print(b.report.targets())
	progress("Wrote %s", file)
	return nil
}

// enterCgroup leaves the kernel redirect out if this process cannot have a cgroup for its hook.
func (b *bench) enterCgroup() (leave func()) {
	redirects := func(p path) bool { return p.role == shortcut }
	if !slices.ContainsFunc(b.paths, redirects) {
		return func() {}
	}
	cgroup, leaveCgroup, err := cluster.EnterChildCgroup()
	if b.cgroup = cgroup; err != nil {
		progress("Leaving the kernel redirect out: %v", err)
		b.paths = slices.DeleteFunc(b.paths, redirects)
		return func() {}
	}
	return func() {
		if err := leaveCgroup(); err != nil {
			progress("Cannot remove the benchmark's cgroup: %v", err)
		}
	}
}

func progress(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
}

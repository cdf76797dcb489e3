package main

import (
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"
)

type options struct {
	parts    []part
	loads    []workload
	paths    []path
	runs     int
	duration time.Duration
	output   string
	// congestion is empty for the machine's own.
	congestion string
	widePorts  bool

	profile bool
	attach  string

	idleConnections int
	scale           float64
}

func parseOptions(args []string) (options, error) {
	var o options
	flags := flag.NewFlagSet("bench", flag.ExitOnError)
	parts := flags.String("parts", "", "parts to run, of "+names(allParts)+" (default all, or traffic if -loads is given)")
	loads := flags.String("loads", names(allLoads), "loads of the traffic part")
	paths := flags.String("paths", names(defaultPaths), "paths to compare; there are also "+names(untunedPaths))
	flags.IntVar(&o.runs, "runs", 40, "runs of each load on each path; the stalled part makes a quarter as many")
	flags.DurationVar(&o.duration, "duration", 250*time.Millisecond, "length of one run")
	flags.StringVar(&o.congestion, "congestion", "", "`name` of the congestion control that nodes and pods use by default (default the machine's)")
	flags.BoolVar(&o.widePorts, "wide-ports", false, "give each node more ephemeral ports and tcp_tw_reuse, in place of the default sysctls")
	flags.StringVar(&o.output, "output", "_output/bench", "`directory` for the results")
	var builds []path
	flags.Func("build", "add another build of our kube-proxy as a path, given as `name=file`; may be repeated", func(value string) error {
		name, file, ok := strings.Cut(value, "=")
		if !ok || name == "" {
			return errors.New("want name=file")
		}
		builds = append(builds, ourPath(name, file, otherBuild))
		_, err := exec.LookPath(file)
		return err
	})
	flags.BoolVar(&o.profile, "profile", false, "write a CPU profile of each kube-proxy under each load, from an extra run")
	flags.StringVar(&o.attach, "attach", "", "shell `command` to run beside an extra run of each load and path, until SIGINT; $PID lists the proxy's processes")
	flags.IntVar(&o.idleConnections, "idle", 8000, "connections of the idle part")
	flags.Float64Var(&o.scale, "scale", 1, "size of the scale part, as a share of 10,000 Services")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	switch {
	case flags.NArg() > 0:
		return o, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case o.runs < 2:
		return o, errors.New("-runs must be 2 or more, or there is no spread to report")
	case o.duration <= 0 || o.idleConnections < 1:
		return o, errors.New("-duration and -idle must be above 0")
	case o.scale < 0.01 || o.scale > 1:
		return o, errors.New("-scale must be from 0.01 to 1")
	}
	if *parts == "" {
		*parts = names(allParts)
		if *loads != names(allLoads) {
			*parts = "traffic"
		}
	}
	var errs [3]error
	o.parts, errs[0] = choose("part", *parts, allParts)
	o.loads, errs[1] = choose("load", *loads, allLoads)
	o.paths, errs[2] = choose("path", *paths, slices.Concat(defaultPaths, untunedPaths))
	for _, build := range builds {
		if slices.ContainsFunc(o.paths, func(p path) bool { return p.name == build.name }) {
			return o, fmt.Errorf("-build: there is already a path named %q", build.name)
		}
		o.paths = append(o.paths, build)
	}
	return o, errors.Join(errs[:]...)
}

// choose returns the items that a comma-separated list names, in their own order.
func choose[T fmt.Stringer](what, list string, all []T) ([]T, error) {
	wanted := strings.Split(list, ",")
	for _, name := range wanted {
		if !slices.ContainsFunc(all, func(item T) bool { return item.String() == name }) {
			return nil, fmt.Errorf("unknown %s %q; choose from %s", what, name, names(all))
		}
	}
	return slices.DeleteFunc(slices.Clone(all), func(item T) bool { return !slices.Contains(wanted, item.String()) }), nil
}

func names[T fmt.Stringer](items []T) string {
	var list []string
	for _, item := range items {
		list = append(list, item.String())
	}
	return strings.Join(list, ",")
}

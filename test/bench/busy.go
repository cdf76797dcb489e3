package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	// The add-on shares a core with the busy pod. Clients and the server have the other.
	sharedCPU, otherCPU = "0", "1"
	// CPU requests are in thousandths of a core. defaultRequest is the manifests'.
	busyPodRequest, defaultRequest = 1000, 100
	busyRuns                       = 5
)

var (
	requests  = []int{25, defaultRequest, 250}
	busyLoads = []workload{oneBulkStream, oneRoundTrip}
)

// busyNode shows what the add-on's CPU request is worth beside a pod that takes all it can.
func (b *bench) busyNode(ctx context.Context) (err error) {
	busyPod, err := cluster.NewCPUCgroup(busyPodRequest)
	if err != nil {
		progress("Leaving the busy node out: %v", err)
		return nil
	}
	defer func() { err = errors.Join(err, busyPod.Remove()) }()
	kernel, err := b.startRig(ctx, defaultPaths[0], 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, kernel.close(ctx)) }()
	relay, err := b.startRig(ctx, path{name: "add-on", role: subject, kubeProxy: rulesOnly, addon: true}, 1)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, relay.close(ctx)) }()
	for _, r := range []*rig{kernel, relay} {
		r.clientCPU = otherCPU
		err = errors.Join(err, pin(ctx, r, r.serverProcess, otherCPU))
	}
	if err := errors.Join(err, pin(ctx, relay, relay.addonProcess.Process, sharedCPU)); err != nil {
		return err
	}

	alone, err := overKernelPath(ctx, relay, kernel)
	if err != nil {
		return err
	}
	rows := [][]string{{"the add-on's request", "downloads", "round trips"}, append([]string{"any, without the busy pod"}, alone...)}
	spinner, err := relay.node.Start(cluster.Command{Path: "taskset", Args: []string{"-c", sharedCPU, "sh", "-c", "while :; do :; done"}})
	if err != nil {
		return err
	}
	defer spinner.Kill()
	if err := busyPod.Add(spinner); err != nil {
		return err
	}
	for _, request := range requests {
		pod, err := cluster.NewCPUCgroup(request)
		if err != nil {
			return err
		}
		addErr := pod.Add(relay.addonProcess.Process)
		cells, err := overKernelPath(ctx, relay, kernel)
		if err := errors.Join(addErr, err, pod.Remove()); err != nil {
			return err
		}
		rows = append(rows, append([]string{fmt.Sprint(request, "m")}, cells...))
	}
	// This comes last, because the add-on then takes seconds to close so many connections.
	pause, err := rollOutBesideBusyPod(ctx, relay)
	if err != nil {
		return err
	}
	b.report.table(fmt.Sprintf("## A busy node\n\nThe add-on's rate over the kernel path's, in %d pairs of runs, beside a pod that asks for a whole core "+
		"and takes all that it can of the add-on's. Clients and the server have another core.", busyRuns), rows)
	b.report.paragraph("At %dm, a hand-over of %d connections paused clients for %s, and cut none.", defaultRequest, allConnections, pause.Round(time.Millisecond))
	return nil
}

func pin(ctx context.Context, r *rig, process *cluster.Process, cpu string) error {
	_, err := r.node.Run(ctx, "taskset", "--all-tasks", "--cpu-list", "--pid", cpu, strconv.Itoa(process.PID()))
	return err
}

// overKernelPath returns a cell for each of busyLoads.
func overKernelPath(ctx context.Context, relay, kernel *rig) (cells []string, err error) {
	for _, w := range busyLoads {
		rates := map[*rig][]float64{}
		for range busyRuns {
			for _, r := range []*rig{relay, kernel} {
				result, err := r.measure(ctx, w, time.Second)
				if err != nil {
					return nil, err
				}
				rates[r] = append(rates[r], result.Rate)
			}
		}
		cells = append(cells, ratioOf(rates[relay], rates[kernel]).String())
	}
	progress("%q", cells)
	return cells, nil
}

// rollOutBesideBusyPod replaces the rig's add-on by one with the default request, and fails if that cuts a connection.
func rollOutBesideBusyPod(ctx context.Context, r *rig) (pause time.Duration, err error) {
	oldPod, err := cluster.NewCPUCgroup(defaultRequest)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, oldPod.Remove()) }()
	if err := oldPod.Add(r.addonProcess.Process); err != nil {
		return 0, err
	}
	var connections crowd
	defer connections.close()
	if err := connections.grow(ctx, r, load.RoundTrips, allConnections); err != nil {
		return 0, err
	}
	old := r.addonProcess
	if err := r.startOwnAddon(ctx); err != nil {
		return 0, err
	}
	pod, err := cluster.NewCPUCgroup(defaultRequest)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, pod.Remove()) }()
	if err := errors.Join(pod.Add(r.addonProcess.Process), pin(ctx, r, r.addonProcess.Process, sharedCPU)); err != nil {
		return 0, err
	}
	pause, err = longestPause(ctx, connections[0], old.Process)
	for _, conn := range connections {
		if err == nil {
			err = load.Ping(conn)
		}
	}
	return pause, err
}

package main

import (
	"fmt"

	"github.com/prometheus/procfs"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

// processGroup lists a process and its workers, or nothing for a nil one.
func processGroup(leader *cluster.Process) ([]int, error) {
	if leader == nil {
		return nil, nil
	}
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	var pids []int
	for _, process := range all {
		// An error means that the process has just ended. A kube-proxy's nft is no worker.
		if stat, err := process.Stat(); err == nil && stat.PGRP == leader.PID() && stat.Comm != "nft" {
			pids = append(pids, process.PID)
		}
	}
	return pids, nil
}

// footprint is what a proxy holds, with its workers.
type footprint struct {
	descriptors int
	resident    int
}

func footprintOf(leader *cluster.Process) (footprint, error) {
	var total footprint
	pids, err := processGroup(leader)
	if err != nil {
		return total, err
	}
	if len(pids) == 0 {
		return total, fmt.Errorf("%s has ended. Its log:\n%s", leader, leader.Log())
	}
	for _, pid := range pids {
		process, err := procfs.NewProc(pid)
		if err != nil {
			return total, err
		}
		descriptors, err := process.FileDescriptorsLen()
		if err != nil {
			return total, err
		}
		// Unlike the counters in /proc/PID/status, this is exact.
		memory, err := process.ProcSMapsRollup()
		if err != nil {
			return total, err
		}
		total.descriptors += descriptors
		total.resident += int(memory.Rss)
	}
	return total, nil
}

// restingFootprint waits for the proxy to close the connections that probed it.
func restingFootprint(leader *cluster.Process) (f footprint, err error) {
	_, err = load.Settle(func() (int64, error) {
		f, err = footprintOf(leader)
		return int64(f.descriptors), err
	})
	return f, err
}

// growth returns the descriptors and KiB that each of some connections added.
func (f footprint) growth(before footprint, connections int) (descriptors, kib float64) {
	n := float64(connections)
	return float64(f.descriptors-before.descriptors) / n, float64(f.resident-before.resident) / 1024 / n
}

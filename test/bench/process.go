package main

import (
	"github.com/prometheus/procfs"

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

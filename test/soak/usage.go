package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	// Goroutines and memory vary a little in a kube-proxy that does nothing. A
	// leak for each connection or disruption soon passes these allowances.
	spareGoroutines = 5
	spareHeapMiB    = 1.5
	// restTimeout is how long kube-proxy may take to let go once traffic has ended.
	restTimeout = 15 * time.Second

	activeMetric = "kubeproxy_localhost_nodeport_active_connections"
)

// usage is what kube-proxy holds.
type usage struct {
	// descriptors and goroutines leave out the one of each UDP flow, which stays
	// until the flow has been idle for minutes.
	descriptors          int
	connections, flows   int
	goroutines           int
	heapMiB, residentMiB float64
}

// collectGarbage asks for a heap profile, which starts with that. The add-on serves none.
func (s *soak) collectGarbage() error {
	if s.addon {
		return nil
	}
	response, err := s.node.HTTPClient().Get("http://" + cluster.KubeProxyMetricsAddress + "/debug/pprof/heap?gc=1")
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, response.Body)
	if err := errors.Join(err, response.Body.Close()); err != nil || response.StatusCode != http.StatusOK {
		return errors.Join(fmt.Errorf("fetching kube-proxy's heap profile: %s", response.Status), err)
	}
	return nil
}

func (s *soak) readUsage(ctx context.Context) (usage, error) {
	if err := s.collectGarbage(); err != nil {
		return usage{}, err
	}
	metrics, err := s.node.Metrics(ctx, cluster.KubeProxyMetricsAddress)
	if err != nil {
		return usage{}, err
	}
	flows := int(metrics.Sum(activeMetric, "protocol=UDP"))
	u := usage{
		descriptors: int(metrics.Sum("process_open_fds")) - flows,
		connections: int(metrics.Sum(activeMetric, "protocol=TCP")),
		flows:       flows,
		goroutines:  int(metrics.Sum("go_goroutines")) - flows,
		heapMiB:     metrics.Sum("go_gc_heap_live_bytes") / (1 << 20),
		residentMiB: metrics.Sum("process_resident_memory_bytes") / (1 << 20),
	}
	if u.descriptors == 0 || u.goroutines == 0 || u.heapMiB == 0 {
		return u, fmt.Errorf("kube-proxy's metrics lack its descriptors, goroutines or heap: %+v", u)
	}
	return u, nil
}

// baseline takes the least of several readings, because a rules sync holds
// descriptors and goroutines for a moment.
func (s *soak) baseline(ctx context.Context) (usage, error) {
	least, err := s.readUsage(ctx)
	for i := 0; i < 5 && err == nil; i++ {
		time.Sleep(100 * time.Millisecond)
		var u usage
		u, err = s.readUsage(ctx)
		u.descriptors, u.goroutines = min(u.descriptors, least.descriptors), min(u.goroutines, least.goroutines)
		u.heapMiB = min(u.heapMiB, least.heapMiB)
		least = u
	}
	return least, err
}

// awaitRest waits until kube-proxy holds no more than before, and otherwise
// says what leaked.
func (s *soak) awaitRest(ctx context.Context, before usage) (usage, error) {
	for deadline := time.Now().Add(restTimeout); ; time.Sleep(250 * time.Millisecond) {
		after, err := s.readUsage(ctx)
		if err != nil {
			return after, err
		}
		if leaks := s.leaks(before, after); leaks == nil || time.Now().After(deadline) {
			return after, leaks
		}
	}
}

func (s *soak) leaks(before, after usage) error {
	var errs []error
	check := func(what string, got, most float64) {
		if got > most {
			errs = append(errs, fmt.Errorf("leak: %.4g %s, where there should be at most %.4g", got, what, most))
		}
	}
	sockets, _ := s.tally.read(udpSockets)
	check("descriptors", float64(after.descriptors), float64(before.descriptors))
	check("TCP connections", float64(after.connections), 0)
	check("UDP flows", float64(after.flows), float64(sockets))
	check("goroutines", float64(after.goroutines), float64(before.goroutines+spareGoroutines))
	if !s.addon {
		check("MiB of live heap", after.heapMiB, before.heapMiB+spareHeapMiB)
	}
	return errors.Join(errs...)
}

func printUsage(before, after usage) {
	fmt.Printf("\n%9s %9s  the proxy\n", "before", "after")
	fmt.Printf("%9d %9d  descriptors, apart from UDP flows\n", before.descriptors, after.descriptors)
	fmt.Printf("%9d %9d  UDP flows waiting for their idle timeout\n", before.flows, after.flows)
	fmt.Printf("%9d %9d  goroutines, apart from UDP flows\n", before.goroutines, after.goroutines)
	fmt.Printf("%9.1f %9.1f  MiB of live heap\n", before.heapMiB, after.heapMiB)
	fmt.Printf("%9.1f %9.1f  MiB resident\n\n", before.residentMiB, after.residentMiB)
}

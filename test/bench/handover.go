package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
	"github.com/localhostproxy/localhostproxy/test/cluster"
)

const (
	rollouts = 5
	// The connections grow with the size, to this many. They go through a published
	// port, because at full size every NodePort is taken.
	allConnections = 5000
	publishedPort  = 8000
)

// rolloutResult holds the figures for one size, in milliseconds.
type rolloutResult struct {
	connections int
	pauses      []float64
	status      float64
}

// measureRollouts times what a busy client notices of each hand-over, and the command status.
func (p *population) measureRollouts(ctx context.Context) (result rolloutResult, err error) {
	result.connections = allConnections * p.size.services / allServices
	node, err := p.cluster.AddNode(ctx, cluster.NodeConfig{Name: "rollouts"})
	if err != nil {
		return result, err
	}
	r := &rig{cluster: p.cluster, node: node, target: loopback(publishedPort)}
	var connections crowd
	defer connections.close()
	defer func() { err = errors.Join(err, r.close(ctx)) }()
	if err := errors.Join(r.startServer(ctx), p.cluster.Apply(ctx, []byte(handoverSecret))); err != nil {
		return result, err
	}
	service := newService(node.Name, 0, v1.ProtocolTCP)
	if err := create(ctx, p.cluster, service, newSlice(service, node.Name, []netip.Addr{r.server.Addr()})); err != nil {
		return result, err
	}
	start := func() (*addonProcess, error) {
		publish := fmt.Sprintf("--publish=%s=default/%s:tcp", r.target, service.Name)
		return startAddon(ctx, p.cluster, node, append([]string{publish}, handoverFlags...)...)
	}
	addon, err := start()
	if err == nil {
		err = connections.grow(ctx, r, load.RoundTrips, result.connections)
	}
	for len(result.pauses) < rollouts && err == nil {
		var next *addonProcess
		if next, err = start(); err != nil {
			break
		}
		var pause time.Duration
		pause, err = longestPause(ctx, connections[len(result.pauses)], addon.Process)
		addon, result.pauses = next, append(result.pauses, pause.Seconds()*1e3)
		progress("%d connections, %d ports: a pause of %s", result.connections, p.size.nodePorts, pause)
	}
	if err != nil {
		return result, err
	}
	for _, conn := range connections {
		if err := load.Ping(conn); err != nil {
			return result, fmt.Errorf("after the rollouts: %w", err)
		}
	}

	began := time.Now()
	table, err := node.Run(ctx, addonName, "status", addon.socket)
	if result.status = time.Since(began).Seconds() * 1e3; err == nil && strings.Count(table, " serving ") <= 2*p.size.nodePorts {
		err = fmt.Errorf("the status lacks some ports:\n%.1000s", table)
	}
	return result, err
}

// longestPause ends a process, and returns the longest round trip until it has gone and for a moment after.
func longestPause(ctx context.Context, conn net.Conn, process *cluster.Process) (longest time.Duration, err error) {
	pinging, stop := context.WithCancel(ctx)
	go func() {
		// The successor has just started, and is given time to calm down.
		time.Sleep(time.Second)
		_, _ = process.Stop(ctx)
		time.AfterFunc(500*time.Millisecond, stop)
	}()
	for ; pinging.Err() == nil && err == nil; time.Sleep(time.Millisecond) {
		began := time.Now()
		err = load.PingWithin(conn, time.Minute)
		longest = max(longest, time.Since(began))
	}
	return longest, err
}

func (b *bench) reportRollouts(tenth, full scaleResult) {
	rows := [][]string{{"connections", "dual-stack NodePorts", "pause: median, worst", "the command status"}}
	for _, r := range []scaleResult{tenth, full} {
		rows = append(rows, []string{fmt.Sprint(r.rollouts.connections), fmt.Sprint(r.size.nodePorts),
			fmt.Sprintf("%.0f, %.0f ms", median(r.rollouts.pauses), quantile(r.rollouts.pauses, 1)), fmt.Sprintf("%.0f ms", r.rollouts.status)})
	}
	b.report.table(fmt.Sprintf("## Hand-over\n\nThe longest round trip of a client that makes one every millisecond, in each of %d rollouts of the add-on.", rollouts), rows)
	pause, growth := median(full.rollouts.pauses), median(full.rollouts.pauses)/median(tenth.rollouts.pauses)
	b.report.judge(full.size.String()+": a hand-over pauses clients for under 500 ms", fmt.Sprintf("%.0f ms", pause), pause < 500)
	b.report.judge("the pause grows no faster than the count", fmt.Sprintf("%.1fx for 10x", growth), growth <= 10)
	b.report.judge(full.size.String()+": status answers within a second", fmt.Sprintf("%.0f ms", full.rollouts.status), full.rollouts.status <= 1000)
}

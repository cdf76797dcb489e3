package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
)

// idleSample is how many connections show what each costs in descriptors.
const idleSample = 200

// crowd is a number of connections that are held open through one rig.
type crowd []net.Conn

// grow adds connections, each of which has made a round trip, up to size.
func (c *crowd) grow(ctx context.Context, r *rig, kind load.Kind, size int) error {
	for len(*c) < size {
		conn, err := r.connect(ctx, r.entrance(kind))
		if err != nil {
			return fmt.Errorf("connection %d failed: %w", len(*c)+1, err)
		}
		*c = append(*c, conn)
	}
	return nil
}

func (c *crowd) close() {
	for _, conn := range *c {
		_ = conn.Close() // Nothing is left to be sent.
	}
	*c = nil
}

// onEachProxy gives each userspace path a new rig in turn, since memory that an
// earlier load left free would hide growth.
func (b *bench) onEachProxy(ctx context.Context, measure func(context.Context, *rig) ([]string, error)) (rows [][]string, err error) {
	for _, p := range b.paths {
		if p.role == limit || p.role == shortcut {
			continue
		}
		r, err := b.startRig(ctx, p, 0)
		if err != nil {
			return nil, err
		}
		row, err := measure(ctx, r)
		if err := errors.Join(err, r.close(ctx)); err != nil {
			return nil, fmt.Errorf("path %s: %w", p, err)
		}
		progress("%-15s %q", p, row)
		rows = append(rows, append([]string{p.name}, row...))
	}
	return rows, nil
}

func (b *bench) idle(ctx context.Context) error {
	rows, err := b.onEachProxy(ctx, b.holdIdle)
	if err != nil {
		return err
	}
	b.report.table("## Idle connections\n\nWhat the proxy gained for each connection that has made one round trip. "+
		"Memory that it set aside at its start is not counted, nor is the kernel's.",
		append([][]string{{"path", "connections", "descriptors each", "resident KiB each", "note"}}, rows...))
	return nil
}

func (b *bench) holdIdle(ctx context.Context, r *rig) ([]string, error) {
	before, err := restingFootprint(r.proxy)
	if err != nil {
		return nil, err
	}
	var held crowd
	defer held.close()
	if err := held.grow(ctx, r, load.RoundTrips, min(idleSample, b.idleConnections)); err != nil {
		return nil, err
	}
	after, err := footprintOf(r.proxy)
	if err != nil {
		return nil, err
	}
	// At its limit a proxy behaves differently, so stop a tenth short of that.
	perConnection, _ := after.growth(before, len(held))
	fit, note := int(0.9*float64(r.maxFiles)/max(1, math.Round(perConnection))), ""
	if fit < b.idleConnections {
		note = fmt.Sprintf("%d would not fit well in %d descriptors", b.idleConnections, r.maxFiles)
	}
	if err := held.grow(ctx, r, load.RoundTrips, min(fit, b.idleConnections)); err != nil {
		note = "**" + err.Error() + "**"
	}
	if after, err = footprintOf(r.proxy); err != nil {
		return nil, err
	}
	descriptors, kib := after.growth(before, len(held))
	if r.role == subject {
		b.report.judge(fmt.Sprintf("%d idle connections: 2 descriptors and at most 8 KiB each", b.idleConnections),
			fmt.Sprintf("%.2f and %.2f KiB, on %d", descriptors, kib, len(held)),
			len(held) == b.idleConnections && descriptors < 2.05 && kib <= 8)
	}
	return []string{fmt.Sprint(len(held)), fmt.Sprintf("%.2f", descriptors), fmt.Sprintf("%.2f", kib), note}, nil
}

package main

import (
	"context"
	"errors"
	"slices"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
)

// workload is one row of the traffic tables.
type workload struct {
	name, title string
	kind        load.Kind
	clients     int
}

func (w workload) String() string { return w.name }

var (
	oneBulkStream = workload{"bulk1", "one bulk stream", load.Bulk, 1}
	oneRoundTrip  = workload{"rr1", "round trips, 1 connection", load.RoundTrips, 1}

	allLoads = []workload{
		oneBulkStream,
		{"bulk8", "8 bulk streams", load.Bulk, 8},
		oneRoundTrip,
		{"rr64", "round trips, 64 connections", load.RoundTrips, 64},
		{"udp-rr", "UDP round trips, 16 sockets", load.DatagramRoundTrips, 16},
		{"udp-oneway", "UDP one way, delivered", load.OneWay, 1},
		{"short", "short connections, 16 at a time", load.Short, 16},
	}
)

func (w workload) udp() bool { return w.kind == load.DatagramRoundTrips || w.kind == load.OneWay }

func (w workload) unit() string {
	if w.kind == load.Bulk {
		return "Gbit/s"
	}
	return "k/s"
}

// rate is in the workload's unit.
func (w workload) rate(r load.Result) float64 {
	if w.kind == load.Bulk {
		return r.Rate * 8 / 1e9
	}
	return r.Rate / 1e3
}

// comparison holds the runs of one load, by the name of the path.
type comparison struct {
	workload
	runs map[string][]load.Result
}

func (b *bench) traffic(ctx context.Context) (err error) {
	rigs := make([]*rig, len(b.paths))
	for i, p := range b.paths {
		if rigs[i], err = b.startRig(ctx, p, i); err != nil {
			return err
		}
	}
	var comparisons []comparison
	for _, w := range b.loads {
		c, err := b.compare(ctx, w, rigs)
		if err != nil {
			return err
		}
		comparisons = append(comparisons, c)
	}
	for _, r := range rigs {
		err = errors.Join(err, r.close(ctx))
	}
	b.reportTraffic(comparisons)
	return errors.Join(err, b.drawChart(comparisons))
}

// compare gives the paths turns, and has a different one go first in each run,
// so that a drift in the machine's speed falls on all alike.
func (b *bench) compare(ctx context.Context, w workload, rigs []*rig) (comparison, error) {
	c := comparison{workload: w, runs: map[string][]load.Result{}}
	var slots []int
	for slot, r := range rigs {
		if r.udp || !w.udp() {
			slots = append(slots, slot)
		}
	}
	if len(slots) == 0 {
		return c, nil
	}
	for run := range b.runs {
		first := run % len(slots)
		for _, slot := range slices.Concat(slots[first:], slots[:first]) {
			r := rigs[slot]
			result, err := r.measure(ctx, w, b.duration)
			if err != nil {
				return c, err
			}
			c.runs[r.name] = append(c.runs[r.name], result)
			progress("%-10s run %d  %-15s %7.1f %-6s %.2f cores  %d failed", w, run+1, r, w.rate(result), w.unit(), result.Cores, result.Failures)
			if rigs[slot], err = b.cleanAfter(ctx, w, r, slot); err != nil {
				return c, err
			}
		}
	}
	for _, slot := range slots {
		if err := b.inspect(ctx, w, rigs[slot]); err != nil {
			return c, err
		}
	}
	return c, nil
}

// cleanAfter returns a rig that is fit for another turn. Short connections leave
// TIME_WAIT sockets and conntrack entries that would slow or fail later turns, in
// tables that all namespaces share. These go only with their node.
func (b *bench) cleanAfter(ctx context.Context, w workload, r *rig, slot int) (*rig, error) {
	if w.kind != load.Short {
		return r, nil
	}
	if err := r.close(ctx); err != nil {
		return nil, err
	}
	return b.startRig(ctx, r.path, slot)
}

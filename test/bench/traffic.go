package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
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
	oneBulkStream    = workload{"bulk1", "one bulk stream", load.Bulk, 1}
	eightBulkStreams = workload{"bulk8", "8 bulk streams", load.Bulk, 8}
	oneRoundTrip     = workload{"rr1", "round trips, 1 connection", load.RoundTrips, 1}
	manyRoundTrips   = workload{"rr64", "round trips, 64 connections", load.RoundTrips, 64}

	allLoads = []workload{
		oneBulkStream,
		eightBulkStreams,
		oneRoundTrip,
		manyRoundTrips,
		{"udp-rr", "UDP round trips, 16 sockets", load.DatagramRoundTrips, 16},
		{"udp-oneway", "UDP one way, delivered", load.OneWay, 1},
		{"dismissed", "short connections that the pod closes", load.Dismissed, 16},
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

// runsPerRig is how many runs of each load a path makes before it is set up
// anew. Two set-ups of one path can differ by a few percent for all their life.
const runsPerRig = 10

func (b *bench) traffic(ctx context.Context) error {
	var comparisons []comparison
	for _, w := range b.loads {
		comparisons = append(comparisons, comparison{workload: w, runs: map[string][]load.Result{}})
	}
	for left := b.runs; left > 0; left -= runsPerRig {
		if err := b.compareOnNewRigs(ctx, comparisons, min(left, runsPerRig), left <= runsPerRig); err != nil {
			return err
		}
	}
	b.reportTraffic(comparisons)
	return b.drawChart(comparisons)
}

func (b *bench) compareOnNewRigs(ctx context.Context, comparisons []comparison, runs int, last bool) (err error) {
	rigs := make([]*rig, len(b.paths))
	for i, p := range b.paths {
		if rigs[i], err = b.startRig(ctx, p, i); err != nil {
			return err
		}
	}
	for _, c := range comparisons {
		able := slices.DeleteFunc(slices.Clone(rigs), func(r *rig) bool { return c.udp() && !r.udp })
		for range runs {
			if err := b.takeTurns(ctx, c, able); err != nil {
				return err
			}
		}
		if last {
			if err := b.inspect(ctx, c.workload, able); err != nil {
				return err
			}
		}
	}
	for _, r := range rigs {
		err = errors.Join(err, r.close(ctx))
	}
	return err
}

// takeTurns adds one run of each path to c. Turns are short, so that a drift in
// the machine's speed falls on all alike, and in a new order each time, so that
// what one path leaves behind does too.
func (b *bench) takeTurns(ctx context.Context, c comparison, rigs []*rig) error {
	for _, turn := range rand.Perm(len(rigs)) {
		r := rigs[turn]
		result, err := r.measure(ctx, c.workload, b.duration)
		if err != nil {
			return err
		}
		if result.Rate == 0 {
			return fmt.Errorf("load %s on path %s carried nothing for %s, and so has no ratio; try a longer -duration. %s", c.workload, r, b.duration, result.FirstFailure)
		}
		c.runs[r.name] = append(c.runs[r.name], result)
		progress("%-10s run %2d  %-15s %7.2f %-6s %.2f cores  %d failed", c.name, len(c.runs[r.name]), r, c.rate(result), c.unit(), result.Cores, result.Failures)
		if c.kind == load.Short || c.kind == load.Dismissed {
			if err := r.flushConntrack(); err != nil {
				return err
			}
		}
	}
	return nil
}

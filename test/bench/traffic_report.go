package main

import (
	"fmt"
	"math"
	"slices"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
)

func each(runs []load.Result, of func(load.Result) float64) []float64 {
	var values []float64
	for _, run := range runs {
		values = append(values, of(run))
	}
	return values
}

func (c comparison) values(p path, of func(load.Result) float64) []float64 {
	return each(c.runs[p.name], of)
}

func (c comparison) median(p path, of func(load.Result) float64) float64 {
	return median(c.values(p, of))
}

// find returns a path that ran this load and that matches.
func (c comparison) find(paths []path, match func(path) bool) (path, bool) {
	for _, p := range paths {
		if c.runs[p.name] != nil && match(p) {
			return p, true
		}
	}
	return path{}, false
}

// overBestPeer compares p's rate with that of the peer beside which it does worst.
func (c comparison) overBestPeer(p path, paths []path) (worst ratio, best path, found bool) {
	for _, other := range paths {
		if c.runs[other.name] == nil || other.role != peer {
			continue
		}
		if r := ratioOf(c.values(p, c.rate), c.values(other, c.rate)); !found || r.value < worst.value {
			worst, best, found = r, other, true
		}
	}
	return worst, best, found
}

func (c comparison) overKernel(p path) ratio {
	return ratioOf(c.values(p, c.rate), each(c.runs[kernelName], c.rate))
}

func cores(r load.Result) float64 { return r.Cores }

func p99Micros(r load.Result) float64 { return r.P99.Seconds() * 1e6 }

func lossPercent(r load.Result) float64 { return r.Loss * 100 }

// cost is the proxy's CPU time for each unit of work, in the unit returned.
func (w workload) cost() (of func(load.Result) float64, unit string) {
	if w.kind == load.Bulk {
		return func(r load.Result) float64 { return r.Cores / r.Rate * 1e12 }, "ms/GB"
	}
	return func(r load.Result) float64 { return r.Cores / r.Rate * 1e6 }, "µs"
}

func (b *bench) reportTraffic(comparisons []comparison) {
	b.report.paragraph("## Traffic\n\nMedians of %d runs of %s. Messages are 64 bytes, and bulk streams are downloads. "+
		"HAProxy and nginx have one listener tuned for streams and one for small messages. "+
		"Ours uses Reno towards its clients, which the peers cannot choose; -congestion reno evens that out.", b.runs, b.duration)
	table := func(caption string, cell func(comparison, path) string) {
		b.report.table(caption, b.tabulate(comparisons, cell))
	}
	table("Rate, with the range of the middle half of the runs:", func(c comparison, p path) string {
		rates := c.values(p, c.rate)
		return fmt.Sprintf("%.1f %s (%.1f–%.1f)", median(rates), c.unit(), quantile(rates, 0.25), quantile(rates, 0.75))
	})
	table("Rate over that of the best userspace peer, run by run: the geometric mean, and two standard errors.", func(c comparison, p path) string {
		over, _, ok := c.overBestPeer(p, b.paths)
		return cellIf(ok, over.String)
	})
	table("Rate over that of the kernel path, in the same way:", func(c comparison, p path) string {
		return cellIf(c.runs[kernelName] != nil && p.role != limit, func() string { return c.overKernel(p).String() })
	})
	table("The proxy's CPU: cores, and time per gigabyte, round trip, datagram or connection:", func(c comparison, p path) string {
		cost, unit := c.cost()
		return cellIf(p.role != limit && p.role != shortcut, func() string { return fmt.Sprintf("%.2f, %.1f %s", c.median(p, cores), c.median(p, cost), unit) })
	})
	table("Latency at p99:", func(c comparison, p path) string {
		p99 := c.median(p, p99Micros)
		return cellIf(p99 > 0, func() string { return fmt.Sprintf("%.0f µs", p99) })
	})
	table("Datagrams lost. The one-way sender is not paced, and so may offer more than a path can take:", func(c comparison, p path) string {
		return cellIf(c.udp(), func() string { return fmt.Sprintf("%.2f%%", c.median(p, lossPercent)) })
	})
	b.reportFailures(comparisons)
	for _, c := range comparisons {
		b.judgeTraffic(c)
	}
}

func cellIf(applies bool, text func() string) string {
	if !applies {
		return ""
	}
	return text()
}

// tabulate has a column for each path, and a row for each load that fills a cell.
func (b *bench) tabulate(comparisons []comparison, cell func(comparison, path) string) [][]string {
	rows := [][]string{{"load"}}
	for _, p := range b.paths {
		rows[0] = append(rows[0], p.name)
	}
	for _, c := range comparisons {
		var cells []string
		for _, p := range b.paths {
			cells = append(cells, cellIf(c.runs[p.name] != nil, func() string { return cell(c, p) }))
		}
		if slices.Max(cells) != "" {
			rows = append(rows, append([]string{c.title}, cells...))
		}
	}
	return rows
}

func failures(runs []load.Result) (count int64, first string) {
	for _, run := range slices.Backward(runs) {
		if run.Failures > 0 {
			count, first = count+run.Failures, run.FirstFailure
		}
	}
	return count, first
}

func (b *bench) reportFailures(comparisons []comparison) {
	rows := [][]string{{"load", "path", "failed", "first error"}}
	for _, c := range comparisons {
		for _, p := range b.paths {
			if count, first := failures(c.runs[p.name]); count > 0 {
				rows = append(rows, []string{c.title, p.name, fmt.Sprint(count), first})
			}
		}
	}
	if len(rows) == 1 {
		b.report.paragraph("No connection failed.")
	}
	b.report.table("**Connections failed**, in all runs together:", rows)
}

func (b *bench) judgeTraffic(c comparison) {
	if redirect, ok := c.find(b.paths, func(p path) bool { return p.role == shortcut }); ok && c.runs[kernelName] != nil {
		failed, _ := failures(c.runs[redirect.name])
		over := c.overKernel(redirect)
		b.report.judge(c.title+": the redirect at least 0.9x the kernel path", fmt.Sprintf("%s, %d failed", over, failed), over.value >= 0.9 && failed == 0)
	}
	ours, ok := c.find(b.paths, func(p path) bool { return p.role == subject })
	if !ok {
		return
	}
	if over, best, ok := c.overBestPeer(ours, b.paths); ok {
		measured := fmt.Sprintf("%s %s", over, best)
		if math.Abs(over.value-1) < over.margin {
			measured += ", level within the margin"
		}
		failed, _ := failures(c.runs[ours.name])
		if failed > 0 {
			measured += fmt.Sprintf(", but %d connections failed", failed)
		}
		b.report.judge(c.title+": at least 0.9x the best peer", measured, over.value >= 0.9 && failed == 0)
	}
	if released, ok := c.find(b.paths, func(p path) bool { return p.role == lastRelease }); ok {
		over := ratioOf(c.values(ours, c.rate), c.values(released, c.rate))
		b.report.judge(c.title+": at least 0.9x the last release", over.String(), over.value >= 0.9)
	}
	alpha, ok := c.find(b.paths, func(p path) bool { return p.name == alphaName })
	if !ok {
		return
	}
	noWorse := func(target string, of func(load.Result) float64, unit string) {
		our, their := c.median(ours, of), c.median(alpha, of)
		b.report.judge(c.title+": "+target, fmt.Sprintf("%.1f against %.1f %s", our, their, unit), our <= their)
	}
	if c.kind == load.RoundTrips {
		noWorse("p99 no worse than the alpha's", p99Micros, "µs")
	}
	if c.workload == oneBulkStream {
		cost, unit := c.cost()
		noWorse("no more CPU per byte than the alpha", cost, unit)
	}
}

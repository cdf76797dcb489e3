package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/localhostproxy/localhostproxy/test/bench/load"
)

const (
	// churned is more connections than the kernel finds ports for quickly, which is 14,116.
	churned = 16000
	// neighbourRuns is few because each takes a new node.
	neighbourRuns = 3
	neighbourTime = time.Second
)

var oneShortClient = workload{"short1", "short connections, one at a time", load.Short, 1}

// neighbourRates are what one path carries, a second, with a bad neighbour.
type neighbourRates struct {
	alone, besideBulk []float64
	// Those before and after the churn.
	short, besideShort [2][]float64
}

func (b *bench) neighbours(ctx context.Context) error {
	rates := map[string]*neighbourRates{}
	for range neighbourRuns {
		for _, p := range b.paths {
			if p.daemon != nil || p.role == shortcut {
				continue
			}
			if rates[p.name] == nil {
				rates[p.name] = &neighbourRates{}
			}
			r, err := b.startRig(ctx, p, 0)
			if err != nil {
				return err
			}
			if err := errors.Join(rates[p.name].measure(ctx, r), r.close(ctx)); err != nil {
				return fmt.Errorf("path %s: %w", p, err)
			}
			progress("%-15s %.0f", p, *rates[p.name])
		}
	}
	b.reportNeighbours(rates)
	return nil
}

func (n *neighbourRates) measure(ctx context.Context, r *rig) (err error) {
	other := *r
	other.target = r.otherTarget()
	if err := r.addOtherService(ctx, r.server.Addr(), r.ping); err != nil {
		return fmt.Errorf("adding the other Service: %w", err)
	}
	defer func() { err = errors.Join(err, remove(ctx, r.cluster, r.otherName())) }()

	note := func(into *[]float64, r *rig, w workload) func() error {
		return func() error {
			result, err := r.measure(ctx, w, neighbourTime)
			if err == nil && result.Failures > 0 {
				err = fmt.Errorf("%d clients of load %s failed: %s", result.Failures, w, result.FirstFailure)
			}
			*into = append(*into, result.Rate)
			return err
		}
	}
	together := func(bad workload, badRates, otherRates *[]float64) error {
		var both errgroup.Group
		both.Go(note(badRates, r, bad))
		both.Go(note(otherRates, &other, oneRoundTrip))
		return both.Wait()
	}
	err = errors.Join(note(&n.alone, &other, oneRoundTrip)(), together(eightBulkStreams, new([]float64), &n.besideBulk),
		together(oneShortClient, &n.short[0], &n.besideShort[0]))
	for made := 0.0; made < churned && err == nil; {
		var rate []float64
		err = note(&rate, r, oneShortClient)()
		made += rate[0] * neighbourTime.Seconds()
	}
	return errors.Join(err, together(oneShortClient, &n.short[1], &n.besideShort[1]))
}

func (b *bench) reportNeighbours(rates map[string]*neighbourRates) {
	rows := [][]string{{"path", "round trips alone", "beside 8 downloads", "beside short connections, before and after", "short connections, before and after"}}
	for _, p := range b.paths {
		n := rates[p.name]
		if n == nil {
			continue
		}
		pair := func(rates [2][]float64) string { return fmt.Sprintf("%.0f, %.0f", median(rates[0]), median(rates[1])) }
		rows = append(rows, []string{p.name, fmt.Sprintf("%.0f", median(n.alone)), fmt.Sprintf("%.0f", median(n.besideBulk)), pair(n.besideShort), pair(n.short)})
		if p.role != subject {
			continue
		}
		judge := func(target string, got ratio, least float64) {
			b.report.judge(target, got.String(), got.value >= least)
		}
		if kernel := rates[kernelName]; kernel != nil {
			judge("round trips beside 8 downloads: a fifth of the kernel path's", ratioOf(n.besideBulk, kernel.besideBulk), 1.0/5)
		}
		if released := rates[releasedName]; released != nil {
			judge("round trips beside 8 downloads: 0.9x the last release", ratioOf(n.besideBulk, released.besideBulk), 0.9)
		}
		judge("round trips keep half their rate after another Service's churn", ratioOf(n.besideShort[1], n.besideShort[0]), 1.0/2)
		judge("short connections keep a third of their rate after their churn", ratioOf(n.short[1], n.short[0]), 1.0/3)
	}
	b.report.table(fmt.Sprintf("## Bad neighbours\n\nOne Service makes 64-byte round trips on one connection while another is busy. Between \"before\" and \"after\", "+
		"that one makes %d short connections to one pod, and its clients close first. Rates are a second, and medians of %d nodes.", churned, neighbourRuns), rows)
}

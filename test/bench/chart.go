package main

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
)

// The chart is a grid of panels, one for each load, in pixels.
const (
	chartColumns = 2
	chartHeading = 64
	panelWidth   = 420
	panelHeading = 26
	panelGap     = 18
	rowHeight    = 20
	longestBar   = 230
)

type chart struct {
	Width, Height int
	Method        string
	Panels        []panel
}

type panel struct {
	X, Y        int
	Title, Unit string
	Bars        []bar
}

type bar struct {
	Y                  int
	Name, Class, Value string
	// Length is the median's; Low and High are the quartiles'.
	Length, Low, High int
}

var barClasses = map[role]string{limit: "limit", subject: "ours", shortcut: "ours", peer: "peer", lastRelease: "peer", otherBuild: "peer"}

// barNames are the docs' words for the paths. Any other keeps its own name.
var barNames = map[string]string{kernelName: "kernel path", "ours": "relay", releasedName: "last release", alphaName: "Kubernetes' own", "haproxy": "HAProxy"}

func (b *bench) drawChart(comparisons []comparison) error {
	drawing := chart{
		Width: chartColumns*panelWidth + panelGap, Height: chartHeading,
		Method: fmt.Sprintf("Longer is better. Bars are medians of %d runs of %s; lines span the middle half. The kernel path has no proxy.", b.runs, b.duration),
	}
	// TCP first, so that the panels of a row are of one height.
	tcp := slices.DeleteFunc(slices.Clone(comparisons), comparison.udp)
	udp := slices.DeleteFunc(slices.Clone(comparisons), func(c comparison) bool { return !c.udp() })
	for _, group := range [][]comparison{tcp, udp} {
		for row := range slices.Chunk(group, chartColumns) {
			top := drawing.Height
			for column, c := range row {
				p := panel{X: panelGap + column*panelWidth, Y: top, Title: c.title, Unit: c.unit(), Bars: b.bars(c)}
				drawing.Panels = append(drawing.Panels, p)
				drawing.Height = top + panelHeading + len(p.Bars)*rowHeight + panelGap
			}
		}
	}
	return render(filepath.Join(b.output, "traffic.svg"), drawing)
}

func (b *bench) bars(c comparison) []bar {
	fastest := 0.0
	for _, runs := range c.runs {
		fastest = max(fastest, quantile(each(runs, c.rate), 0.75))
	}
	pixels := func(rate float64) int { return int(rate / fastest * longestBar) }
	var bars []bar
	for _, p := range b.paths {
		if rates := c.values(p, c.rate); rates != nil && fastest > 0 {
			bars = append(bars, bar{
				Y: panelHeading + len(bars)*rowHeight, Name: cmp.Or(barNames[p.name], p.name), Class: barClasses[p.role], Value: fmt.Sprintf("%.1f", median(rates)),
				Length: pixels(median(rates)), Low: pixels(quantile(rates, 0.25)), High: pixels(quantile(rates, 0.75)),
			})
		}
	}
	return bars
}

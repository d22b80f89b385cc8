package peers

import (
	"bytes"
	"fmt"
	"slices"
)

// chart draws a row of bars for each contender. Its own white background keeps it readable on a dark page.
func chart(contenders []contender, oneName, nameEach []result) []byte {
	const left, top, columnWidth, barWidth, rowHeight = 180, 98, 180, 120, 26
	rate := func(r result) float64 { return median(r.rates) }
	longest := func(r result) float64 { return milliseconds(slices.Max(r.calls)) }
	columns := []struct {
		workload, unit string
		results        []result
		figure         func(result) float64
	}{
		{"One name", "transactions a second", oneName, rate},
		{"One name", "longest call, ms", oneName, longest},
		{"A name each", "transactions a second", nameEach, rate},
	}

	var svg bytes.Buffer
	line := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	width, height := left+len(columns)*columnWidth, top+len(contenders)*rowHeight+10
	line(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`, width, height)
	line(`<rect width="%d" height="%d" fill="#fff"/>`, width, height)
	line(`<text x="16" y="26" font-weight="bold">One read and one write on PostgreSQL, under each lock</text>`)
	line(`<text x="16" y="44" fill="#555">%d workers on %d pools; every server is behind a %.0f ms link</text>`, pools*workersPerPool, pools, milliseconds(roundTrip))
	for i, c := range contenders {
		line(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, top+i*rowHeight+15, c.name)
	}
	for n, column := range columns {
		x := left + n*columnWidth
		line(`<text x="%d" y="%d">%s</text>`, x, top-26, column.workload)
		line(`<text x="%d" y="%d" fill="#555">%s</text>`, x, top-10, column.unit)
		var most float64
		for _, r := range column.results {
			most = max(most, column.figure(r))
		}
		for i, r := range column.results {
			y, figure, color := top+i*rowHeight, column.figure(r), "#9aa4af"
			if contenders[i].ours {
				color = "#1f6feb"
			}
			length := max(1, int(barWidth*figure/most))
			line(`<rect x="%d" y="%d" width="%d" height="20" fill="%s"/>`, x, y, length, color)
			line(`<text x="%d" y="%d">%.0f</text>`, x+length+6, y+15, figure)
		}
	}
	line(`</svg>`)
	return svg.Bytes()
}

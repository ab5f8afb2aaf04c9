package main

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// scenarioTables renders a Markdown table for each cloud.
func scenarioTables(results []*result, byOp bool) string {
	var out strings.Builder
	for _, onCloud := range groupBy(results, func(r *result) string { return r.cloud.name }) {
		rows := [][]string{{"Scenario", "Done by", "Calls", "Bytes", "Throttled", "Time", "Over the floor"}}
		var notes []string
		for _, runs := range groupBy(onCloud, func(r *result) string { return r.scenario.name }) {
			first := len(rows)
			for _, r := range runs {
				if r.absent == "" {
					rows = append(rows, r.rows(byOp)...)
				} else if note := absence(r); !slices.Contains(notes, note) {
					notes = append(notes, note)
				}
			}
			rows[first][0] = runs[0].scenario.name
		}
		fmt.Fprintf(&out, "### %s\n\n%s\n", onCloud[0].cloud.name, markdown(rows, 2))
		if len(notes) > 0 {
			fmt.Fprintf(&out, "%s\n\n", strings.Join(notes, "\n"))
		}
	}
	return out.String()
}

func absence(r *result) string {
	work := "writes"
	if r.scenario.verb == verify {
		work = "the verify"
	}
	return fmt.Sprintf("No %q for %s: %s.", r.name, work, r.absent)
}

// rows shows a result, under its floor if it is the client's.
func (r *result) rows(byOp bool) [][]string {
	if r.err != nil {
		return [][]string{{"", r.name, "failed", "", "", "", ""}}
	}
	var rows [][]string
	name, lag := r.name, ""
	if r.ours() {
		floor := "floor"
		if r.capped() {
			floor = fmt.Sprintf("floor, %d at once", r.cloud.writeCap)
		}
		rows = append(rows, []string{"", floor, count(r.floor.calls), "", "", seconds(r.floor.time), ""})
		name, lag = "**"+name+"**", fmt.Sprintf("%.1f%%", 100*r.lag())
	}
	rows = append(rows, []string{"", name, count(r.cost.calls), size(r.cost.bytes), count(r.cost.throttled), seconds(r.cost.time), lag})
	if byOp {
		for _, op := range slices.Sorted(maps.Keys(r.cost.byOp)) {
			rows = append(rows, []string{"", "- " + op, count(r.cost.byOp[op]), "", "", "", ""})
		}
	}
	return rows
}

// groupBy splits items into runs that have the same key.
func groupBy[T any](items []T, key func(T) string) [][]T {
	var groups [][]T
	for i, item := range items {
		if i == 0 || key(item) != key(items[i-1]) {
			groups = append(groups, nil)
		}
		groups[len(groups)-1] = append(groups[len(groups)-1], item)
	}
	return groups
}

// markdown pads a table so that it also reads well in a terminal. The columns
// after the first textColumns are aligned to the right.
func markdown(rows [][]string, textColumns int) string {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell))
		}
	}
	rule := make([]string, len(widths))
	for i, width := range widths {
		if rule[i] = strings.Repeat("-", width); i >= textColumns {
			rule[i] = rule[i][1:] + ":"
		} else {
			widths[i] = -width
		}
	}
	var out strings.Builder
	for _, row := range slices.Insert(slices.Clone(rows), 1, rule) {
		for i, cell := range row {
			fmt.Fprintf(&out, "| %*s ", widths[i], cell)
		}
		out.WriteString("|\n")
	}
	return out.String()
}

func count(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", count(n/1000), n%1000)
}

func size(bytes int64) string {
	switch {
	case bytes < 10_000:
		return fmt.Sprintf("%.1f kB", float64(bytes)/1e3)
	case bytes < 1_000_000:
		return fmt.Sprintf("%.0f kB", float64(bytes)/1e3)
	}
	return fmt.Sprintf("%.1f MB", float64(bytes)/1e6)
}

func seconds(d time.Duration) string {
	if d < 10*time.Second {
		return fmt.Sprintf("%.2f s", d.Seconds())
	}
	return fmt.Sprintf("%.1f s", d.Seconds())
}

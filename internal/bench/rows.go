package main

import (
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"
)

// suite is a group of rows that is shown together.
type suite string

const (
	// everydaySuite has the stories, and burstSuite the lone writes and bursts for which a
	// peer met the same operation times. These two are the published comparison.
	everydaySuite suite = "everyday"
	burstSuite    suite = "burst"
	// variedSuite has bursts at the usual, varying times; see peer.varied.
	variedSuite suite = "varied"
	// timesSuite is a lone attach with each profile, cold and warm.
	timesSuite suite = "times"
	// workersSuite completes the comparison of worker counts that variedSuite begins.
	workersSuite suite = "workers"
	bulkSuite    suite = "bulk"
)

var suites = []suite{everydaySuite, burstSuite, variedSuite, timesSuite, workersSuite, bulkSuite}

var (
	everydayWorkloads = []string{
		"rolling-restart", "pool-upgrade", "pool-upgrade rtt=300ms", "ci-jobs", "quiet-hour", "after-slow-spell",
		"zone-failover", "controller-restart", "database-restart", "slow-detaches", "passing-slow-spell",
	}
	// vsphereVaried stand in for recordings, of which that peer has none at varying times.
	vsphereVaried = []string{
		"lone attach cold", "lone attach warm", "lone detach warm", "move 1 w10", "4 attach gap=250ms w10",
		"25 attach gap=0s w10", "25 attach gap=200ms w100", "25 detach gap=0s w100", "scale-down mixed w100",
	}
	workersWorkloads = []string{"scale-down mixed w10", "scale-down mixed w100", "scale-down mixed w1000"}
	bulkWorkloads    = []string{"1000x5 verify bulk", "25 detach bulk", "scale-down bulk", "storm bulk"}
)

// figures are the means over a row's runs, with times in seconds. A burst's median is
// over the volumes of all its runs, and a story's is the mean of its runs', as the peers' are.
type figures struct {
	makespan, median, calls, writes, failedRPCs float64
	floorTime, floorCalls                       float64
}

// row is one workload on one cloud.
type row struct {
	cloud    *cloud
	suite    suite
	workload workload
	// peer is nil if none was recorded. It has no floors or writes.
	peer *figures

	figures
	byOp map[string]float64
	err  error
}

func (r *row) String() string { return r.cloud.id + ": " + r.workload.name }

// isCompared reports whether the row's ratios to its peer are exact enough to publish.
func (r *row) isCompared() bool { return r.peer != nil && r.suite != variedSuite }

// newRow looks up the peer's recording of a workload.
func newRow(c *cloud, s suite, name string) *row {
	r := &row{cloud: c, suite: s}
	r.workload, r.err = parseWorkload(name)
	if r.workload.hasFixedTimes() {
		r.workload.seeds = 1
	}
	if c.peer == nil {
		return r
	}
	for _, known := range slices.Concat(c.peer.bursts, c.peer.varied) {
		if known.workload == name {
			r.peer = &figures{makespan: known.makespan, median: known.median, calls: known.calls}
		}
	}
	for _, known := range c.peer.everyday {
		if known.workload == name {
			r.peer = &figures{makespan: known.makespan, median: known.median, calls: known.calls, failedRPCs: known.failedRPCs}
			r.workload.seeds = known.seeds
		}
	}
	return r
}

// plan lists a cloud's rows of one suite.
func plan(c *cloud, s suite) (rows []*row) {
	for _, name := range workloadsOf(c, s) {
		rows = append(rows, newRow(c, s, name))
	}
	// Only its attaches differ from the earlier version's.
	return where(rows, func(r *row) bool { return c != vsphereBatch || r.workload.verb == attach })
}

func workloadsOf(c *cloud, s suite) (names []string) {
	recorded := func(recordings []recording) []string {
		for _, r := range recordings {
			names = append(names, r.workload)
		}
		return names
	}
	switch {
	case s == bulkSuite:
		return bulkWorkloads
	case s == variedSuite && slices.Contains([]*cloud{vsphere, vsphereBatch, vspherePaths}, c):
		return vsphereVaried
	case c.peer == nil:
		return nil
	case s == everydaySuite:
		return everydayWorkloads
	case s == burstSuite:
		return recorded(c.peer.bursts)
	case s == variedSuite:
		return recorded(c.peer.varied)
	case s == workersSuite:
		varied := workloadsOf(c, variedSuite)
		return slices.DeleteFunc(slices.Clone(workersWorkloads), func(name string) bool { return slices.Contains(varied, name) })
	}
	for _, profile := range profiles {
		names = append(names, "lone attach times="+profile+" cold", "lone attach times="+profile)
	}
	return names
}

// runAll fills in the rows, with at most maxRuns runs each unless that is zero.
// Each run has a synctest bubble of its own.
func runAll(t *testing.T, rows []*row, maxRuns int) {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, r := range rows {
		if r.err != nil {
			continue
		}
		group.Go(func() error {
			runs := r.workload.runs()
			outcomes := make([]outcome, min(runs, cmp.Or(maxRuns, runs)))
			for run := 0; run < len(outcomes) && r.err == nil; run++ {
				passed := t.Run(fmt.Sprint(r, " run ", run), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) {
						outcomes[run], r.err = measure(t.Context(), r.cloud, r.workload, run, len(outcomes))
					})
				})
				if !passed && r.err == nil {
					r.err = fmt.Errorf("run %d failed", run)
				}
			}
			if r.err == nil {
				r.average(outcomes)
			}
			return nil
		})
	}
	_ = group.Wait() // Errors stay with their rows.
}

func (r *row) average(outcomes []outcome) {
	mean := func(of func(outcome) float64) (sum float64) {
		for _, o := range outcomes {
			sum += of(o)
		}
		return sum / float64(len(outcomes))
	}
	var waits []time.Duration
	r.byOp = map[string]float64{}
	for _, o := range outcomes {
		waits = append(waits, o.waits...)
		for op, calls := range o.byOp {
			r.byOp[op] += float64(calls) / float64(len(outcomes))
		}
	}
	r.figures = figures{
		makespan:   mean(func(o outcome) float64 { return o.makespan.Seconds() }),
		median:     median(waits),
		calls:      mean(func(o outcome) float64 { return float64(o.calls) }),
		writes:     mean(func(o outcome) float64 { return float64(o.writes) }),
		failedRPCs: mean(func(o outcome) float64 { return float64(o.failedRPCs) }),
		floorTime:  mean(func(o outcome) float64 { return o.floorTime.Seconds() }),
		floorCalls: mean(func(o outcome) float64 { return float64(o.floorCalls) }),
	}
	if r.workload.story != nil {
		r.median = mean(func(o outcome) float64 { return median(o.waits) })
	}
}

// median is in seconds, and zero if there are no waits.
func median(waits []time.Duration) float64 {
	if len(waits) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(waits))[(len(waits)-1)/2].Seconds()
}

// where returns the rows that keep accepts.
func where(rows []*row, keep func(*row) bool) []*row {
	return slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return !keep(r) })
}

func rowsOf(rows []*row, c *cloud, s suite) []*row {
	return where(rows, func(r *row) bool { return r.cloud == c && r.suite == s })
}

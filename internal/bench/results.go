package main

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"

	"golang.org/x/sync/errgroup"
)

// allowedLag is how far behind the floor's time a drain or a storm may finish.
const allowedLag = 0.10

// shortfalls are the runs that are known to miss allowedLag. The check names each
// of them every time, and fails if one falls further behind than its own limit.
var shortfalls = map[string]struct {
	limit float64
	why   string
}{
	"Azure, Storm, attachkit": {0.35, "the driver first pages through the disks, to refuse a shareable one that another VM holds"},
}

// result is one contender's run of one scenario on one cloud.
type result struct {
	cloud    cloud
	scenario scenario
	contender
	// absent says why the contender does not exist here. It is then not run.
	absent      string
	cost, floor cost
	err         error
}

func (r *result) String() string {
	return fmt.Sprintf("%s, %s, %s", r.cloud.name, r.scenario.name, r.name)
}

func (r *result) ours() bool { return r.baseline == "" }

// capped reports that the client ran under a cap of its own that held it back.
func (r *result) capped() bool {
	return r.ours() && !r.capLifted && r.scenario.verb != verify && 0 < r.cloud.writeCap && r.cloud.writeCap < r.scenario.nodes
}

// plan lists the runs for the clouds, in the order in which they are shown.
func plan(clouds []cloud, withBaselines bool) []*result {
	var results []*result
	for _, c := range clouds {
		for _, s := range scenarios {
			ours := &result{cloud: c, scenario: s, contender: contender{name: "attachkit"}}
			if ours.capped() {
				results = append(results, &result{cloud: c, scenario: s, contender: contender{name: "attachkit, cap lifted", capLifted: true}})
			}
			results = append(results, ours)
			for _, b := range baselines {
				if withBaselines {
					results = append(results, &result{cloud: c, scenario: s, contender: contender{name: string(b), baseline: b}, absent: c.lacks(b, s.verb)})
				}
			}
		}
	}
	return results
}

// runAll fills in the results, each from a synctest bubble of its own.
func runAll(t *testing.T, results []*result) {
	var runs errgroup.Group
	runs.SetLimit(runtime.GOMAXPROCS(0))
	for _, r := range results {
		if r.absent != "" {
			continue
		}
		runs.Go(func() error {
			t.Run(r.String(), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { r.cost, r.floor, r.err = measure(t.Context(), r.cloud, r.scenario, r.contender) })
			})
			return nil
		})
	}
	_ = runs.Wait()
}

// failure is why a result is no valid measurement, or nil. Whatever beats a floor
// shows that the floor is wrong.
func (r *result) failure() error {
	switch {
	case r.err != nil:
		return fmt.Errorf("%v: %w", r, r.err)
	case r.cost.calls < r.floor.calls || r.cost.time < r.floor.time:
		return fmt.Errorf("%v: %d calls in %v is under the floor of %d in %v", r, r.cost.calls, r.cost.time, r.floor.calls, r.floor.time)
	}
	return nil
}

// miss is the target that the client, with its default options, misses, or nil.
func (r *result) miss() error {
	allowedLag := max(allowedLag, shortfalls[r.String()].limit)
	switch {
	case !r.ours() || r.capLifted || r.err != nil:
	case r.scenario.verb == verify && r.cost.calls != r.floor.calls:
		return fmt.Errorf("%v: %d calls, want the floor of %d", r, r.cost.calls, r.floor.calls)
	case r.scenario.timed && r.lag() > allowedLag:
		return fmt.Errorf("%v: %v is %.1f%% over the floor of %v, want at most %.0f%%", r, r.cost.time, 100*r.lag(), r.floor.time, 100*allowedLag)
	}
	return nil
}

// summary is the last word on results that have no miss.
func summary(results []*result) string {
	var lines []string
	for _, r := range results {
		if known, ok := shortfalls[r.String()]; ok && r.lag() > allowedLag {
			lines = append(lines, fmt.Sprintf("NOT MET: %v is %.1f%% over the floor, against a target of %.0f%%: %s. The check fails above %.0f%%.",
				r, 100*r.lag(), 100*allowedLag, known.why, 100*known.limit))
		}
	}
	if len(lines) == 0 {
		return "Every target is met."
	}
	return strings.Join(append(lines, "Every other target is met."), "\n")
}

func (r *result) lag() float64 { return r.cost.time.Seconds()/r.floor.time.Seconds() - 1 }

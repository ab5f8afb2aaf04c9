package faults

import (
	"maps"
	"os"
	"slices"
	"strconv"
	"testing"
)

// maxPrinted is how many failing seeds are printed in full before a test stops.
const maxPrinted = 5

func setting(t *testing.T, name string, usual uint64) uint64 {
	t.Helper()
	text := os.Getenv(name)
	if text == "" {
		return usual
	}
	value, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		t.Fatalf("%s must be a whole number, not %q", name, text)
	}
	return value
}

// forSeeds runs the seeds that the environment names, or else a quick fixed set,
// and returns the sum of their counts.
func forSeeds(t *testing.T, quickRuns uint64, one func(seed uint64) *history) map[string]int {
	t.Helper()
	first, runs := setting(t, "ATTACHKIT_SEED", 1), setting(t, "ATTACHKIT_RUNS", quickRuns)
	totals := map[string]int{}
	for i := range runs {
		h := one(first + i)
		totals["runs"]++
		for what, count := range h.counts {
			totals[what] += count
		}
		if len(h.violations) == 0 {
			continue
		}
		t.Errorf("seed %d failed. To repeat it:\nATTACHKIT_SEED=%[1]d ATTACHKIT_RUNS=1 go test ./internal/faults -count=20 -run '^%s$'\n%v",
			first+i, t.Name(), h)
		if totals["failed runs"]++; totals["failed runs"] == maxPrinted {
			break
		}
	}
	for _, what := range slices.Sorted(maps.Keys(totals)) {
		t.Logf("%8d %s", totals[what], what)
	}
	return totals
}

func TestFaults(t *testing.T) {
	const enoughForEveryFault = 100
	for _, name := range slices.Sorted(maps.Keys(clouds)) {
		t.Run(name, func(t *testing.T) {
			quickRuns := uint64(8) // An SDK costs twenty times what the client does.
			if name == "memory" {
				quickRuns = enoughForEveryFault
			}
			totals := forSeeds(t, quickRuns, func(seed uint64) *history {
				return simulate(t, clouds[name], newScenario(seed), bug{})
			})
			if totals["runs"] < enoughForEveryFault {
				return
			}
			// A simulation that injects nothing, or gets nothing done, proves nothing.
			for _, what := range []string{
				"throttle", "server error", "lost reply", "late request", "slow request", "stuck operation", "caller gave up",
				"hook panic", "restart", "outside write", "node deleted", "runs with two clients",
				"writes succeeded", "writes unconfirmed", "writes failed", "read answers",
			} {
				if totals[what] == 0 {
					t.Errorf("%d runs had no %s", totals["runs"], what)
				}
			}
		})
	}
}

// TestFaultsThatWereFixed repeats seeds that once failed. A change to how a seed is
// drawn makes them ordinary seeds.
func TestFaultsThatWereFixed(t *testing.T) {
	for name, past := range map[string]struct {
		cloud string
		seed  uint64
	}{
		"a CNS detach is sent again on a stale read":        {"vsphere", 1120},
		"a vanished CNS attach reads as held elsewhere":     {"vsphere", 1404},
		"a resumed CNS attach is refused by its own work":   {"vsphere", 1490},
		"a former holder refuses an attach that worked":     {"vsphere", 1659},
		"a cancelled read's error is served from the cache": {"ebs", 1849},
		"a lost cure ends an attach that came unstuck":      {"ebs", 2462},
		"a stray attach lands on a stopped VM":              {"vsphere", 8378},
		"a later detach overtakes an attach to a name":      {"azuredisk", 164},
	} {
		t.Run(name, func(t *testing.T) {
			if h := simulate(t, clouds[past.cloud], newScenario(past.seed), bug{}); len(h.violations) > 0 {
				t.Errorf("seed %d failed:\n%v", past.seed, h)
			}
		})
	}
}

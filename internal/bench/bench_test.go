package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestEveryContenderDoesItsJobAndNoneBeatsTheFloor(t *testing.T) {
	results := plan(clouds, true)
	for _, r := range results {
		r.scenario.nodes, r.scenario.perNode = min(r.scenario.nodes, 2), min(r.scenario.perNode, 2)
	}
	runAll(t, results)
	for _, r := range results {
		if wantError(t, r.failure(), ""); r.absent == "" && r.cost.calls == 0 {
			t.Errorf("%v made no call", r)
		}
	}
}

func TestCapsAreTheProvidersDefaults(t *testing.T) {
	for _, c := range clouds {
		synctest.Test(t, func(t *testing.T) {
			w := c.open(scenario{})
			defer w.Close()
			driver, err := w.driver()
			if err != nil {
				t.Fatal(err)
			}
			if got := driver.Info().Caps.PerGroup; c.writeCap > 0 && got != c.writeCap {
				t.Errorf("%s: the floor assumes a cap of %d, and the driver has %d", c.name, c.writeCap, got)
			}
		})
	}
}

func TestWorkLeftUndoneIsNoticed(t *testing.T) {
	for _, v := range []verb{attach, detach} {
		w := ebsCloud.open(scenario{})
		j, _, err := populate(w, scenario{verb: v, nodes: 1, perNode: 1})
		wantError(t, err, "")
		wantError(t, checkTruth(w, j), "reported done")
		w.Close()
	}
}

func TestFloorsOfTheQuotas(t *testing.T) {
	storm := job{scenario: scenario{verb: attach, nodes: 100, perNode: 10, storm: true}}
	// 750 writes fit in the first minute, and the rest arrive 30 s in.
	if got := (gceWorld{}).floor(storm, 0); got.time != 40050*time.Millisecond || got.calls != 1003 {
		t.Errorf("GCE: %+v", got)
	}
	// Without the neighbour, only the 500 concurrent operations bind.
	storm.storm = false
	if got := (gceWorld{}).floor(storm, 0); got.time != 20100*time.Millisecond {
		t.Errorf("GCE, alone: %+v", got)
	}
	// 950 writes wait for a token each, and the quickest operation goes last.
	for n := range 1000 {
		storm.work = append(storm.work, volumes.Query{Volumes: []volumes.VolumeID{volumes.VolumeID(fmt.Sprint(n))}})
	}
	if got := (ebsWorld{}).floor(storm, 0); got.time.Round(100*time.Millisecond) != 191100*time.Millisecond {
		t.Errorf("AWS: %+v", got)
	}
}

func TestMissedTargets(t *testing.T) {
	floor := cost{calls: 3, time: 100 * time.Second}
	verifying, draining, storm := scenarios[0], scenarios[2], scenarios[4]
	for _, tc := range []struct {
		cloud         cloud
		scenario      scenario
		calls         int
		seconds       time.Duration
		failure, miss string
	}{
		{gceCloud, verifying, 3, 100, "", ""},
		{gceCloud, verifying, 4, 100, "", "want the floor of 3"},
		{gceCloud, draining, 9, 109, "", ""},
		{gceCloud, draining, 9, 111, "", "11.0% over the floor"},
		{gceCloud, draining, 9, 99, "under the floor", ""},
		{gceCloud, storm, 9, 120, "", "at most 10%"},
		{azureCloud, storm, 9, 136, "", "at most 35%"},
	} {
		r := &result{
			cloud: tc.cloud, scenario: tc.scenario, contender: contender{name: "attachkit"},
			cost: cost{calls: tc.calls, time: tc.seconds * time.Second}, floor: floor,
		}
		wantError(t, r.failure(), tc.failure)
		wantError(t, r.miss(), tc.miss)
	}
	short := &result{cloud: azureCloud, scenario: storm, contender: contender{name: "attachkit"}, cost: cost{time: 120 * time.Second}, floor: floor}
	if got := summary([]*result{short}); short.miss() != nil || !strings.HasPrefix(got, "NOT MET: Azure, Storm") {
		t.Errorf("a known shortfall: %v, %q", short.miss(), got)
	}
}

func TestEveryTargetTestMustPass(t *testing.T) {
	event := func(action, output string) string {
		return fmt.Sprintf(`{"Action":%q,"Package":%q,"Test":"TestTargetX","Output":%q}`, action, module+"a", output)
	}
	ran := event("run", "") + event("output", "=== RUN TestTargetX\n") + event("output", "    a_test.go:7: 3 calls\n")
	for events, want := range map[string]string{
		ran + event("pass", ""): "",
		ran + event("fail", ""): "TestTargetX: fail: 3 calls",
		ran + event("skip", ""): "TestTargetX: skip",
		ran:                     "did not finish",
		`{"Action":"pass"}`:     "a ran no test",
		`{"Action":"build-output","Output":"a.go: x"}`: "a.go: x",
		"not JSON": "reading the output",
	} {
		targets, err := readTargets(strings.NewReader(events), []string{"a"})
		if wantError(t, err, want); want == "" && !strings.Contains(targetTables(targets), "| X |  | 3 calls |") {
			t.Errorf("got the table %q", targetTables(targets))
		}
	}
}

func TestNoPackageWithTargetsIsLeftOut(t *testing.T) {
	root := os.DirFS("../..")
	err := fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(root, name)
		if strings.Contains(string(source), "\nfunc TestTarget") && !slices.Contains(targetPackages, path.Dir(name)) {
			t.Errorf("%s has a target that the check does not run", name)
		}
		return err
	})
	wantError(t, err, "")
}

func TestBadArguments(t *testing.T) {
	for args, want := range map[string]string{
		"-check -cloud AWS":       "",
		"-cloud mars":             `no cloud is called "mars"`,
		"-update docs -cloud aws": "needs every cloud",
		"check":                   "unexpected argument",
	} {
		_, err := parseFlags(strings.Fields(args), io.Discard)
		wantError(t, err, want)
	}
}

func TestUpdateRewritesOnlyTheGeneratedSections(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "performance.md")
	section := func(name, content string) string {
		return fmt.Sprintf("kept <!-- begin generated %s -->%s<!-- end generated %[1]s -->", name, content)
	}
	wantError(t, os.WriteFile(path, []byte(section("scenarios", "old")), 0o600), "")
	wantError(t, updateDocs(dir, nil, nil), "begin generated targets")

	err := os.WriteFile(path, []byte(section("scenarios", "old")+section("targets", "old")), 0o600)
	wantError(t, errors.Join(err, updateDocs(dir, nil, nil)), "")
	if page, _ := os.ReadFile(path); string(page) != section("scenarios", "\n\n")+section("targets", "\n\n") {
		t.Errorf("got %q", page)
	}
}

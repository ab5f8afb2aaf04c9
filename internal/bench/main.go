// Bench runs five scenarios on each cloud's simulator, in virtual time, and prints
// what they cost the client beside the floor and beside the cloud's SDK alone.
// docs/performance.md defines the scenarios, the floors and the baselines.
//
// Usage, from anywhere in the module:
//
//	go run ./internal/bench [-check] [-update docs] [-cloud name] [-baselines=false] [-ops]
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
)

type config struct {
	check, baselines, ops bool
	docs                  string
	clouds                []cloud
}

func main() {
	cfg, err := parseFlags(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(2)
	}
	// synctest needs a *testing.T. The arguments are not the test framework's to parse.
	os.Args = os.Args[:1]
	matchAll := func(string, string) (bool, error) { return true, nil }
	testing.Main(matchAll, []testing.InternalTest{{Name: "bench", F: func(t *testing.T) {
		if err := run(t, cfg, os.Stdout); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		if !t.Failed() {
			os.Exit(0)
		}
	}}}, nil, nil)
}

func parseFlags(args []string, usage io.Writer) (config, error) {
	cfg := config{clouds: clouds}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(usage)
	flags.BoolVar(&cfg.check, "check", false, "also run the packages' target tests, and fail if any target is missed")
	flags.StringVar(&cfg.docs, "update", "", "as -check, and rewrite the tables and the chart in this `directory`")
	flags.BoolVar(&cfg.baselines, "baselines", true, "run the baselines")
	flags.BoolVar(&cfg.ops, "ops", false, "split the calls by operation")
	only := flags.String("cloud", "", "run the scenarios on one cloud: vsphere, aws, azure or gce")
	if err := flags.Parse(args); err != nil {
		return cfg, err
	}
	if *only != "" {
		cfg.clouds = slices.DeleteFunc(slices.Clone(clouds), func(c cloud) bool { return !strings.EqualFold(c.name, *only) })
	}
	cfg.check = cfg.check || cfg.docs != ""
	switch {
	case flags.NArg() > 0:
		return cfg, fmt.Errorf("unexpected argument %q", flags.Arg(0))
	case len(cfg.clouds) == 0:
		return cfg, fmt.Errorf("no cloud is called %q; want vsphere, aws, azure or gce", *only)
	case cfg.docs != "" && (*only != "" || !cfg.baselines):
		return cfg, errors.New("-update needs every cloud and the baselines")
	}
	return cfg, nil
}

func run(t *testing.T, cfg config, out io.Writer) error {
	var targets []*target
	var targetsErr error
	var tests sync.WaitGroup
	if cfg.check {
		tests.Go(func() { targets, targetsErr = runTargets(t.Context(), targetPackages) })
	}
	results := plan(cfg.clouds, cfg.baselines)
	runAll(t, results)
	fmt.Fprint(out, scenarioTables(results, cfg.ops))
	tests.Wait()
	fmt.Fprint(out, targetTables(targets))

	var failures, misses []error
	for _, r := range results {
		failures, misses = append(failures, r.failure()), append(misses, r.miss())
	}
	if err := errors.Join(failures...); err != nil || !cfg.check {
		return errors.Join(err, targetsErr)
	}
	if cfg.docs != "" {
		misses = append(misses, updateDocs(cfg.docs, results, targets))
	}
	if err := errors.Join(append(misses, targetsErr)...); err != nil {
		return err
	}
	fmt.Fprintln(out, summary(results))
	return nil
}

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

const module = "github.com/attachkit/attachkit/"

// targetPackages hold call-count and virtual-time targets, as tests named
// TestTarget... that log what they measure.
var targetPackages = []string{
	"providers/vsphere", "providers/ebs", "providers/azuredisk", "providers/gcepd",
	"backoff/retryqueue", "backoff", "batching", "volumes", "volumes/csicontroller", "volumes/kube",
}

// target is one such test or subtest.
type target struct {
	pkg, name string
	logs      []string
	verdict   string // pass, fail or skip; empty if it never ended
}

// runTargets runs the packages' target tests. The error names each one that did
// not pass, and each package that has none.
func runTargets(ctx context.Context, packages []string) ([]*target, error) {
	args := []string{"test", "-json", "-count=1", "-vet=off", "-run=^TestTarget"}
	for _, pkg := range packages {
		args = append(args, module+pkg)
	}
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, "go", args...)
	command.Stderr = &stderr
	events, runErr := command.Output()
	if runErr != nil {
		runErr = fmt.Errorf("go test: %w\n%s", runErr, stderr.Bytes())
	}
	targets, err := readTargets(bytes.NewReader(events), packages)
	return targets, errors.Join(err, runErr)
}

var logLine = regexp.MustCompile(`^\s+\w+\.go:\d+: (.*)`)

// readTargets reads the output of go test -json.
func readTargets(events io.Reader, packages []string) ([]*target, error) {
	var targets []*target
	var errs []error
	byName := map[[2]string]*target{}
	for decoder := json.NewDecoder(events); decoder.More(); {
		var event struct{ Action, Package, Test, Output string }
		if err := decoder.Decode(&event); err != nil {
			return nil, fmt.Errorf("reading the output of go test: %w", err)
		}
		key := [2]string{strings.TrimPrefix(event.Package, module), event.Test}
		switch t := byName[key]; {
		case event.Action == "build-output":
			errs = append(errs, errors.New(strings.TrimSpace(event.Output)))
		case event.Test == "":
		case t == nil:
			byName[key] = &target{pkg: key[0], name: key[1]}
			targets = append(targets, byName[key])
		case event.Action == "pass", event.Action == "fail", event.Action == "skip":
			t.verdict = event.Action
		default:
			if line := logLine.FindStringSubmatch(event.Output); line != nil {
				t.logs = append(t.logs, line[1])
			}
		}
	}
	// Subtests that are made from a map come in any order.
	slices.SortFunc(targets, func(a, b *target) int {
		return cmp.Or(slices.Index(packages, a.pkg)-slices.Index(packages, b.pkg), strings.Compare(a.name, b.name))
	})
	for _, t := range targets {
		if t.verdict != "pass" {
			errs = append(errs, fmt.Errorf("%s: %s: %s: %s", t.pkg, t.name, cmp.Or(t.verdict, "did not finish"), strings.Join(t.logs, "; ")))
		}
	}
	for _, pkg := range packages {
		if !slices.ContainsFunc(targets, func(t *target) bool { return t.pkg == pkg }) {
			errs = append(errs, fmt.Errorf("%s ran no test named TestTarget", pkg))
		}
	}
	return targets, errors.Join(errs...)
}

// targetTables renders what the tests logged, as a Markdown table for each package.
// Subtests that logged the same share a row.
func targetTables(targets []*target) string {
	var out strings.Builder
	for _, inPackage := range groupBy(targets, func(t *target) string { return t.pkg }) {
		fmt.Fprintf(&out, "| `%s` | Case | Measured |\n|---|---|---|\n", inPackage[0].pkg)
		for _, test := range groupBy(inPackage, func(t *target) string { return strings.Split(t.name, "/")[0] }) {
			title := strings.TrimPrefix(test[0].name, "TestTarget")
			if len(test) > 1 && len(test[0].logs) == 0 {
				test = test[1:]
			}
			var figures []string
			cases := map[string][]string{}
			for _, t := range test {
				figure := t.figure()
				if cases[figure] == nil {
					figures = append(figures, figure)
				}
				_, name, _ := strings.Cut(t.name, "/")
				cases[figure] = append(cases[figure], strings.ReplaceAll(name, "_", " "))
			}
			for _, figure := range figures {
				fmt.Fprintf(&out, "| %s | %s | %s |\n", title, strings.Join(cases[figure], "; "), figure)
				title = ""
			}
		}
		out.WriteString("\n")
	}
	return out.String()
}

var pastMilliseconds = regexp.MustCompile(`(\.\d{3})\d+s\b`)

func (t *target) figure() string {
	return cmp.Or(pastMilliseconds.ReplaceAllString(strings.Join(t.logs, "<br>"), "${1}s"), t.verdict)
}

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// updateDocs rewrites the chart, and the generated parts of the page.
func updateDocs(dir string, results []*result, targets []*target) error {
	path := filepath.Join(dir, "performance.md")
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	page, scenariosErr := replaceSection(string(old), "scenarios", scenarioTables(results, false))
	page, targetsErr := replaceSection(page, "targets", targetTables(targets))
	if err := errors.Join(scenariosErr, targetsErr); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return errors.Join(
		os.WriteFile(path, []byte(page), 0o644),
		os.WriteFile(filepath.Join(dir, "performance.svg"), []byte(chart(results)), 0o644),
	)
}

func replaceSection(page, name, content string) (string, error) {
	begin, end := "<!-- begin generated "+name+" -->", "<!-- end generated "+name+" -->"
	before, rest, begun := strings.Cut(page, begin)
	_, after, ended := strings.Cut(rest, end)
	if !begun || !ended {
		return page, fmt.Errorf("want %s and then %s", begin, end)
	}
	return before + begin + "\n\n" + content + end + after, nil
}

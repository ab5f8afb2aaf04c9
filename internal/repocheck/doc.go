// Package repocheck holds the tests that keep the repository's own promises:
// which package may import which, and that the docs' code and links are real.
package repocheck

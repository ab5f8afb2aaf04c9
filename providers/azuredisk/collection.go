package azuredisk

import (
	"context"
	"math"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
)

const (
	// fewReads is the most items that are read one by one as a matter of course.
	// Those reads have the larger budget, and nobody else depends on it.
	fewReads = 3
	// listMemory is how long a list's length, or its denial, is remembered.
	listMemory = 10 * time.Minute
)

// collection is resources that can be read with one list or one by one.
type collection[K ~string, T any] struct {
	id      string
	request request
	// list is nil if the items must be read one by one.
	list pager[T]
	key  func(T) K
	// get gives the direct answer, which alone can say that an item does not exist.
	get func(context.Context, K) (T, error)
	// spareGets prefers the list, even for few items.
	spareGets bool
	// mayBeDenied is for a list that needs wider rights than get does.
	mayBeDenied bool
}

// fetch reads the items with distinct keys in the cheaper way. Those that a list
// lacks are looked up directly, unless it failed: they then have its error.
func fetch[K ~string, T any](ctx context.Context, s session, c collection[K, T], keys []K) map[K]batching.Result[T] {
	results := make(map[K]batching.Result[T], len(keys))
	var listErr error
	pages, _ := s.listPages.get(c.id)
	preferList := len(keys) > max(fewReads, pages) || c.spareGets && pages <= fewReads
	if c.list != nil && preferList && !s.short(c.request) {
		listErr = scan(ctx, s, c, keys, results)
	}
	var rest []K
	for _, key := range keys {
		if _, seen := results[key]; !seen && listErr != nil {
			results[key] = batching.Result[T]{Err: listErr}
		} else if !seen {
			rest = append(rest, key)
		}
	}
	for _, got := range each(ctx, rest, c.get) {
		results[got.Items[0]] = batching.Result[T]{Value: got.Value, Err: got.Err}
	}
	return results
}

// scan pages until it has seen every key, has cost as much as reading them one by
// one would, or has run the list's budget short.
func scan[K ~string, T any](ctx context.Context, s session, c collection[K, T], keys []K, results map[K]batching.Result[T]) error {
	wanted := make(map[K]bool, len(keys))
	for _, key := range keys {
		wanted[key] = true
	}
	pages := 0
	err := c.list(ctx, func(items []T) bool {
		for _, item := range items {
			if key := c.key(item); wanted[key] {
				results[key] = batching.Result[T]{Value: item}
			}
		}
		pages++
		return len(results) < len(keys) && pages < max(len(keys), fewReads) && !s.short(c.request)
	})
	switch {
	case c.mayBeDenied && backoff.ClassOf(err) == backoff.Blocked && asAzure(err).status != 0:
		s.listPages.put(c.id, math.MaxInt, listMemory)
	case absent(err):
	case err != nil:
		return err
	default:
		s.listPages.put(c.id, pages, listMemory)
	}
	return nil
}

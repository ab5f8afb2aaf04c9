// Package batching turns many small requests into few large calls, and keeps
// one bad item from failing the rest.
//
// [Chunks] splits one large request. A [Coalescer] merges the requests of
// concurrent callers. [Pages] follows a paged reply to its end.
package batching

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	"golang.org/x/sync/errgroup"
)

// Chunk is the outcome of one call made by [Chunks].
type Chunk[T, R any] struct {
	_ struct{}
	// Items is the part of the input that the call was given.
	Items []T
	Value R
	Err   error
}

// Chunks calls fn on consecutive parts of items, each of at most size items and
// at most limit at a time, and returns their outcomes in input order. A size or
// limit below one means no bound.
//
// A failed call does not stop the others, and a panic becomes its chunk's
// [PanicError]. Once ctx ends, the chunks not yet started get its error. Chunks
// returns when every call has.
func Chunks[T, R any](ctx context.Context, items []T, size, limit int, fn func(context.Context, []T) (R, error)) []Chunk[T, R] {
	if len(items) == 0 {
		return nil
	}
	if size < 1 {
		size = len(items)
	}
	var chunks []Chunk[T, R]
	for part := range slices.Chunk(items, size) {
		chunks = append(chunks, Chunk[T, R]{Items: part})
	}
	run := func(chunk *Chunk[T, R]) {
		if chunk.Err = ctx.Err(); chunk.Err == nil {
			defer recoverInto(&chunk.Err)
			chunk.Value, chunk.Err = fn(ctx, chunk.Items)
		}
	}
	if len(chunks) == 1 {
		run(&chunks[0])
		return chunks
	}
	var group errgroup.Group
	if limit > 0 {
		group.SetLimit(limit)
	}
	for i := range chunks {
		group.Go(func() error {
			run(&chunks[i])
			return nil
		})
	}
	_ = group.Wait() // Errors stay with their chunks.
	return chunks
}

// PanicError is a panic in a function that this package called.
type PanicError struct {
	_ struct{}
	// Cause is the value passed to panic, as an error.
	Cause error
	// Stack is the panicking goroutine's stack.
	Stack []byte
}

// Error leaves out the stack.
func (e *PanicError) Error() string { return "panic: " + e.Cause.Error() }

// Unwrap returns the cause.
func (e *PanicError) Unwrap() error { return e.Cause }

// recoverInto must be deferred directly.
func recoverInto(err *error) {
	switch value := recover().(type) {
	case nil:
	case error:
		*err = &PanicError{Cause: value, Stack: debug.Stack()}
	default:
		*err = &PanicError{Cause: errors.New(fmt.Sprint(value)), Stack: debug.Stack()}
	}
}

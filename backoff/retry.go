package backoff

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Retry calls fn until it succeeds, waiting between calls as policy says. Each
// class counts its own failures.
//
// A [Permanent] error is returned at once. Otherwise only ctx limits the
// attempts: when it ends, or the next wait would outlast its deadline, Retry
// returns an error that wraps both fn's last error and the context's.
func Retry(ctx context.Context, policy Policy, fn func(context.Context) error) error {
	if fn == nil {
		return errors.New("backoff: Retry needs a function to call")
	}
	if err := policy.Validate(); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	failures := map[Class]int{}
	for {
		err := fn(ctx)
		class := ClassOf(err)
		if err == nil || class == Permanent {
			return err
		}
		failures[class]++
		if stop := sleepWithinDeadline(ctx, policy.Delay(err, failures[class])); stop != nil {
			return fmt.Errorf("%w (no time left to retry: %w)", err, stop)
		}
	}
}

// sleepWithinDeadline is Sleep, but gives up at once on a wait it cannot finish.
func sleepWithinDeadline(ctx context.Context, d time.Duration) error {
	if deadline, ok := ctx.Deadline(); ok && ctx.Err() == nil && d >= time.Until(deadline) {
		return context.DeadlineExceeded
	}
	return Sleep(ctx, d)
}

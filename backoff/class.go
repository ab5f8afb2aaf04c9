// Package backoff decides when to try again.
//
// An error carries its own retry meaning through any wrapping: a [Class], set
// with [Mark], and a server's Retry-After, set with [After]. A [Policy] turns a
// class and a failure count into a delay, [Retry] applies one to a function,
// and a [Limiter] paces everyone who shares a quota.
package backoff

import "time"

// Class says when an error is worth retrying. It is usable as a metric label;
// the empty class means unclassified.
type Class string

const (
	// Transient is a fault that clears by itself: a timeout, a reset, a 5xx.
	Transient Class = "transient"
	// Throttled means that the server asked for fewer calls.
	Throttled Class = "throttled"
	// Conflict means that other work on the same object is in the way.
	Conflict Class = "conflict"
	// Blocked needs an outside change: a permission, a quota, a free slot.
	Blocked Class = "blocked"
	// Permanent will fail again until the request itself changes.
	Permanent Class = "permanent"
)

type classError struct {
	error
	class Class
}

func (e *classError) Unwrap() error { return e.error }

type afterError struct {
	error
	delay time.Duration
}

func (e *afterError) Unwrap() error { return e.error }

// Mark gives err a class, overriding any that it had. The text and the wrapped
// errors are unchanged. Mark returns err itself if err is nil or c is empty.
func Mark(err error, c Class) error {
	if err == nil || c == "" {
		return err
	}
	return &classError{err, c}
}

// After records a server's Retry-After on err, overriding any that it had. A
// negative delay counts as zero. After returns nil if err is nil.
func After(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	return &afterError{err, max(d, 0)}
}

// ClassOf returns the outermost class in err's chain. Among joined errors,
// Throttled wins, and then the class that retries soonest, so that one
// permanent failure does not park the retryable ones beside it.
func ClassOf(err error) Class {
	for err != nil {
		switch e := err.(type) { //nolint:errorlint // This loop is the unwrapping.
		case *classError:
			return e.class
		case interface{ Unwrap() error }:
			err = e.Unwrap()
		case interface{ Unwrap() []error }:
			var best Class
			for _, joined := range e.Unwrap() {
				if c := ClassOf(joined); c.urgency() > best.urgency() {
					best = c
				}
			}
			return best
		default:
			return ""
		}
	}
	return ""
}

func (c Class) urgency() int {
	switch c {
	case Throttled:
		return 6
	case Conflict:
		return 5
	case Transient:
		return 4
	case Blocked:
		return 2
	case Permanent:
		return 1
	case "":
		return 0
	default:
		return 3
	}
}

// RetryAfter returns the outermost delay recorded with [After] in err's chain.
// Among joined errors the longest wins.
func RetryAfter(err error) (time.Duration, bool) {
	for err != nil {
		switch e := err.(type) { //nolint:errorlint // This loop is the unwrapping.
		case *afterError:
			return e.delay, true
		case interface{ Unwrap() error }:
			err = e.Unwrap()
		case interface{ Unwrap() []error }:
			var longest time.Duration
			var found bool
			for _, joined := range e.Unwrap() {
				if d, ok := RetryAfter(joined); ok {
					longest, found = max(longest, d), true
				}
			}
			return longest, found
		default:
			return 0, false
		}
	}
	return 0, false
}

package backoff_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

type curves = map[backoff.Class]backoff.Curve

func TestDelay(t *testing.T) {
	const s = time.Second
	for name, tc := range map[string]struct {
		policy backoff.Policy
		err    error
		want   string // After failures 1, 2, 3 and a million.
	}{
		"unclassified":         {backoff.Policy{}, errBoom, "1s 2s 4s 5m0s"},
		"transient":            {backoff.Policy{}, marked(backoff.Transient), "1s 2s 4s 5m0s"},
		"conflict":             {backoff.Policy{}, marked(backoff.Conflict), "250ms 500ms 1s 1m0s"},
		"throttled":            {backoff.Policy{}, errThrottled, "2s 4s 8s 5m0s"},
		"blocked":              {backoff.Policy{}, marked(backoff.Blocked), "30s 1m0s 2m0s 10m0s"},
		"permanent":            {backoff.Policy{}, marked(backoff.Permanent), "10m0s 20m0s 40m0s 1h0m0s"},
		"Retry-After":          {backoff.Policy{}, backoff.After(errThrottled, 5*s), "5s 5s 8s 5m0s"},
		"Retry-After over Max": {backoff.Policy{}, backoff.After(errThrottled, time.Hour), "1h0m0s 1h0m0s 1h0m0s 1h0m0s"},
		"Default replaces all": {backoff.Policy{Default: backoff.Curve{Initial: s, Max: 3 * s}}, marked(backoff.Permanent), "1s 2s 3s 3s"},
		"only a small Max":     {backoff.Policy{Default: backoff.Curve{Max: s / 2}}, errBoom, "500ms 500ms 500ms 500ms"},
		"only a large Initial": {backoff.Policy{Default: backoff.Curve{Initial: time.Hour}}, errBoom, "1h0m0s 1h0m0s 1h0m0s 1h0m0s"},
		"factor":               {backoff.Policy{Default: backoff.Curve{Factor: 3}}, marked(backoff.Blocked), "30s 1m30s 4m30s 10m0s"},
		"not validated":        {backoff.Policy{Default: backoff.Curve{Initial: -s, Factor: 0.1}}, errBoom, "1s 2s 4s 5m0s"},
		"ByClass inherits": {
			backoff.Policy{Default: backoff.Curve{Max: 9 * s}, ByClass: curves{"mine": {Initial: 3 * s}}}, marked("mine"), "3s 6s 9s 9s",
		},
	} {
		tc.policy.Default.Jitter = backoff.NoJitter
		delay := func(n int) time.Duration { return tc.policy.Delay(tc.err, n) }
		if got := fmt.Sprint(delay(1), delay(2), delay(3), delay(1e6)); got != tc.want {
			t.Errorf("%s: got %s, want %s", name, got, tc.want)
		}
	}
}

func TestJitterOnlyLengthens(t *testing.T) {
	for base, err := range map[time.Duration]error{5 * time.Minute: errBoom, time.Hour: backoff.After(errBoom, time.Hour)} {
		var delays []time.Duration
		for range 1000 {
			delays = append(delays, backoff.Policy{}.Delay(err, 100))
		}
		if low, high := slices.Min(delays), slices.Max(delays); low < base || high > base+base/10 || high-low < base/20 {
			t.Errorf("delays of %v range from %v to %v", base, low, high)
		}
	}
	if got := (backoff.Policy{}).Delay(backoff.After(errBoom, math.MaxInt64), 1); got != math.MaxInt64 {
		t.Errorf("the longest Retry-After became %v", got)
	}
}

func TestPolicyValidate(t *testing.T) {
	for want, curve := range map[string]backoff.Curve{
		"initial delay -1ns is negative": {Initial: -1},
		"maximum delay -1ns is negative": {Max: -1},
		"2ns is above the maximum 1ns":   {Initial: 2, Max: 1},
		"factor 0.5":                     {Factor: 0.5},
		"factor NaN":                     {Factor: math.NaN()},
		"jitter 2":                       {Jitter: 2},
		"jitter -0.5":                    {Jitter: -0.5},
	} {
		for where, policy := range map[string]backoff.Policy{"default": {Default: curve}, `"mine"`: {ByClass: curves{"mine": curve}}} {
			if got := fmt.Sprint(policy.Validate()); !strings.Contains(got, want) || !strings.Contains(got, where) {
				t.Errorf("got %q, want %q in %s", got, want, where)
			}
		}
	}
}

func TestRetry(t *testing.T) {
	conflict := marked(backoff.Conflict)
	for name, tc := range map[string]struct {
		results     []error
		timeout     time.Duration
		cancelAfter time.Duration
		took        time.Duration
		wraps       []error
	}{
		"classes count apart": {results: []error{errBoom, conflict, errBoom, conflict, nil}, took: 3750 * time.Millisecond},
		"Retry-After":         {results: []error{backoff.After(errThrottled, time.Minute), nil}, took: time.Minute},
		"permanent":           {results: []error{marked(backoff.Permanent)}, wraps: []error{errBoom}},
		"wait outlasts the deadline": {
			results: []error{errBoom, backoff.After(errThrottled, time.Minute)}, timeout: 30 * time.Second,
			took: time.Second, wraps: []error{errThrottled, context.DeadlineExceeded},
		},
		"cancelled": {results: []error{errBoom}, cancelAfter: 7, took: 7, wraps: []error{errBoom, context.Canceled}},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			if tc.timeout > 0 {
				ctx, cancel = context.WithTimeout(ctx, tc.timeout)
			}
			defer cancel()
			if tc.cancelAfter > 0 {
				time.AfterFunc(tc.cancelAfter, cancel)
			}
			start, calls := time.Now(), 0
			err := backoff.Retry(ctx, backoff.Policy{Default: backoff.Curve{Jitter: backoff.NoJitter}}, func(context.Context) error {
				calls++
				return tc.results[calls-1]
			})
			if calls != len(tc.results) || time.Since(start) != tc.took || backoff.ClassOf(err) != backoff.ClassOf(tc.results[calls-1]) ||
				(err == nil) != (tc.wraps == nil) || slices.ContainsFunc(tc.wraps, func(e error) bool { return !errors.Is(err, e) }) {
				t.Errorf("%s: %v after %d calls and %v", name, err, calls, time.Since(start))
			}
		})
	}
}

func TestRetryCallsNothingOnBadInput(t *testing.T) {
	never := func(context.Context) error {
		t.Error("called")
		return nil
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for i, err := range []error{
		backoff.Retry(ended, backoff.Policy{}, never),
		backoff.Retry(t.Context(), backoff.Policy{Default: backoff.Curve{Max: -1}}, never),
		backoff.Retry(t.Context(), backoff.Policy{}, nil),
	} {
		if err == nil {
			t.Errorf("%d: no error", i)
		}
	}
}

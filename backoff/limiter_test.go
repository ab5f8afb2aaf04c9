package backoff_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

// rig is a limiter in virtual time, which starts on a minute boundary.
type rig struct {
	*backoff.Limiter
	ctx   context.Context
	start time.Time
	wg    *sync.WaitGroup
}

type buckets = map[string]backoff.Bucket

func withLimiter(t *testing.T, known buckets, body func(t *testing.T, r rig)) {
	t.Helper()
	simulate(t, func(ctx context.Context, t *testing.T, wg *sync.WaitGroup) {
		limiter, err := backoff.NewLimiter(&backoff.LimiterOptions{Buckets: known})
		if err != nil {
			t.Fatal(err)
		}
		body(t, rig{limiter, ctx, time.Now(), wg})
	})
}

func in(names ...string) backoff.Request {
	var req backoff.Request
	for _, name := range names {
		req.Scopes = append(req.Scopes, backoff.Scope{Name: name})
	}
	return req
}

func (r rig) now() time.Duration { return time.Since(r.start).Round(time.Millisecond) }

// send makes a call that ends with result, and returns when it was sent.
func (r rig) send(req backoff.Request, result error) time.Duration {
	sent := time.Duration(-1)
	_ = r.Do(r.ctx, req, func(context.Context) error {
		sent = r.now()
		return result
	})
	return sent
}

// enqueue starts a successful call and returns once it has gone or is waiting.
func (r rig) enqueue(req backoff.Request) <-chan time.Duration {
	sent := make(chan time.Duration, 1)
	r.wg.Go(func() { sent <- r.send(req, nil) })
	synctest.Wait()
	return sent
}

// burst makes n successful calls at once and returns how long they took.
func (r rig) burst(req backoff.Request, n int) time.Duration {
	start := r.now()
	var wg sync.WaitGroup
	for range n {
		wg.Go(func() { r.send(req, nil) })
	}
	wg.Wait()
	return r.now() - start
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func expectAtMost(t *testing.T, what string, got, limit time.Duration) {
	t.Helper()
	if got < 0 || got > limit {
		t.Errorf("%s: got %v, want at most %v", what, got, limit)
	}
}

func TestOnlyThrottlesStartPacing(t *testing.T) {
	withLimiter(t, nil, func(t *testing.T, r rig) {
		r.send(in(), backoff.After(marked(backoff.Transient), time.Minute))
		r.send(in(), marked(backoff.Conflict))
		expect(t, "5,000 calls", r.burst(in(), 5000), 0)
	})
}

func TestStrayThrottleIsSoonForgotten(t *testing.T) {
	for name, known := range map[string]buckets{
		"unknown": nil, "known": {"": {Burst: 2000, Rate: 5}}, "known and slow": {"": {Burst: 2000, Rate: 4.0 / 60}},
	} {
		t.Run(name, func(t *testing.T) {
			withLimiter(t, known, func(t *testing.T, r rig) {
				for range 5 {
					thrown := r.send(in(), errThrottled)
					expect(t, "cool-down", r.Cooldown(), 0)
					next := r.send(in(), nil)
					if next == thrown {
						t.Error("the throttle did not lower the rate")
					}
					expectAtMost(t, "wait after a throttle", next-thrown, time.Second)
					time.Sleep(15 * time.Second)
					expect(t, "a later burst", r.burst(in(), 300), 0)
				}
			})
		})
	}
}

func TestRetryAfterPausesOnlyItsScope(t *testing.T) {
	throttle := backoff.After(errThrottled, time.Minute)
	for paused, err := range map[string]error{
		"vm": throttle, "account": backoff.InScope(throttle, "account"), "other": backoff.InScope(throttle, "other"),
	} {
		withLimiter(t, nil, func(t *testing.T, r rig) {
			r.send(in("vm", "account"), err)
			for _, name := range []string{"vm", "account", "other"} {
				if name != paused {
					expect(t, "unaffected "+name, r.burst(in(name), 100), 0)
				}
			}
			expect(t, "cool-down", r.Cooldown(in("vm", "account", "other", "new").Scopes...), time.Minute)
			expect(t, "paused "+paused, r.send(in("new", paused), nil), time.Minute)
		})
	}
}

func TestPauseStopsThoseAlreadyWaiting(t *testing.T) {
	for _, paused := range []string{"vm", "account"} {
		withLimiter(t, buckets{"account": {Burst: 1, Rate: 1}}, func(t *testing.T, r rig) {
			r.send(in("account"), nil)
			waiting := r.enqueue(in("vm", "account"))
			r.Pause(paused, time.Hour)
			r.Pause(paused, time.Second)
			expect(t, "sent", <-waiting, time.Hour)
		})
	}
}

func TestLongCooldownFailsFast(t *testing.T) {
	withLimiter(t, buckets{"vm": {Burst: 1, Rate: 0.1}}, func(t *testing.T, r rig) {
		r.send(in("vm"), nil)
		hurried, cancel := context.WithTimeout(r.ctx, 30*time.Second)
		defer cancel()
		impatient := in("vm", "account")
		impatient.MaxPause = 5 * time.Second
		refused := func(ctx context.Context, req backoff.Request, at, wantAfter time.Duration) {
			err := r.Do(ctx, req, func(context.Context) error { return errBoom })
			after, _ := backoff.RetryAfter(err)
			expect(t, "returned", r.now(), at)
			expect(t, "class", backoff.ClassOf(err), backoff.Throttled)
			expect(t, "Retry-After", after, wantAfter)
			expect(t, "text", fmt.Sprint(err), "not sent: waiting for the rate limit on account to clear")
		}
		r.wg.Go(func() { refused(r.ctx, impatient, time.Second, 6*time.Second) })
		r.wg.Go(func() { refused(hurried, in("vm", "account"), 2*time.Second, time.Minute) })
		patient := r.enqueue(in("vm", "account"))
		time.Sleep(time.Second)
		r.Pause("account", 6*time.Second)
		time.Sleep(time.Second)
		r.Pause("account", time.Minute)
		refused(r.ctx, impatient, 2*time.Second, time.Minute)
		expect(t, "the patient caller", <-patient, 62*time.Second)
		expect(t, "a wait for a token is no cool-down", r.send(impatient, nil), 72*time.Second)
	})
}

func TestOwnRefusalTeachesNothing(t *testing.T) {
	withLimiter(t, nil, func(t *testing.T, r rig) {
		r.Pause("", time.Hour)
		err := r.Do(r.ctx, in("outer"), func(ctx context.Context) error {
			return r.Do(ctx, backoff.Request{MaxPause: 1}, func(context.Context) error { return nil })
		})
		expect(t, "class", backoff.ClassOf(err), backoff.Throttled)
		expect(t, "the outer scope", r.burst(in("outer"), 100), 0)
	})
}

func TestOutageIsProbedAndRecoveredFrom(t *testing.T) {
	for name, latency := range map[string]time.Duration{"quick calls": 100 * time.Millisecond, "long polls": 2 * time.Minute} {
		t.Run(name, func(t *testing.T) {
			withLimiter(t, nil, func(t *testing.T, r rig) {
				var probes, accepted atomic.Int32
				for range 200 {
					r.wg.Go(func() {
						for done := false; !done && r.ctx.Err() == nil; {
							done = nil == r.Do(r.ctx, in(), func(ctx context.Context) error {
								if r.now() >= 2*time.Minute {
									accepted.Add(1)
									return backoff.Sleep(ctx, latency)
								}
								if r.now() >= time.Minute {
									probes.Add(1)
								}
								time.Sleep(100 * time.Millisecond)
								return errThrottled
							})
						}
					})
				}
				for range 120 {
					time.Sleep(time.Second)
					expectAtMost(t, "cool-down", r.Cooldown(), 5*time.Second)
				}
				if n := probes.Load(); n < 10 || n > 12 {
					t.Errorf("%d calls in the second minute, want one every five seconds", n)
				}
				time.Sleep(12 * time.Second)
				expect(t, "calls 12s after the outage", accepted.Load(), 200)
			})
		})
	}
}

func TestWindowThrottleWaitsForTheBoundary(t *testing.T) {
	for skew, want := range map[time.Duration]string{
		0:               "[1m0s]",
		3 * time.Second: "[1m0s 1m1s 1m2s 1m4s]",
		time.Minute:     "[1m0s 1m1s 1m2s 1m4s 1m8s 1m16s 2m0s]",
	} {
		withLimiter(t, buckets{"": {Window: time.Minute}}, func(t *testing.T, r rig) {
			time.Sleep(20 * time.Second)
			r.send(in(), errThrottled)
			expect(t, "cool-down", r.Cooldown(), 40*time.Second)
			var sent []time.Duration
			for refused := true; refused; {
				refused = nil != r.Do(r.ctx, in(), func(context.Context) error {
					if sent = append(sent, r.now()); r.now() < time.Minute+skew {
						return errThrottled
					}
					return nil
				})
			}
			expect(t, "probes", fmt.Sprint(sent), want)
			expect(t, "the rest", r.burst(in(), 100), 0)
		})
	}
}

func TestKnownBuckets(t *testing.T) {
	for _, tc := range []struct {
		bucket backoff.Bucket
		calls  int
		want   time.Duration
	}{
		{backoff.Bucket{Burst: 50, Rate: 5}, 50, 0},
		{backoff.Bucket{Burst: 1, Rate: 3}, 301, 100 * time.Second},
		{backoff.Bucket{Rate: 0.5}, 3, 4 * time.Second},
		{backoff.Bucket{Burst: 10, Window: time.Minute}, 21, 2 * time.Minute},
		{backoff.Bucket{Rate: 1, Window: time.Minute}, 120, time.Minute},
		{backoff.Bucket{Burst: 12, Rate: 4.0 / 60, Window: time.Minute}, 20, 2 * time.Minute},
	} {
		withLimiter(t, nil, func(t *testing.T, r rig) {
			scope := backoff.Scope{Name: "api", Bucket: tc.bucket}
			twice := backoff.Request{Scopes: []backoff.Scope{scope, scope}}
			expect(t, fmt.Sprintf("%d calls on %+v", tc.calls, tc.bucket), r.burst(twice, tc.calls), tc.want)
		})
	}
}

func TestWhichBucketApplies(t *testing.T) {
	withLimiter(t, buckets{"fast": {Burst: 100, Rate: 100}, "learned": {}}, func(t *testing.T, r rig) {
		told := func(name string, rate float64) backoff.Request {
			return backoff.Request{Scopes: []backoff.Scope{{Name: name, Bucket: backoff.Bucket{Burst: 1, Rate: rate}}}}
		}
		expect(t, "overridden", r.burst(told("fast", 1), 100), 0)
		expect(t, "overridden as unknown", r.burst(told("learned", 1), 500), 0)
		r.send(told("api", 1), nil)
		expect(t, "not restated", r.send(in("api"), nil), time.Second)
		expect(t, "changed", r.send(told("api", 0.5), nil), 3*time.Second)
	})
}

func TestWaitersAreServedInOrder(t *testing.T) {
	withLimiter(t, buckets{"account": {Burst: 1, Rate: 1}}, func(t *testing.T, r rig) {
		r.send(in("account"), nil)
		const arrivals = "abcdABCDEFGH"
		var sent []<-chan time.Duration
		for _, name := range arrivals {
			req := in(fmt.Sprint("vm", name%2), "account")
			req.Urgent = name < 'a'
			sent = append(sent, r.enqueue(req))
		}
		order := make([]byte, len(arrivals))
		for i, at := range sent {
			order[<-at/time.Second-1] = arrivals[i]
		}
		expect(t, "order", string(order), "ABCaDEFbGHcd")
	})
}

func TestNarrowScopeDelaysNobodyElse(t *testing.T) {
	known := buckets{"empty": {Burst: 1, Rate: 0.001}, "account": {Burst: 1, Rate: 1}}
	withLimiter(t, known, func(t *testing.T, r rig) {
		r.send(in("empty"), nil)
		r.Pause("paused", time.Hour)
		for range 10 {
			r.enqueue(in("empty", "account"))
			r.enqueue(in("paused", "account"))
		}
		expect(t, "ten other calls", r.burst(in("vm", "account"), 10), 9*time.Second)
	})
}

func TestTwoBusyScopesDoNotStarveWhoNeedsBoth(t *testing.T) {
	for _, interval := range []time.Duration{100 * time.Millisecond, time.Second, 30 * time.Second} {
		bucket := backoff.Bucket{Burst: 1, Rate: 1 / interval.Seconds()}
		withLimiter(t, buckets{"a": bucket, "b": bucket}, func(t *testing.T, r rig) {
			for _, name := range []string{"a", "b"} {
				for range 5 {
					r.wg.Go(func() {
						for r.send(in(name), nil) >= 0 && r.now() < time.Hour {
							continue
						}
					})
				}
				time.Sleep(interval * 9 / 10) // Their tokens come far apart.
			}
			expectAtMost(t, "one waiter", r.burst(in("a", "b"), 1), 14*interval)
			start := r.now()
			forward, backward := r.enqueue(in("a", "b")), r.enqueue(in("b", "a"))
			expectAtMost(t, "opposite orders", max(<-forward, <-backward)-start, 25*interval+2*time.Second)
		})
	}
}

func TestCancelledWaiterCostsNothing(t *testing.T) {
	withLimiter(t, buckets{"vm": {Burst: 1, Rate: 0.001}, "account": {Burst: 1, Rate: 1}}, func(t *testing.T, r rig) {
		r.send(in("account"), nil)
		ctx, cancel := context.WithTimeout(r.ctx, 500*time.Millisecond)
		defer cancel()
		for range 10 {
			r.wg.Go(func() {
				err := r.Do(ctx, in("vm", "account"), func(context.Context) error { return nil })
				expect(t, "deadline exceeded", errors.Is(err, context.DeadlineExceeded), true)
				expect(t, "returned", r.now(), 500*time.Millisecond)
			})
		}
		synctest.Wait()
		expect(t, "the next caller", r.send(in("vm", "account"), nil), time.Second)
	})
}

func TestPanicEndsAProbe(t *testing.T) {
	withLimiter(t, buckets{"": {Window: time.Minute}}, func(t *testing.T, r rig) {
		r.send(in(), errThrottled)
		defer func() {
			expect(t, "panic", fmt.Sprint(recover()), "boom")
			expect(t, "the next call", r.send(in(), nil), time.Minute)
		}()
		_ = r.Do(r.ctx, in(), func(context.Context) error { panic(errBoom) })
	})
}

func TestIdleScopesExpire(t *testing.T) {
	withLimiter(t, buckets{"spent": {Burst: 1, Rate: 1e-4}}, func(t *testing.T, r rig) {
		for i := range 2000 {
			r.send(in(fmt.Sprint("vm", i)), errThrottled)
		}
		r.send(in("spent"), nil)
		r.Pause("paused", time.Hour)
		r.wg.Go(func() {
			_ = r.Do(r.ctx, in("in flight"), func(ctx context.Context) error { return backoff.Sleep(ctx, time.Hour) })
		})
		time.Sleep(10 * time.Minute)
		r.send(in("new"), nil)
		expect(t, "scopes", r.Scopes(), 4)
	})
}

func TestLimiterRejectsNonsense(t *testing.T) {
	var limiter backoff.Limiter
	call := func(context.Context) error { return nil }
	problems := map[string][]error{
		"MaxPause": {limiter.Do(t.Context(), backoff.Request{MaxPause: -1}, call)},
		"function": {limiter.Do(t.Context(), backoff.Request{}, nil)},
	}
	for want, bucket := range map[string]backoff.Bucket{
		"Burst -1": {Burst: -1}, "Rate -1": {Rate: -1}, "Rate NaN": {Rate: math.NaN()}, "Rate +Inf": {Rate: math.Inf(1)},
		"Window -1ns": {Window: -1}, "a Burst needs a Rate": {Burst: 5},
	} {
		_, err := backoff.NewLimiter(&backoff.LimiterOptions{Buckets: buckets{"api": bucket}})
		req := backoff.Request{Scopes: []backoff.Scope{{Name: "api", Bucket: bucket}}}
		problems[`"api": `+want] = []error{err, limiter.Do(t.Context(), req, call)}
	}
	for want, errs := range problems {
		if slices.ContainsFunc(errs, func(err error) bool { return !strings.Contains(fmt.Sprint(err), want) }) {
			t.Errorf("got %v, want %q", errs, want)
		}
	}
}

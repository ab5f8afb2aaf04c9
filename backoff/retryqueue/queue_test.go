package retryqueue_test

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/retryqueue"
)

const key = "key"

var errBoom = errors.New("boom")

type options = retryqueue.Options[string]

// fixture is a queue without jitter, in virtual time.
type fixture struct {
	*retryqueue.Queue[string]
	t *testing.T
}

func withQueue(t *testing.T, opts options, body func(t *testing.T, q fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		opts.Policy.Default.Jitter = backoff.NoJitter
		q := retryqueue.New(&opts)
		defer q.ShutDown()
		body(t, fixture{q, t})
	})
}

// getAfter starts an attempt at key and checks how long that took.
func (q fixture) getAfter(want time.Duration) {
	q.t.Helper()
	start := time.Now()
	if got, _ := q.Get(); got != key || time.Since(start) != want {
		q.t.Fatalf("got %q after %v, want %q after %v", got, time.Since(start), key, want)
	}
}

func (q fixture) begin() {
	q.t.Helper()
	q.Add(key)
	q.getAfter(0)
}

func (q fixture) staysEmpty() {
	q.t.Helper()
	time.Sleep(48 * time.Hour)
	synctest.Wait()
	if q.Len() != 0 || q.Tracked() != 0 {
		q.t.Fatalf("%d keys are ready and %d records remain, want none", q.Len(), q.Tracked())
	}
}

// The worker uses workqueue's interface only, as a controller that changed
// nothing but its constructor would.
func TestTargetOwnStatusWriteDoesNotCauseSpinning(t *testing.T) {
	attemptsInAnHour := func(t *testing.T, build func() queue, work time.Duration, addDuring bool) (attempts int) {
		synctest.Test(t, func(*testing.T) {
			q := build()
			defer time.AfterFunc(time.Hour-1, q.ShutDown).Stop()
			q.Add(key)
			for {
				if _, shutdown := q.Get(); shutdown || q.ShuttingDown() {
					return
				}
				attempts++
				if addDuring {
					q.Add(key)
				}
				time.Sleep(work)
				q.AddRateLimited(key)
				q.Done(key)
				if !addDuring {
					q.Add(key)
				}
			}
		})
		return attempts
	}
	for _, work := range []time.Duration{2500 * time.Millisecond, 50 * time.Millisecond} {
		for _, during := range []bool{false, true} {
			t.Run(fmt.Sprintf("work=%v,during=%v", work, during), func(t *testing.T) {
				ours := attemptsInAnHour(t, func() queue { return newQueue(time.Second, 5*time.Minute) }, work, during)
				theirs := attemptsInAnHour(t, func() queue { return newWorkqueue(time.Second, 5*time.Minute) }, work, during)
				t.Logf("%d attempts, workqueue %d", ours, theirs)
				if ours < 18 || ours > 20 || theirs != int(time.Hour/work) {
					t.Errorf("want 18 to 20 attempts, and %d from workqueue", time.Hour/work)
				}
			})
		}
	}
}

func TestNothingOrdinaryShortensAHold(t *testing.T) {
	for name, event := range map[string]func(q fixture){
		"Add":           func(q fixture) { q.Add(key) },
		"AddAfter":      func(q fixture) { q.AddAfter(key, time.Millisecond) },
		"AddAfter zero": func(q fixture) { q.AddAfter(key, 0) },
	} {
		for _, when := range []string{"before", "during", "after"} {
			t.Run(name+" "+when, func(t *testing.T) {
				withQueue(t, options{}, func(t *testing.T, q fixture) {
					at := func(now string) {
						if now == when {
							event(q)
						}
					}
					at("before")
					q.begin()
					at("during")
					q.Finish(key, errBoom)
					at("after")
					if q.Len() != 0 {
						t.Error("a held key counts as ready")
					}
					q.getAfter(time.Second)
					q.Finish(key, nil)
					q.staysEmpty()
				})
			})
		}
	}
}

func TestKeyThatIsAlreadyReadyIsHeldAtGet(t *testing.T) {
	withQueue(t, options{}, func(_ *testing.T, q fixture) {
		q.Add(key)
		q.AddRateLimited(key)
		q.getAfter(time.Second)
	})
}

func TestRateLimitedEventsDoNotStarveAKey(t *testing.T) {
	withQueue(t, options{}, func(t *testing.T, q fixture) {
		for range 9 {
			q.AddRateLimited(key)
			time.Sleep(100 * time.Millisecond)
		}
		q.getAfter(100 * time.Millisecond)
		if got := q.NumRequeues(key); got != 9 {
			t.Errorf("NumRequeues = %d, want 9", got)
		}
	})
}

func TestEachClassKeepsItsOwnPlaceOnItsOwnCurve(t *testing.T) {
	withQueue(t, options{}, func(_ *testing.T, q fixture) {
		q.begin()
		for round := range 3 {
			for class, initial := range map[backoff.Class]time.Duration{
				"": time.Second, "custom": time.Second, backoff.Transient: time.Second,
				backoff.Conflict: 250 * time.Millisecond, backoff.Throttled: 2 * time.Second,
				backoff.Blocked: 30 * time.Second, backoff.Permanent: 10 * time.Minute,
			} {
				q.Finish(key, backoff.Mark(errBoom, class))
				q.getAfter(initial << round)
			}
		}
		q.Finish(key, nil)
		q.begin()
		q.Finish(key, errBoom)
		q.getAfter(time.Second)
	})
}

func TestAnyNumberOfClassesBacksOff(t *testing.T) {
	withQueue(t, options{}, func(t *testing.T, q fixture) {
		q.begin()
		for i := range 20 {
			q.Finish(key, backoff.Mark(errBoom, backoff.Class(strconv.Itoa(i))))
			if hold, held := q.Held(key); !held || hold.Failures != i+1 {
				t.Fatalf("after %d failures: %+v, %v", i+1, hold, held)
			}
			q.Get()
		}
	})
}

func TestObservedErrorIsUsedOnce(t *testing.T) {
	withQueue(t, options{}, func(_ *testing.T, q fixture) {
		q.begin()
		q.Observe(key, backoff.Mark(errBoom, backoff.Blocked))
		q.AddRateLimited(key)
		q.Done(key)
		q.getAfter(30 * time.Second)
		q.AddRateLimited(key)
		q.Done(key)
		q.getAfter(time.Second)
		q.Observe(key, errBoom)
		q.Observe(key, nil)
		q.Done(key)
		q.begin()
	})
}

func TestTerminalErrorHoldsButDoesNotRetry(t *testing.T) {
	withQueue(t, options{}, func(_ *testing.T, q fixture) {
		q.begin()
		q.Observe(key, errBoom)
		q.Add(key)
		q.Done(key)
		q.getAfter(time.Second)
		q.Observe(key, errBoom)
		q.Done(key)
		q.staysEmpty()
	})
}

func TestSuccessCancelsOnlyTheRetry(t *testing.T) {
	withQueue(t, options{}, func(_ *testing.T, q fixture) {
		q.begin()
		q.Finish(key, errBoom)
		q.Forget(key)
		q.staysEmpty()

		q.begin()
		q.Finish(key, errBoom)
		q.Add(key)
		q.Forget(key)
		q.getAfter(0)

		q.AddAfter(key, time.Hour)
		q.AddAfter(key, time.Minute)
		q.Finish(key, nil)
		q.getAfter(time.Minute)
		q.Finish(key, nil)
		q.staysEmpty()
	})
}

// realChanges runs body once for each way of announcing a real change.
func realChanges(t *testing.T, body func(t *testing.T, q fixture, change func())) {
	t.Run("AddNow", func(t *testing.T) {
		withQueue(t, options{}, func(t *testing.T, q fixture) { body(t, q, func() { q.AddNow(key) }) })
	})
	t.Run("fingerprint", func(t *testing.T) {
		var generation atomic.Int64
		opts := options{Fingerprint: func(string) string { return fmt.Sprint(generation.Load()) }}
		withQueue(t, opts, func(t *testing.T, q fixture) {
			body(t, q, func() {
				generation.Add(1)
				q.Add(key)
			})
		})
	})
}

func TestRealChangeLiftsTheHold(t *testing.T) {
	realChanges(t, func(_ *testing.T, q fixture, change func()) {
		q.begin()
		q.Finish(key, backoff.Mark(errBoom, backoff.Permanent))
		change()
		q.getAfter(0)
		change() // During the attempt, which therefore saw the old spec.
		q.Finish(key, backoff.Mark(errBoom, backoff.Permanent))
		q.getAfter(0)
		q.Finish(key, errBoom)
		q.Add(key)
		q.getAfter(time.Second)
		q.Finish(key, nil)
		q.staysEmpty()
	})
}

func TestRealChangeWaitsForRetryAfter(t *testing.T) {
	realChanges(t, func(_ *testing.T, q fixture, change func()) {
		q.begin()
		q.Finish(key, backoff.After(backoff.Mark(errBoom, backoff.Throttled), 20*time.Minute))
		change()
		q.getAfter(20 * time.Minute)
		change()
		q.Finish(key, backoff.After(backoff.Mark(errBoom, backoff.Blocked), 7*time.Second))
		q.getAfter(7 * time.Second)
	})
}

func TestFlappingSpecGetsAMinimumGap(t *testing.T) {
	realChanges(t, func(_ *testing.T, q fixture, change func()) {
		q.begin()
		for range 2 {
			for _, want := range []time.Duration{0, 0, 0, time.Second, time.Second, time.Second} {
				q.Finish(key, backoff.Mark(errBoom, backoff.Blocked))
				change()
				change()
				q.getAfter(want)
			}
			time.Sleep(time.Minute)
		}
	})
}

func TestChangedFingerprintRestartsTheCurve(t *testing.T) {
	var generation atomic.Int64
	opts := options{Fingerprint: func(string) string { return fmt.Sprint(generation.Load()) }}
	withQueue(t, opts, func(_ *testing.T, q fixture) {
		q.begin()
		for i := range 4 {
			q.Finish(key, errBoom)
			q.AddAfter(key, time.Millisecond)
			q.getAfter(time.Second << i)
		}
		q.Finish(key, errBoom)
		generation.Add(1)
		q.AddAfter(key, time.Millisecond)
		q.getAfter(time.Millisecond)
		q.Finish(key, errBoom)
		q.getAfter(time.Second)
	})
}

func TestHoldsAreVisible(t *testing.T) {
	var told []retryqueue.Hold
	var queue *retryqueue.Queue[string]
	opts := options{
		Classifiers: []retryqueue.Classifier{
			func(error) error { return nil },
			func(err error) error { return backoff.Mark(err, backoff.Permanent) },
			func(err error) error { return backoff.Mark(err, backoff.Conflict) },
		},
		OnFailure: func(key string, hold retryqueue.Hold) {
			queue.Held(key) // The hook may use the queue.
			told = append(told, hold)
		},
	}
	withQueue(t, opts, func(t *testing.T, q fixture) {
		queue = q.Queue
		q.begin()
		q.Finish(key, errBoom)
		hold, held := q.Held(key)
		if !held || !errors.Is(hold.Err, errBoom) || hold.Class != backoff.Permanent ||
			hold.Failures != 1 || time.Until(hold.Until) != 10*time.Minute {
			t.Errorf("Held = %+v, %v", hold, held)
		}
		if all := q.Holds(); len(all) != 1 || all[key] != hold || len(told) != 1 || told[0] != hold {
			t.Errorf("Holds = %v and the hook got %v, want %v", all, told, hold)
		}
		q.getAfter(10 * time.Minute)
		if _, held := q.Held(key); held || len(q.Holds()) != 0 {
			t.Error("a running key is reported as held")
		}
		q.Observe(key, backoff.Mark(errBoom, backoff.Blocked))
		q.Done(key)
		if len(told) != 2 || told[1].Class != backoff.Blocked || told[1].Failures != 2 {
			t.Errorf("the hook got %+v, want a second failure that kept its class", told)
		}
	})
}

func TestKeysThatFailTogetherRetryApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q := retryqueue.New[int](nil)
		defer q.ShutDown()
		for i := range 1000 {
			q.AddRateLimited(i)
		}
		start, instants := time.Now(), map[time.Duration]bool{}
		for range 1000 {
			q.Get()
			instants[time.Since(start)] = true
			if d := time.Since(start); d < time.Second || d > 1100*time.Millisecond {
				t.Fatalf("retried after %v, want 1s to 1.1s", d)
			}
		}
		if len(instants) < 990 {
			t.Errorf("1000 keys woke at %d instants", len(instants))
		}
	})
}

func TestFailuresOfAbsentKeysExpire(t *testing.T) {
	withQueue(t, options{Expiry: time.Minute}, func(t *testing.T, q fixture) {
		const keys = 3000
		for i := range keys {
			q.AddRateLimited(strconv.Itoa(i))
		}
		for range keys {
			k, _ := q.Get()
			q.Done(k) // Deleted: neither Forget nor a requeue.
		}
		q.AddAfter(key, 2*time.Minute)
		time.Sleep(time.Minute - 1)
		if got := q.NumRequeues("0"); got != 1 {
			t.Errorf("NumRequeues = %d before expiry, want 1", got)
		}
		q.getAfter(time.Minute + 1)
		q.Done(key)
		if got := q.Tracked(); got != 0 {
			t.Errorf("%d records remain after expiry", got)
		}
	})
}

func TestHugeDelaysDoNotOverflow(t *testing.T) {
	withQueue(t, options{Expiry: math.MaxInt64}, func(t *testing.T, q fixture) {
		time.Sleep(time.Second)
		q.begin()
		q.Finish(key, backoff.After(errBoom, math.MaxInt64))
		q.AddNow(key)
		q.AddAfter("other", math.MaxInt64)
		time.Sleep(1000 * time.Hour)
		if _, held := q.Held(key); !held || q.Len() != 0 {
			t.Errorf("held = %v with %d keys ready", held, q.Len())
		}
	})
}

func TestShutDownWithDrain(t *testing.T) {
	withQueue(t, options{}, func(t *testing.T, q fixture) {
		q.AddRateLimited("held")
		q.begin()
		q.Add(key)
		time.AfterFunc(time.Millisecond, func() { q.Finish(key, nil) })
		start := time.Now()
		q.ShutDownWithDrain()
		if time.Since(start) != time.Millisecond || !q.ShuttingDown() {
			t.Errorf("returned after %v, want when the attempt ended", time.Since(start))
		}
		q.getAfter(0) // The Add came before the shutdown.
		q.Finish(key, errBoom)
		q.Add("late")
		q.AddNow("late")
		q.AddAfter("late", time.Second)
		time.Sleep(time.Hour)
		if got, shutdown := q.Get(); !shutdown {
			t.Errorf("got %q after the shutdown", got)
		}
	})
}

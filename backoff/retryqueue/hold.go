package retryqueue

import (
	"math"
	"slices"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

// Hold says why a key is held and until when.
type Hold struct {
	_ struct{}
	// Err is the last failure, or nil if it was not observed.
	Err error
	// Class is the class of Err.
	Class backoff.Class
	// Failures counts those of all classes since the last success or change of
	// fingerprint.
	Failures int
	// Until is the earliest start of the next attempt.
	Until time.Time
}

// Observe tells the next AddRateLimited, which has no error argument, why key
// failed. Call it between Get and Done. A nil err withdraws an earlier one.
func (q *Queue[T]) Observe(key T, err error) {
	err = q.opts.classify(err)
	q.mu.Lock()
	defer q.mu.Unlock()
	if err == nil {
		if e := q.entries[key]; e != nil {
			e.observed = false
		}
		return
	}
	e, now := q.entry(key), q.now()
	e.err, e.observed = err, true
	e.until = max(e.until, now) // Expiry counts from here.
	q.settle(e, now)
}

// AddRateLimited holds key for the delay that its observed error has earned,
// and then retries it. With no error observed it uses the curve for
// unclassified errors, and does not extend a hold that is already in force.
func (q *Queue[T]) AddRateLimited(key T) {
	q.retries.inc(key)
	intent := q.intent(key) // Stands in if no attempt is running.
	q.mu.Lock()
	if a, running := q.attempts[key]; running {
		intent = a.intent
	}
	e, now := q.entry(key), q.now()
	var hold Hold
	// Event handlers call this too. Were each call to extend the hold, a stream
	// of events would keep the key from ever running.
	failed := e.observed || !e.held(now)
	if failed {
		hold = q.fail(e, intent, now)
	}
	e.requeues = min(e.requeues, math.MaxInt32-1) + 1
	e.retry = true
	q.settle(e, now)
	q.mu.Unlock()
	if failed {
		q.report(key, hold)
	}
}

// Forget records a success: it clears key's failures and hold, and cancels its
// pending retry. An Add that was held is served now, and an AddAfter stays.
func (q *Queue[T]) Forget(key T) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if e := q.entries[key]; e != nil {
		e.failure = failure{}
		q.settle(e, q.now())
	}
}

// Finish ends an attempt with its result. It stands for Forget and Done if err
// is nil, and otherwise for Observe, AddRateLimited and Done.
func (q *Queue[T]) Finish(key T, err error) {
	defer q.Done(key)
	if err == nil {
		q.Forget(key)
		return
	}
	q.Observe(key, err)
	q.AddRateLimited(key)
}

// NumRequeues returns the number of calls to AddRateLimited for key since its
// last success or change of fingerprint.
func (q *Queue[T]) NumRequeues(key T) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	if e := q.entries[key]; e != nil {
		return int(e.requeues)
	}
	return 0
}

// Held returns key's hold, if it has one.
func (q *Queue[T]) Held(key T) (Hold, bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if e := q.entries[key]; e != nil && e.held(q.now()) {
		return q.describe(e), true
	}
	return Hold{}, false
}

// Holds returns a snapshot of all the held keys, for a debug page or a gauge.
func (q *Queue[T]) Holds() map[T]Hold {
	q.mu.Lock()
	defer q.mu.Unlock()
	holds, now := map[T]Hold{}, q.now()
	for key, e := range q.entries {
		if e.held(now) {
			holds[key] = q.describe(e)
		}
	}
	return holds
}

func (q *Queue[T]) describe(e *entry[T]) Hold {
	hold := Hold{Err: e.err, Class: backoff.ClassOf(e.err), Until: q.epoch.Add(time.Duration(e.until))}
	for _, n := range e.failures {
		hold.Failures += int(n)
	}
	return hold
}

func (q *Queue[T]) report(key T, hold Hold) {
	if q.opts.OnFailure != nil {
		q.opts.OnFailure(key, hold)
	}
}

// fail counts a failure, consuming any observed error, and starts the hold.
func (q *Queue[T]) fail(e *entry[T], intent uint64, now instant) Hold {
	if !e.observed {
		e.err = nil
	}
	e.observed, e.intent = false, intent
	count := &e.failures[q.slot(backoff.ClassOf(e.err))]
	*count = min(*count, math.MaxUint16-1) + 1
	e.until = max(e.until, now.add(q.opts.Policy.Delay(e.err, int(*count))))
	if after, ok := backoff.RetryAfter(e.err); ok {
		e.floor = max(e.floor, now.add(after))
	}
	return q.describe(e)
}

// slot returns the index of a class in failure.failures.
func (q *Queue[T]) slot(class backoff.Class) int {
	if i := slices.Index(q.classes, class); i >= 0 {
		return i
	}
	if len(q.classes) < maxClasses {
		q.classes = append(q.classes, class)
	}
	return len(q.classes) - 1
}

const (
	// maxClasses keeps an entry small. Further classes share the last count.
	maxClasses = 8
	// freeLifts is how many lifts in a row ignore MinGap.
	freeLifts = 3
)

// failure is what a success clears.
type failure struct {
	err      error
	until    instant // No attempt starts before this.
	floor    instant // The server's Retry-After; until is never below it.
	gapPaid  instant // When the lifts so far will have had a MinGap each.
	intent   uint64  // At the start of the attempt that failed.
	failures [maxClasses]uint16
	requeues int32
	observed bool // err has not been counted yet.
	retry    bool // An attempt is due at until.
}

func (f *failure) held(now instant) bool { return now < f.until }

// reconsider restarts the curves if the intent has changed, and reports that.
func (f *failure) reconsider(intent uint64) bool {
	if intent == f.intent {
		return false
	}
	f.intent = intent
	f.restartCurves()
	return true
}

func (f *failure) restartCurves() { f.failures, f.requeues = [maxClasses]uint16{}, 0 }

// lift shortens the hold as far as Retry-After and the minimum gap allow.
func (f *failure) lift(gap time.Duration, now instant) {
	paid := f.gapPaid
	for range freeLifts - 1 {
		paid = max(paid-instant(gap), 0)
	}
	if until := max(now, paid, f.floor); until < f.until {
		f.until, f.gapPaid = until, max(f.gapPaid, until).add(gap)
	}
}

package volumes

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes/internal/lanes"
	"github.com/attachkit/attachkit/volumes/internal/sent"
	"github.com/attachkit/attachkit/volumes/internal/writes"
)

// heartbeatInterval is how often a long operation is reported to the Progress hook.
const heartbeatInterval = 10 * time.Second

// writer is the shell around the write engine. It holds the lock and the timer,
// feeds the engine events, and carries out its effects. The lock is never held
// across a driver call or a hook.
type writer struct {
	*shared
	gate    *Gate // for the driver's calls on behalf of writes
	confirm *Gate // for the client's own confirming reads

	mu      sync.Mutex
	engine  *writes.Engine
	timer   *time.Timer
	wake    time.Time // what timer is set for
	active  bool      // the engine has work, which counts as one activity
	batches map[*writes.Batch]context.CancelFunc
	lookups map[*writes.Lookup]context.CancelFunc
	atGate  map[*writes.Change]*gateWait
	hung    map[*writes.Change]context.CancelFunc // of the requests that have had no reply

	// inFlight holds, by canonical node, the writes that a read may not show yet.
	inFlight  map[NodeKey][]*writes.Write
	lastEnded *endedWrite

	// Once the lock is released the hooks run, and then the answered calls return.
	hooks    []func()
	answered []*writeCall
}

func newWriter(s *shared) *writer {
	config := writes.Config{
		Lanes: lanes.Config{
			BatchesPerLane: s.info.BatchesPerNode, ItemsPerLane: s.opts.Caps.PerNode,
			ItemsPerGroup: s.info.ChangesPerGroup, PerGroup: s.opts.Caps.PerGroup, Overall: s.opts.Caps.Overall,
			Gather: s.info.Gather,
		},
		Identify: s.info.Identify != nil, ConcurrentSharing: s.info.ConcurrentSharing,
		Delay: func(class backoff.Class, n int) time.Duration {
			return s.opts.RetryPolicy.Delay(backoff.Mark(errRetrying, class), n)
		},
		MaxAttempts: s.opts.MaxAttempts, MaxRetryWait: s.opts.MaxRetryWait, WaitForQuota: s.opts.MaxRetryWait >= defaultRetryWait,
		OperationTimeout: s.opts.OperationTimeout, LateEffect: s.info.LateEffect,
		MaxPending: maxPendingWrites, ErrClosed: ErrClosed, ErrOverloaded: errTooManyPending,
	}
	if s.opts.Hooks.Progress != nil {
		config.Heartbeat = heartbeatInterval
	}
	w := &writer{
		shared: s, engine: writes.New(config),
		batches: map[*writes.Batch]context.CancelFunc{}, lookups: map[*writes.Lookup]context.CancelFunc{},
		atGate: map[*writes.Change]*gateWait{}, hung: map[*writes.Change]context.CancelFunc{},
		inFlight: map[NodeKey][]*writes.Write{}, lastEnded: &endedWrite{},
	}
	w.gate, w.confirm = &Gate{writer: w, urgent: true}, &Gate{writer: w, patient: true}
	return w
}

// errRetrying carries a class, without the retry-after of the error that it is from.
var errRetrying = errors.New("retrying")

// step gives the engine one event. It runs under the lock.
func (w *writer) step(event writes.Event) {
	for _, effect := range w.engine.Step(time.Now(), event) {
		w.carryOut(effect)
	}
	if !w.active && !w.engine.Idle() {
		w.active = true
		w.activity.add()
	}
	if wake := w.engine.Wake(); !wake.Equal(w.wake) {
		w.wake = wake
		if w.timer != nil {
			w.timer.Stop()
		}
		if !wake.IsZero() {
			w.timer = time.AfterFunc(time.Until(wake), w.tick)
		}
	}
}

func (w *writer) tick() {
	w.asDriver(func() {
		w.wake = time.Time{}
		w.step(writes.Tick{})
	})
}

func (w *writer) carryOut(effect writes.Effect) {
	switch e := effect.(type) {
	case writes.Answer:
		it := itemOf(e.Caller.Request)
		it.setOutcome(e.Outcome)
		sent.ReportLostDetach(it.call.values, e.Outcome.LostDetachUntil)
		w.answered = append(w.answered, it.call)
	case writes.Identify:
		w.startLookup(e.Lookup, w.identify)
	case writes.Locate:
		w.startLookup(e.Lookup, w.locate)
	case writes.CancelLookup:
		w.lookups[e.Lookup]()
	case writes.StartBatch:
		w.startBatch(e.Batch)
	case writes.CancelBatch:
		w.batches[e.Batch]()
	case writes.Closed:
		w.leaveGate(e.Change)
		w.cutOffIfHung(e.Change)
	case writes.Abandoned:
		w.cutOffIfHung(e.Change)
	case writes.InFlight:
		w.addInFlight(e)
		for _, caller := range e.Write.Callers() {
			sent.Report(itemOf(caller.Request).call.values)
		}
	case writes.NoLongerInFlight:
		w.removeInFlight(e)
	case writes.Retrying:
		w.observer.retries.Add(1)
	case writes.Progress:
		it := itemOf(e.Write.Request)
		event := ProgressEvent{
			Context: it.call.values, Action: it.intent.Action, Node: it.nodeID, Volume: it.volumeID,
			Sent: e.Sent, Note: e.Note, Elapsed: e.Elapsed,
		}
		w.hooks = append(w.hooks, func() { w.observer.progress(event) })
	case writes.Ended:
		it := itemOf(e.Write.Request)
		event := OperationEvent{
			Context: it.call.values, Action: it.intent.Action, Node: it.nodeID, Volume: it.volumeID,
			Attempts: e.Attempts, Duration: e.Duration, Err: errorOf(e.Outcome),
		}
		if e.Attempts > 0 {
			w.cache.invalidate(NodeKey(e.Node))
		}
		w.observer.countOperation(event.Err)
		w.hooks = append(w.hooks, func() { w.observer.operation(event) })
	}
}

// asDriver runs f under the lock, for the client's or the driver's goroutine, which then
// runs any hooks.
func (w *writer) asDriver(f func()) { w.locked(func(hooks func()) { hooks() }, f) }

// asCaller is asDriver for a caller's goroutine, which no hook may hold up.
func (w *writer) asCaller(f func()) { w.locked(func(hooks func()) { go hooks() }, f) }

// locked is the only way to the engine. It runs f under the lock, and then hands any
// hooks to runHooks.
func (w *writer) locked(runHooks func(func()), f func()) {
	w.mu.Lock()
	defer w.unlock(runHooks)
	f()
}

func (w *writer) unlock(runHooks func(func())) {
	hooks, answered := w.hooks, w.answered
	w.hooks, w.answered = nil, nil
	if len(hooks) > 0 {
		w.activity.add()
	}
	if w.active && w.engine.Idle() {
		w.active = false
		w.activity.done()
	}
	w.mu.Unlock()

	wakeCallers := func() {
		for _, call := range answered {
			if call.remaining.Add(-1) == 0 {
				close(call.done)
			}
		}
	}
	if len(hooks) == 0 {
		wakeCallers()
		return
	}
	runHooks(func() {
		defer w.activity.done()
		for _, hook := range hooks {
			hook()
		}
		wakeCallers()
	})
}

func (w *writer) stepAsDriver(event writes.Event) { w.asDriver(func() { w.step(event) }) }

func (w *writer) stepAsCaller(event writes.Event) { w.asCaller(func() { w.step(event) }) }

// stop ends all that Close left running.
func (w *writer) stop() {
	w.asCaller(func() {
		w.step(writes.Stop{})
		for _, cancel := range w.batches {
			cancel()
		}
	})
}

// load counts the writes that have not ended, and the batches that are running.
func (w *writer) load() (pending, batches int) {
	w.asCaller(func() { pending, batches = w.engine.Pending(), w.engine.Batches() })
	return pending, batches
}

// writeCall is one call of Attach, Detach or Move.
type writeCall struct {
	ctx       context.Context
	values    context.Context // ctx, never cancelled
	remaining atomic.Int64    // items not yet answered
	done      chan struct{}
}

// submit hands over a call's items together, so that they batch.
func (w *writer) submit(ctx context.Context, items []*item) *writeCall {
	call := &writeCall{ctx: ctx, values: context.WithoutCancel(ctx), done: make(chan struct{})}
	for it := range halves(items) {
		it.call = call
		it.caller.Request = writes.Request{
			Node: string(it.node), Volume: string(it.intent.Volume), Details: it,
			Attach: it.intent.Action == ActionAttach, Force: it.intent.Force, Shared: it.intent.Shared,
		}
		it.caller.Deadline, _ = ctx.Deadline()
		if it.then != nil {
			it.caller.Then = &it.then.caller
		}
		call.remaining.Add(1)
	}
	w.stepAsCaller(writes.Submit{Callers: callersOf(items)})
	return call
}

func callersOf(items []*item) []*writes.Caller {
	callers := make([]*writes.Caller, len(items))
	for i, it := range items {
		callers[i] = &it.caller
	}
	return callers
}

// await returns when all of a call's items have their answer. When its context
// ends, it answers them itself.
func (w *writer) await(call *writeCall, items []*item) {
	select {
	case <-call.done:
	case <-call.ctx.Done():
		w.asCaller(func() {
			var leave writes.Leave
			for it := range halves(items) {
				it.leaveIfCancelled(&leave)
			}
			w.step(leave)
		})
	}
}

func (it *item) leaveIfCancelled(leave *writes.Leave) {
	err := it.call.ctx.Err()
	// When a frozen process thaws, all its timers are due, and the context's may run last.
	if deadline, ok := it.call.ctx.Deadline(); ok && err == nil && time.Now().After(deadline) {
		err = context.DeadlineExceeded
	}
	if err != nil && !it.caller.Answered() {
		leave.Callers, leave.Errs = append(leave.Callers, &it.caller), append(leave.Errs, it.caller.Interrupted(err))
	}
}

func (it *item) setOutcome(outcome writes.Outcome) {
	if outcome.Err == nil {
		return
	}
	// What a read showed stands only beside the error that it gave.
	if it.result.Err == nil || !errors.Is(outcome.Err, it.result.Err) {
		it.result = VolumeResult{}
	}
	it.result.Err = errorOf(outcome)
	if outcome.Unconfirmed && !isDefinitiveRefusal(outcome.Err) {
		it.result.State = it.intent.Action.transition()
	}
}

func errorOf(outcome writes.Outcome) error {
	if outcome.Unconfirmed {
		return Unconfirmed(outcome.Err)
	}
	return outcome.Err
}

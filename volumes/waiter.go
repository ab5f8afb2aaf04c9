package volumes

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/attachkit/attachkit/backoff"
)

// writeCall is one call of Attach, Detach or Move.
type writeCall struct {
	ctx       context.Context
	remaining atomic.Int64 // waiters not yet answered
	done      chan struct{}
}

// waiter is one item of a writeCall. Once submitted it is guarded by writer.mu.
type waiter struct {
	call     *writeCall
	nodeID   NodeID
	volumeID VolumeID
	node     NodeKey
	intent   Intent
	// then is submitted once this one has succeeded, and fails if it fails.
	then *waiter

	op        *operation // while waiting
	late      bool       // joined when the deciding read may have been sent already
	answered  bool
	result    VolumeResult
	nodeErr   error
	nodeState NodeState
	instance  Instance
}

// run submits waiters together, so that they batch, and returns when all of them
// and their successors are answered. When ctx ends it answers them itself.
func (w *writer) run(ctx context.Context, waiters []*waiter) {
	if len(waiters) == 0 {
		return
	}
	call := &writeCall{ctx: ctx, done: make(chan struct{})}
	for _, first := range waiters {
		for wt := first; wt != nil; wt = wt.then {
			wt.call = call
			call.remaining.Add(1)
		}
	}
	if ctx.Err() == nil {
		w.locked(func() {
			for _, wt := range waiters {
				w.submit(wt)
			}
		})
	}
	select {
	case <-call.done:
	case <-ctx.Done():
		w.locked(func() {
			for _, first := range waiters {
				for wt := first; wt != nil; wt = wt.then {
					w.cancel(wt)
				}
			}
		})
	}
}

// answer gives a waiter its result. Its caller wakes after the hooks have run.
func (w *writer) answer(wt *waiter, result VolumeResult) {
	wt.op, wt.answered, wt.result = nil, true, result
	switch next := wt.then; {
	case next == nil:
	case wt.call.ctx.Err() != nil:
		w.cancel(next)
	case result.Err != nil:
		w.answer(next, VolumeResult{Err: withoutSentinels("not attached, since the detach failed: ", result.Err)})
	default:
		w.submit(next)
	}
	call := wt.call
	w.later(func() {
		if call.remaining.Add(-1) == 0 {
			close(call.done)
		}
	})
}

func (w *writer) answerAll(waiters []*waiter, result VolumeResult) {
	for _, wt := range waiters {
		w.answer(wt, result)
	}
}

// release answers a waiter ahead of its operation.
func (w *writer) release(wt *waiter, result VolumeResult) {
	op := wt.op
	i := slices.Index(op.waiters, wt)
	last := len(op.waiters) - 1
	op.waiters[i], op.waiters[last] = op.waiters[last], nil
	op.waiters = op.waiters[:last]
	w.answer(wt, result)
	w.withdrawIfUnwanted(op, result.Err)
}

func (w *writer) withdrawIfUnwanted(op *operation, err error) {
	if !op.committed && (len(op.waiters) == 0 || w.closed) {
		w.withdraw(op, err)
	}
}

// cancel answers a waiter whose context has ended, unless it has an answer.
func (w *writer) cancel(wt *waiter) {
	switch {
	case wt.answered:
	case wt.op == nil:
		w.answer(wt, VolumeResult{Err: classified(wt.call.ctx.Err())})
	default:
		w.release(wt, wt.op.outcome(wt.op.interruptedBy(wt.call.ctx.Err())))
	}
}

// releaseCancelled answers all of an operation's waiters, whose contexts have
// all ended.
func (w *writer) releaseCancelled(op *operation) {
	for _, wt := range slices.Clone(op.waiters) {
		w.cancel(wt)
	}
}

// interruptedBy is the error of a caller whose context ended with ctxErr.
func (op *operation) interruptedBy(ctxErr error) error {
	why, class, cause := op.waitingFor()
	return backoff.Mark(&textError{why + ": " + ctxErr.Error(), nonNil(ctxErr, cause)}, class)
}

// waitingFor says why the operation is not over.
func (op *operation) waitingFor() (why string, class backoff.Class, cause error) {
	why, class = "not sent yet", backoff.Transient
	switch {
	case op.phase == running && (op.change.sent || op.note != ""):
		why, class = "still "+op.intent.Action.transition().String(), backoff.Conflict
		if op.note != "" {
			why += " (" + op.note + ")"
		}
	case op.lastErr != nil:
		why, class, cause = op.lastErr.Error(), backoff.ClassOf(op.lastErr), op.lastErr
	case op.phase == ordering:
		why, class = "waiting for an earlier operation on the volume", backoff.Conflict
	}
	return why, class, cause
}

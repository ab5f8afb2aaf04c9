package gcepd

import (
	"context"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

// detachPatience is how long an attach that found no room waits for the node's
// detaches to make some.
const detachPatience = time.Minute

// vmQueue keeps this driver's operations on one VM within the room that other
// writers leave in its queue.
type vmQueue struct {
	mu sync.Mutex
	// active counts the requests that are in flight or whose operation is pending.
	active int
	// room is how many may be active. It is at least one.
	room int
	// refusal answers every write until refusedAt plus busyPause.
	refusal   error
	refusedAt time.Time
	// detaching counts the detaches under way, and detached those that ended.
	detaching, detached int
	// changed, if not nil, is closed at the next change to the counts.
	changed chan struct{}
}

func (q *vmQueue) update(change func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	change()
	if q.changed != nil {
		close(q.changed)
		q.changed = nil
	}
}

// await returns once done, which is called with the lock held, reports true.
func (q *vmQueue) await(ctx context.Context, done func() bool) error {
	for {
		q.mu.Lock()
		if done() {
			q.mu.Unlock()
			return nil
		}
		if q.changed == nil {
			q.changed = make(chan struct{})
		}
		changed := q.changed
		q.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (q *vmQueue) reset() { q.update(func() { q.room, q.refusal = queueDepth, nil }) }

// share makes way for other writers' pending operations.
func (q *vmQueue) share(others int) {
	q.update(func() { q.room = max(1, min(q.room, queueDepth-others)) })
}

// enter waits for a place. The caller then calls leave or refused.
func (q *vmQueue) enter(ctx context.Context) error {
	var refusal error
	err := q.await(ctx, func() bool {
		if left := busyPause - time.Since(q.refusedAt); q.refusal != nil && left > 0 {
			refusal = backoff.After(q.refusal, left)
			return true
		}
		if q.active >= q.room {
			return false
		}
		q.active++
		return true
	})
	if err != nil {
		return err
	}
	return refusal
}

// leave gives a place back, and tries for one more.
func (q *vmQueue) leave() {
	q.update(func() { q.active, q.room = q.active-1, min(q.room+1, queueDepth) })
}

// refused gives back a place that the VM did not have. If none of the queue is
// this driver's, there is nothing to wait for, and writes fail for a while.
func (q *vmQueue) refused(err error) {
	q.update(func() {
		q.active--
		q.room = max(1, min(q.room, q.active))
		if q.active == 0 {
			q.refusal, q.refusedAt = err, time.Now()
		}
	})
}

func (q *vmQueue) beginDetach() { q.update(func() { q.detaching++ }) }

func (q *vmQueue) endDetach() {
	q.update(func() { q.detaching, q.detached = q.detaching-1, q.detached+1 })
}

// mark returns a moment for freedSince.
func (q *vmQueue) mark() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.detached
}

// freedSince waits for the detaches under way, and reports whether any has ended
// since the mark.
func (q *vmQueue) freedSince(ctx context.Context, mark int) bool {
	ctx, cancel := context.WithTimeout(ctx, detachPatience)
	defer cancel()
	_ = q.await(ctx, func() bool { return q.detaching == 0 }) // Those that did end still count.
	return q.mark() != mark
}

package backoff

import (
	"container/heap"
	"time"
)

// urgentRun is how many urgent waiters are served for each ordinary one.
const urgentRun = 3

// line holds the waiters of one scope.
type line struct {
	// Those standing here now, each kind in order of arrival at the limiter.
	urgent, ordinary waiterHeap
	urgentServed     int
	timer            *time.Timer
	unsettled        bool // Listed in Limiter.unsettled.

	// reserved counts the tokens set aside for waiters that have moved on to a
	// wider scope. Starting a new generation voids them all.
	reserved      int
	generation    uint64
	reservedUntil time.Time

	// members are all the waiters that need this scope, wherever they stand.
	// None has an earlier deadline or a shorter maxPause than strictest.
	members   map[*waiter]struct{}
	strictest patience
}

func (l *line) kind(w *waiter) *waiterHeap {
	if w.urgent {
		return &l.urgent
	}
	return &l.ordinary
}

func (l *line) empty() bool { return len(l.urgent)+len(l.ordinary) == 0 }

func (l *line) push(w *waiter) {
	w.standing = l
	heap.Push(l.kind(w), w)
}

func (l *line) remove(w *waiter) {
	heap.Remove(l.kind(w), w.index)
	w.standing = nil
}

// head returns the waiter to serve next. The line must not be empty.
func (l *line) head() *waiter {
	if len(l.urgent) > 0 && (l.urgentServed < urgentRun || len(l.ordinary) == 0) {
		return l.urgent[0]
	}
	return l.ordinary[0]
}

// served counts a turn taken by w.
func (l *line) served(w *waiter) {
	if w.urgent && len(l.ordinary) > 0 {
		l.urgentServed++
	} else {
		l.urgentServed = 0
	}
}

func (l *line) join(w *waiter) {
	if l.members == nil {
		l.members = map[*waiter]struct{}{}
	}
	l.members[w] = struct{}{}
	l.strictest = l.strictest.and(w.patience)
}

// patience limits the cool-downs worth waiting for. Zero fields are no limit.
type patience struct {
	deadline time.Time
	maxPause time.Duration
}

func (p patience) outlastedBy(until, now time.Time) bool {
	return until.After(now) &&
		(!p.deadline.IsZero() && !until.Before(p.deadline) || p.maxPause > 0 && until.Sub(now) > p.maxPause)
}

// and returns the stricter of each limit.
func (p patience) and(q patience) patience {
	if p.deadline.IsZero() || !q.deadline.IsZero() && q.deadline.Before(p.deadline) {
		p.deadline = q.deadline
	}
	if p.maxPause == 0 || q.maxPause > 0 && q.maxPause < p.maxPause {
		p.maxPause = q.maxPause
	}
	return p
}

type waiterHeap []*waiter

func (h waiterHeap) Len() int           { return len(h) }
func (h waiterHeap) Less(i, j int) bool { return h[i].arrival < h[j].arrival }

func (h waiterHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *waiterHeap) Push(x any) {
	w := x.(*waiter)
	w.index = len(*h)
	*h = append(*h, w)
}

func (h *waiterHeap) Pop() any {
	last := len(*h) - 1
	w := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return w
}

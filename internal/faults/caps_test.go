package faults

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// capWatcher stands between a client and its driver, and checks the caps whenever
// a batch starts.
type capWatcher struct {
	volumes.Driver
	caps    volumes.Caps
	history *history

	mu      sync.Mutex
	groups  map[volumes.NodeKey]string
	running map[*volumes.Batch]bool
}

func newCapWatcher(driver volumes.Driver, caps volumes.Caps, h *history) *capWatcher {
	usual := driver.Info().Caps
	caps.PerNode, caps.PerGroup, caps.Overall = cmp.Or(caps.PerNode, usual.PerNode), cmp.Or(caps.PerGroup, usual.PerGroup), cmp.Or(caps.Overall, usual.Overall)
	return &capWatcher{Driver: driver, caps: caps, history: h, groups: map[volumes.NodeKey]string{}, running: map[*volumes.Batch]bool{}}
}

func (w *capWatcher) Locate(ctx context.Context, gate *volumes.Gate, node volumes.NodeKey) (volumes.Location, error) {
	place, err := w.Driver.Locate(ctx, gate, node)
	if err == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.groups[cmp.Or(place.Key, node)] = place.Group
	}
	return place, err
}

func (w *capWatcher) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	w.enter(batch)
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.running, batch)
	}()
	return w.Driver.Apply(ctx, gate, batch)
}

func (w *capWatcher) enter(batch *volumes.Batch) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running[batch] = true
	var changes, onNode, inGroup int
	for other := range w.running {
		if other.Node() == batch.Node() {
			changes, onNode = changes+len(other.Open()), onNode+1
		}
		if group := w.groups[batch.Node()]; group != "" && group == w.groups[other.Node()] {
			inGroup++
		}
	}
	within := func(what string, count, limit int) {
		if limit > 0 && count > limit {
			w.history.violatef(capsHold, "%d %s at %s, over the cap of %d", count, what, clock(w.history.now()), limit)
		}
	}
	within("changes in a batch", len(batch.Open()), w.Info().BatchSize)
	within("batches on a node", onNode, w.Info().BatchesPerNode)
	within("changes on a node", changes, w.caps.PerNode)
	within("batches in a group", inGroup, w.caps.PerGroup)
	within("batches", len(w.running), w.caps.Overall)
}

// checkRetryAfter finds each throttle that reached a client, and checks that the
// client then kept that request back for as long as the cloud said.
func (r *run) checkRetryAfter() {
	if !r.world.sendsRetryAfter {
		return
	}
	for _, refused := range r.requests {
		if refused.fault.RetryAfter == 0 {
			continue
		}
		var candidates []reply
		for _, heard := range r.replies {
			if heard.at == refused.at+r.roundTrip/2 && backoff.ClassOf(heard.Err) == backoff.Throttled {
				candidates = append(candidates, heard)
			}
		}
		if len(candidates) != 1 {
			continue // It was never heard, or cannot be told from another.
		}
		heard := candidates[0]
		for _, next := range r.replies {
			sent := next.at - next.Duration
			if next.client == heard.client && next.Op == heard.Op && next.Node == heard.Node &&
				sent > heard.at && sent < heard.at+refused.fault.RetryAfter {
				r.violatef(capsHold, "%s was sent at %s, within the Retry-After heard at %s", next.Op, clock(sent), clock(heard.at))
			}
		}
	}
}

// checkCallVolume allows each write some calls of its own, and each second of a
// call or an operation some polls.
func (r *run) checkCallVolume() {
	const perItem, perSecond = 12, 2
	items, busy := len(r.calls), time.Duration(0)
	for _, c := range r.calls {
		busy += c.end - c.start
	}
	for _, op := range r.operations {
		items, busy = items+1, busy+op.end-op.start
	}
	if budget := perItem*items + int(perSecond*busy.Seconds()); len(r.requests) > budget {
		r.violatef(capsHold, "%d requests, over the budget of %d", len(r.requests), budget)
	}
}

package faults

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// batchSpan is the life of one Apply.
type batchSpan struct {
	batch      *volumes.Batch
	client     int
	node       volumes.NodeKey
	group      string
	caps       volumes.Caps
	start, end moment
	// forces means that it began with a forced detach.
	forces bool
}

// batchKey marks the context of one Apply's requests.
type batchKey struct{}

// The documented times after which a batch counts as hung, and may lose its slot.
const (
	hungRequest   = 5 * time.Second
	hungOperation = 30 * time.Second
)

// capWatcher stands between a client and its driver. It checks a node's caps whenever
// a batch starts, and records the batch for checkSharedCaps.
type capWatcher struct {
	volumes.Driver
	client  int
	caps    volumes.Caps
	history *history

	mu      sync.Mutex
	groups  map[volumes.NodeKey]string
	running map[*volumes.Batch]bool
}

func newCapWatcher(driver volumes.Driver, client int, caps volumes.Caps, h *history) *capWatcher {
	usual := driver.Info().Caps
	caps.PerNode = cmp.Or(caps.PerNode, usual.PerNode)
	caps.PerGroup = cmp.Or(caps.PerGroup, usual.PerGroup)
	caps.Overall = cmp.Or(caps.Overall, usual.Overall)
	return &capWatcher{
		Driver: driver, client: client, caps: caps, history: h,
		groups: map[volumes.NodeKey]string{}, running: map[*volumes.Batch]bool{},
	}
}

func (w *capWatcher) Locate(ctx context.Context, gate *volumes.Gate, node volumes.NodeKey) (volumes.Location, error) {
	place, err := w.Driver.Locate(ctx, gate, node)
	w.mu.Lock()
	defer w.mu.Unlock()
	key := cmp.Or(place.Key, node)
	if group, known := w.groups[key]; err == nil && known && group != place.Group {
		w.groups[key] = "" // A node that came or went may be counted under either.
	} else if err == nil {
		w.groups[key] = place.Group
	}
	return place, err
}

func (w *capWatcher) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	span := w.enter(batch)
	defer func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.running, batch)
		span.end = w.history.now()
		w.history.record(func() { w.history.batches = append(w.history.batches, span) })
	}()
	return w.Driver.Apply(context.WithValue(ctx, batchKey{}, batch), gate, batch)
}

func (w *capWatcher) enter(batch *volumes.Batch) batchSpan {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running[batch] = true
	var changes, batches int
	for other := range w.running {
		if other.Node() == batch.Node() {
			changes, batches = changes+len(other.Open()), batches+1
		}
	}
	h, now := w.history, w.history.now()
	h.checkCap("batches on a node", now, batches, w.Info().BatchesPerNode)
	h.checkCap("changes on a node", now, changes, w.caps.PerNode)
	return batchSpan{
		batch: batch, client: w.client, node: batch.Node(), group: w.groups[batch.Node()], caps: w.caps, start: now,
		forces: slices.ContainsFunc(batch.Open(), func(c *volumes.Change) bool { return c.Force && c.Action == volumes.ActionDetach }),
	}
}

func (h *history) checkCap(what string, at moment, count, limit int) {
	if limit > 0 && count > limit {
		h.violatef(capsHold, "%d %s at %s, over the cap of %d", count, what, clock(at), limit)
	}
}

// checkSharedCaps counts the batches that held a slot as each one started.
func (r *run) checkSharedCaps() {
	silentFrom := r.firstSilences()
	for _, this := range r.batches {
		var overall, inGroup int
		for _, other := range r.batches {
			running := other.client == this.client && other.start <= this.start && this.start < other.end
			if !running || cmp.Or(silentFrom[other.batch], never) <= this.start || !r.holdsSlot(other, this.start) {
				continue
			}
			overall++
			if this.group != "" && other.group == this.group {
				inGroup++
			}
		}
		r.checkCap("batches in a group", this.start, inGroup, this.caps.PerGroup)
		r.checkCap("batches", this.start, overall, this.caps.Overall)
		if r.crowded && (overall == this.caps.Overall || inGroup > 0 && inGroup == this.caps.PerGroup) {
			r.counts["cap reached in a crowd"]++
		}
	}
}

// firstSilences returns when each batch had first waited too long for a reply, and so may be hung.
func (r *run) firstSilences() map[*volumes.Batch]moment {
	first := map[*volumes.Batch]moment{}
	for _, request := range r.replies {
		if batch, ok := request.Context.Value(batchKey{}).(*volumes.Batch); ok && request.Duration >= hungRequest {
			first[batch] = min(cmp.Or(first[batch], never), request.at-request.Duration+hungRequest)
		}
	}
	return first
}

// holdsSlot reports whether a running batch surely has its slot. One that has yielded
// may not write again, so a later write shows that it had not.
func (r *run) holdsSlot(batch batchSpan, at moment) bool {
	if r.mayBeHung(batch, at) {
		return false
	}
	return !r.world.yields || slices.ContainsFunc(r.replies, func(write reply) bool {
		return write.Write && write.client == batch.client && write.Node == batch.node && write.at > at && write.at <= batch.end
	})
}

// mayBeHung reports whether a batch is old enough to be hung, or has had a forced detach to make way for.
func (r *run) mayBeHung(batch batchSpan, at moment) bool {
	forced := func(detach forcedDetach) bool {
		return detach.client == batch.client && detach.start <= at && detach.end >= batch.start
	}
	// A forced detach that has been sent is retried even after its call has returned.
	passed := func(other batchSpan) bool {
		return other.forces && !batch.forces && other.client == batch.client && other.node == batch.node &&
			batch.start <= other.start && other.start <= at
	}
	return at-batch.start >= hungOperation || slices.ContainsFunc(r.forced, forced) || slices.ContainsFunc(r.batches, passed)
}

// forcedDetach is the span of a call that forces.
type forcedDetach struct {
	client     int
	start, end moment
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
		// Of throttles that were sent together, the reply may be any one.
		heard, retryAfter := candidates[0], refused.fault.RetryAfter
		for _, other := range r.requests {
			if other.at == refused.at && other.fault.RetryAfter > 0 {
				retryAfter = min(retryAfter, other.fault.RetryAfter)
			}
		}
		for _, next := range r.replies {
			sent := next.at - next.Duration
			if next.client == heard.client && next.Op == heard.Op && next.Node == heard.Node &&
				sent > heard.at && sent < heard.at+retryAfter {
				r.violatef(capsHold, "%s was sent at %s, within the Retry-After heard at %s", next.Op, clock(sent), clock(heard.at))
			}
		}
	}
}

// checkCallVolume allows each write some calls of its own, and each second of a
// call or an operation some polls.
func (r *run) checkCallVolume() {
	const perItem, perSecond = 12, 2
	items, busy := len(r.calls), r.watched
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

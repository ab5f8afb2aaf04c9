package csicontroller

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/internal/expiring"
	"github.com/attachkit/attachkit/volumes/internal/sent"
)

// Suppose that a leader sends a detach and loses its lease, and the request is held up on its
// way. The next leader detaches the volume, and publishes it to the same node for a new pod.
// The old request then arrives. No read shows a request that has not arrived, so the next
// leader waits it out. It knows that it may have a predecessor if the VolumeAttachment was
// deleted well before its own first call, or cannot be read.

// promptCall is how soon a leading sidecar acts on a deletion. Timestamps are cut to the
// second, and a standby takes up to 5 s by default to notice that the lease is free.
const promptCall = 3 * time.Second

// deletions remembers the VolumeAttachments that the server was asked to unpublish.
type deletions struct {
	// lateEffect is how long a request may be on its way.
	lateEffect time.Duration

	mu    sync.Mutex
	pairs expiring.Map[pair, deletion]
}

type deletion struct {
	requested time.Time
	// quietAt is when a predecessor's detach can no longer arrive.
	quietAt time.Time
}

// note reports whether this is the server's first call for the attachment's deletion.
func (d *deletions) note(a VolumeAttachment) (first bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	known, _ := d.pairs.Get(a.pair(), now)
	if first = !known.requested.Equal(a.DeletedAt); first {
		known.requested = a.DeletedAt
		if now.Sub(a.DeletedAt) > promptCall {
			known.quietAt = now.Add(d.lateEffect)
		}
	}
	d.pairs.Put(a.pair(), known, now)
	return first
}

// noteUnread stands in for note when the cluster cannot be read. That is a likely time for
// the lease to have moved.
func (d *deletions) noteUnread(p pair) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	known, _ := d.pairs.Get(p, now)
	known.quietAt = now.Add(d.lateEffect)
	d.pairs.Put(p, known, now)
}

// awaitQuiet returns once no predecessor's detach of the pair can arrive.
func (d *deletions) awaitQuiet(ctx context.Context, p pair) error {
	d.mu.Lock()
	known, _ := d.pairs.Get(p, time.Now())
	d.mu.Unlock()
	if !time.Now().Before(known.quietAt) {
		return nil
	}
	if err := backoff.Sleep(ctx, time.Until(known.quietAt)); err != nil {
		return fmt.Errorf("waiting in case a former leader's detach is still on its way: %w", err)
	}
	return nil
}

// detachForGood runs detach, and succeeds only once no request of this server's can detach the
// volume again. A retry may have succeeded while the first request is still on its way. The
// client would hold back its own next attach, but the next publish may be another replica's.
func detachForGood(ctx context.Context, detach func(context.Context) error) error {
	var quietAt time.Time // detach returns after the last call of noteLost.
	noteLost := func(until time.Time) {
		if until.After(quietAt) {
			quietAt = until
		}
	}
	if err := detach(sent.NotifyLostDetach(ctx, noteLost)); err != nil || quietAt.IsZero() {
		return err
	}
	if err := backoff.Sleep(ctx, time.Until(quietAt)); err != nil {
		return volumes.Unconfirmed(fmt.Errorf("detached, but a request that had no reply may still arrive: %w", err))
	}
	return nil
}

package ebs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/smithy-go"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// detach reads, and acts on what it read, until the volume is off the node or cannot be taken off.
func (w *write) detach(ctx context.Context) error {
	joined := false
	for first := true; ; first = false {
		v, err := w.readBeforeDetach(ctx, first)
		if err != nil {
			return err
		}
		mapped := w.instance.attachmentOf(w.volume)
		shown := cmp.Or(v.attachmentTo(w.node), mapped)
		boot := w.instance.bootsFrom(shown) || w.instance.bootsFrom(mapped)
		leaving := shown.state() == volumes.Detaching
		// Without a request of ours, absence may only be two reads from before an attach.
		trustsAbsence := w.pending || w.provesAbsence(v)
		// Another writer's detach is waited for once. It may be busy, which force must pass.
		mayJoin := !w.change.Force && !joined
		waitsForIt := w.pending || mayJoin
		// A new instance's root is listed before the instance, which alone can tell that it is one.
		instanceMayBeNew := shown != nil && w.instance == nil
		var off bool
		switch {
		case shown == nil && trustsAbsence:
			w.recordDetached("")
			off = true
		case instanceMayBeNew && w.retryStaleRead():
			continue
		case boot && !w.instance.ending():
			w.observe(cmp.Or(mapped, shown))
			return nil
		case boot:
			// Only the instance's termination may free it.
			w.change.Progress("the instance is terminating")
			off, err = w.awaitDetached(ctx, time.Time{}, shown)
		case leaving && waitsForIt:
			joined = true
			w.change.Progress(shown.status)
			off, err = w.awaitDetached(ctx, time.Time{}, shown)
		case w.pending:
			w.pending = false
			return driverkit.Errorf(backoff.Conflict, "EC2 accepted the detach, and shows the volume %s again", shown.status)
		case w.instance.mayBootFrom(shown):
			return errRootUnknown
		default:
			off, err = w.sendDetach(ctx, shown, asked)
		}
		if err != nil {
			return err
		}
		if off {
			w.observe(nil)
			return nil
		}
	}
}

// readBeforeDetach reads the instance, which alone can tell a root volume, and
// the volume's side too unless the volume is plainly attached. If neither shows
// the volume, two reads have missed it.
func (w *write) readBeforeDetach(ctx context.Context, mayReuse bool) (*volume, error) {
	if mayReuse && w.reuseInstance(detachReuse) && w.showsDataVolume() {
		return nil, nil
	}
	if _, err := w.read(ctx, instanceSide); err != nil || w.plainlyAttached() {
		return nil, err
	}
	v, err := w.read(ctx, volumeSide)
	// An instance that is gone or shutting down lists no volumes, so it is no second witness.
	missedOnlyOnce := v.attachmentTo(w.node) == nil && !w.instance.listsAll()
	if err == nil && missedOnlyOnce {
		return w.read(ctx, volumeSide)
	}
	return v, err
}

// plainlyAttached reports that the instance's side calls for a DetachVolume, whatever
// the volume's side says.
func (w *write) plainlyAttached() bool {
	return !w.pending && w.instance.attachmentOf(w.volume).state() == volumes.Attached
}

// showsDataVolume reports that the volume is plainly attached, and cannot be the root.
func (w *write) showsDataVolume() bool {
	mapped := w.instance.attachmentOf(w.volume)
	return w.plainlyAttached() && !isRootName(mapped.device) && !w.instance.bootsFrom(mapped)
}

// provesAbsence reports whether reads that show the volume on neither side need
// no DetachVolume to back them. Both sides can lag behind an attach made a moment
// ago, perhaps by this process before it restarted.
func (w *write) provesAbsence(v *volume) bool {
	last, wrote := w.history.of(w.node)[w.volume]
	wroteLately := wrote && !last.forgotten(w.readAt)
	if wroteLately && !w.instance.ending() {
		return !last.attached
	}
	// With the volume or the node gone, there is nothing to send a request for.
	return v == nil || w.instance.nodeState() == volumes.NodeGone
}

// detachReason says why a DetachVolume is sent. All but the first undo an attach.
type detachReason int

const (
	asked detachReason = iota
	stuck
	raceLost
)

// sendDetach sends DetachVolume and waits for its end. shown is the attachment as
// last read, if it was there.
func (w *write) sendDetach(ctx context.Context, shown *attachment, reason detachReason) (off bool, err error) {
	// The instance is always named, or a late request could hit the next holder.
	input := &ec2.DetachVolumeInput{VolumeId: &w.volume, InstanceId: &w.node}
	undo := reason != asked
	if undo {
		// A request that arrives late then spares an attachment under another name.
		input.Device = &shown.device
	}
	if w.change.Force {
		input.Force = aws.Bool(true)
	}
	var patience time.Duration
	if reason == stuck {
		patience = maxCureWait
	}
	var attachedAt time.Time
	sent, refusal := w.send(ctx, request{action: detachVolume, patience: patience, do: func(ctx context.Context) (string, error) {
		if undo {
			w.change.SetToken(undoToken)
		}
		out, err := w.client.DetachVolume(ctx, input, callOptions)
		if err != nil {
			return "", err
		}
		attachedAt = aws.ToTime(out.AttachTime)
		return string(out.State), nil
	}})
	if undo && !errors.Is(refusal, volumes.ErrUnconfirmed) {
		w.change.SetToken("") // No request is on its way.
	}
	reused := w.instanceAt.Before(w.began)
	switch {
	case refusal == nil:
		// Another writer may have detached and attached it since the reused read.
		attachedAnew := reused && attachedAt.Sub(shown.began).Abs() >= timeResolution
		if attachedAnew {
			shown = nil
		}
		return w.awaitDetached(ctx, sent, shown)
	case isNotAttached(refusal) && shown == nil:
		// The reads missed it, and EC2's own answer, which is never stale, agrees.
		w.recordDetached("")
		return true, nil
	case !mayMeanDetaching(refusal):
		return false, refusal
	}
	// The detach is over, under way or impossible. The reads tell which.
	w.expectStaleReads()
	if reused && !isNotAttached(refusal) {
		shown = nil
	}
	if off, err = w.awaitDetached(ctx, time.Time{}, shown); off || err != nil {
		return off, err
	}
	// The SDK's error alone is kept: the reads have disproved a "not found".
	cause, _ := errors.AsType[*smithy.OperationError](refusal)
	code, message := apiError(refusal)
	text := fmt.Sprintf("EC2 shows the volume attached, and refused to detach it: %s: %s", code, message)
	return false, driverkit.NewError(backoff.Conflict, nil, text, cause)
}

// awaitDetached polls until both sides show the volume off the node, or until a
// read that can be trusted shows that it is not leaving. sent is zero if this
// write did not send the detach.
func (w *write) awaitDetached(ctx context.Context, sent time.Time, shown *attachment) (off bool, err error) {
	var absentSince time.Time
	err = w.poll(ctx, sent, func(v *volume) (driverkit.State, error) {
		if a := v.attachmentTo(w.node); a != nil {
			shown, absentSince = a, time.Time{}
			w.change.Progress(a.status)
			staying := a.state() == volumes.Attached || a.state() == volumes.Attaching
			// An instance that is terminating frees the volume whatever it shows now.
			notLeaving := staying && w.readIsFresh() && !w.instance.ending()
			return endedIf(notLeaving), nil
		}
		if err := w.readInstance(ctx); err != nil {
			return driverkit.Unknown, err
		}
		first := absentSince.IsZero()
		if first {
			absentSince = w.readAt
		}
		if a := w.instance.attachmentOf(w.volume); a != nil {
			// The instance's side lags behind a detach. Only a run of reads overrules it.
			absentThroughLag := w.readAt.Sub(absentSince) >= w.settings.maxReadLag
			shown, off = a, absentThroughLag
		} else {
			off = w.absenceIsCurrent(shown, first)
		}
		if off && first {
			return driverkit.Succeeded, nil
		}
		return endedIf(off), nil
	})
	if off {
		w.recordDetached(cmp.Or(shown, &attachment{}).device)
	}
	return off, err
}

// absenceIsCurrent reports whether a poll that shows the volume on neither side means
// that it is off. shown is the attachment as last seen, and first marks the first such poll.
func (w *write) absenceIsCurrent(shown *attachment, first bool) bool {
	// An instance that is shutting down lists no volumes, so it is no second witness.
	missedTwice := !first || w.instance.listsAll()
	// A detach right after our attach can get reads from before both.
	ours := w.history.of(w.node)[w.volume]
	mayPredateOurs := ours.attached && w.readAt.Before(ours.shownBy)
	// So can one after another writer's attach, which no read has shown yet.
	mayPredateUnseen := shown == nil && !w.readIsFresh()
	return missedTwice && !mayPredateOurs && !mayPredateUnseen
}

func (w *write) recordDetached(device string) {
	w.pending = false
	w.obstacles.forget(w.volume) // Reads that still show it leaving are now stale, and worth outwaiting.
	w.history.record(w.node, w.volume, recentWrite{shownBy: time.Now().Add(w.settings.maxReadLag)})
	if device != "" {
		w.slots.seen(w.node, device, w.volume, false)
	}
}

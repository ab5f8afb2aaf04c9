package ebs

import (
	"context"
	"errors"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// undoToken marks an unconfirmed attach whose last request was a detach that got no reply.
const undoToken = "undo"

// longestStart is how long a start explains a volume that is still attaching on a
// running instance. EC2 gives no bound, so it is far beyond the usual minute.
const longestStart = 30 * time.Minute

const (
	// maxCureWait is how long the detach of a stuck attach may wait for quota, since the attach
	// may end meanwhile. It is just over the time between two writes at EC2's default quota.
	maxCureWait = 250 * time.Millisecond
	// curePause follows a cure that had no turn in time. It is about as long as a poll's.
	curePause = 5 * time.Second
)

// awaitOrCure follows an attachment that the volume's side shows "attaching". The cure
// keeps nothing between its steps, so any later call can take it up from the reads.
func (w *attach) awaitOrCure(ctx context.Context, ours, mapped *attachment) error {
	switch {
	case mapped.state() == volumes.Attached, w.instance.startExplains(ours):
		w.attachingSince = time.Now()
	case !w.isOverdue(ours):
	case w.retryStaleRead():
		// Polls can be 10 s apart, which would leave a caller with 15 s no time for the cure.
		return errReadAgain
	default:
		return w.detachStuck(ctx, ours)
	}
	w.change.Progress(ours.status)
	return w.await(ctx, time.Time{}, ours.device, ours.began)
}

// startExplains reports whether a volume may be "attaching" because its instance is
// starting. EC2 then shows that state again for the volumes that the instance has had
// all along, with their old attach times.
func (i *instance) startExplains(a *attachment) bool {
	if !isSteady(i.state) {
		return true
	}
	for n := range i.attachments {
		if root := &i.attachments[n]; i.bootsFrom(root) && root.state() == volumes.Attaching {
			return true
		}
	}
	// AttachVolume never sets deleteOnTermination, so such a volume came with the launch.
	hadItAtStart := a.began.Before(i.launchedAt) || a.deleteWithNode
	return hadItAtStart && i.readAt.Sub(a.onOurClock(i.launchedAt)) < longestStart
}

// isOverdue goes by EC2's own time for an attach that this write did not send. Another
// writer may have replaced the one that it was watching, and that one's age says nothing.
func (w *attach) isOverdue(ours *attachment) bool {
	began := ours.onOurClock(ours.began)
	if w.attachingSince.IsZero() {
		w.attachingSince = time.Now()
		if !ours.began.IsZero() && began.Before(w.attachingSince) {
			w.attachingSince = began
		}
	}
	return min(w.readAt.Sub(w.attachingSince), w.readAt.Sub(began)) >= w.settings.stuckAfter
}

// detachStuck frees a volume whose device name the guest probably still holds.
func (w *attach) detachStuck(ctx context.Context, ours *attachment) error {
	w.change.Progress("stuck attaching as " + ours.device)
	w.slots.quarantine(w.node, ours.device)
	err := w.undo(ctx, ours, stuck)
	if errors.Is(err, errReadAgain) {
		w.pause = curePause
	}
	if err != nil {
		return err
	}
	w.attachingSince, w.inUse = time.Time{}, nil
	// Where network interfaces share the limit, EC2 has been seen to accept an attach
	// that is over it: https://github.com/kubernetes-sigs/aws-ebs-csi-driver/issues/1688.
	size, _ := w.instanceType(ctx, w.gate, w.instance.size)
	if err := size.checkRoom(w.instance.dataVolumesWith(w.volume), w.instance.traits); errors.Is(err, volumes.ErrNodeFull) {
		w.doubtType(w.instance.size, err)
		return err
	}
	if w.stuck++; w.stuck == maxStuckAttaches || w.options.Device != "" {
		return driverkit.Errorf(backoff.Blocked, "the volume stuck in attaching and was detached again; the instance may be over its volume limit or need a reboot")
	}
	return errReadAgain
}

// undo takes back an attach.
func (w *attach) undo(ctx context.Context, ours *attachment, reason detachReason) error {
	off, err := w.sendDetach(ctx, ours, reason)
	if err == nil && !off {
		return driverkit.Errorf(backoff.Conflict, "EC2 did not take back the attachment at %s", ours.device)
	}
	return err
}

// undoShownBy is when reads show a lost undo, if it ever reaches EC2.
func (w *write) undoShownBy(lost volumes.UnconfirmedWrite) time.Time {
	return lost.Since.Add(lateEffect + w.settings.maxReadLag)
}

// awaitLostUndo lets a lost detach land first. The client holds nothing back for
// it, since it knows only of an attach.
func (w *attach) awaitLostUndo(ctx context.Context) error {
	for _, earlier := range w.change.UnconfirmedWrites() {
		if earlier.Token != undoToken || string(earlier.Node) != w.node {
			continue
		}
		w.change.Progress("waiting for a lost detach")
		if err := backoff.Sleep(ctx, time.Until(w.undoShownBy(earlier))); err != nil {
			return err
		}
		w.expectStaleReads()
		w.change.ForgetWrite(earlier)
	}
	return nil
}

// forgetLandedUndos drops the lost detaches that can no longer arrive, on any node.
func (w *write) forgetLandedUndos() {
	for _, earlier := range w.change.UnconfirmedWrites() {
		if earlier.Token == undoToken && !time.Now().Before(w.undoShownBy(earlier)) {
			w.change.ForgetWrite(earlier)
		}
	}
}

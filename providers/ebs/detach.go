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
	"github.com/attachkit/attachkit/volumes"
)

func (j *job) detach(ctx context.Context) error {
	joined := false
	for {
		s, err := j.lookBeforeDetach(ctx)
		if err != nil {
			return err
		}
		shown := cmp.Or(s.volume.attachmentTo(j.node), s.instance.attachmentOf(j.volume))
		boot := s.instance.bootsFrom(shown) || s.instance.bootsFrom(s.instance.attachmentOf(j.volume))
		leaving := shown.state() == volumes.Detaching && !j.change.Force && !joined
		var off bool
		switch {
		case shown == nil && (j.pending || j.provesAbsence(s)):
			j.recordDetached("")
			off = true
		case shown != nil && s.instance == nil && j.doubt():
			continue
		case boot && s.instance == nil:
			return errNotListedYet
		case boot && !s.instance.ending():
			j.show(cmp.Or(s.instance.attachmentOf(j.volume), shown))
			return nil
		case boot:
			// Only the instance's termination may free it.
			j.change.Progress("the instance is terminating")
			off, err = j.awaitDetached(ctx, j.alreadyUnderWay(), shown)
		case leaving, j.pending && shown.state() == volumes.Detaching:
			joined = true
			j.change.Progress(shown.status)
			off, err = j.awaitDetached(ctx, j.alreadyUnderWay(), shown)
		case j.pending:
			j.pending = false
			return problem(backoff.Conflict, "EC2 accepted the detach, and shows the volume %s again", shown.status)
		default:
			off, err = j.takeOff(ctx, shown, "")
		}
		if err != nil {
			return err
		}
		if off {
			j.show(nil)
			return nil
		}
	}
}

// lookBeforeDetach reads the instance, which alone can tell a root volume, and
// the volume's side too unless the volume is plainly attached. If the sighting
// does not show the volume, two reads have missed it.
func (j *job) lookBeforeDetach(ctx context.Context) (sighting, error) {
	s, err := j.look(ctx, instanceSide)
	if err != nil || !j.pending && s.instance.attachmentOf(j.volume).state() == volumes.Attached {
		return s, err
	}
	next, err := j.look(ctx, volumeSide)
	if err == nil && next.volume.attachmentTo(j.node) == nil && !s.instance.witnesses() {
		next, err = j.look(ctx, volumeSide)
	}
	s.volume = next.volume
	return s, err
}

// provesAbsence reports whether a sighting that shows the volume on neither side
// needs no DetachVolume to back it. Both sides can lag behind an attach made a
// moment ago, perhaps by this process before it restarted.
func (j *job) provesAbsence(s sighting) bool {
	if write, ok := j.ledger.recentWrites(j.node)[j.volume]; ok && !write.forgotten(s.sent) && !s.instance.ending() {
		return !write.attached
	}
	return s.volume == nil || s.instance.nodeState() == volumes.NodeGone
}

// takeOff sends DetachVolume and waits for its end. shown is the attachment as
// last read, if it was there. With a device, EC2 detaches only from that name.
func (j *job) takeOff(ctx context.Context, shown *attachment, device string) (off bool, err error) {
	// The instance is always named, or a late request could hit the next holder.
	input := &ec2.DetachVolumeInput{VolumeId: &j.volume, InstanceId: &j.node}
	if device != "" {
		input.Device = &device
	}
	if j.change.Force {
		input.Force = aws.Bool(true)
	}
	sent, refusal := j.write(ctx, detachVolume, func(ctx context.Context) error {
		_, err := j.client.DetachVolume(ctx, input, noRetries)
		return err
	})
	switch code := codeOf(refusal); {
	case refusal == nil:
		return j.awaitDetached(ctx, sent, shown)
	case isNotAttached(refusal) && shown == nil:
		j.recordDetached("")
		return true, nil
	case isRootVolumeRefusal(refusal), !isNotAttached(refusal) && code != codeIncorrectState && code != codeInstanceState:
		return false, refusal
	}
	// The detach is over, under way or impossible. The reads tell which.
	j.distrustReads()
	if off, err = j.awaitDetached(ctx, j.alreadyUnderWay(), shown); off || err != nil {
		return off, err
	}
	// The SDK's error alone is kept: the reads have disproved a "not found".
	cause, _ := errors.AsType[*smithy.OperationError](refusal)
	code, message := apiError(refusal)
	text := fmt.Sprintf("EC2 shows the volume attached, and refused to detach it: %s: %s", code, message)
	return false, backoff.Mark(volumes.NewError(nil, text, cause), backoff.Conflict)
}

// awaitDetached polls until both sides show the volume off the node, or until a
// read that can be trusted shows that it is not leaving.
func (j *job) awaitDetached(ctx context.Context, began time.Time, shown *attachment) (off bool, err error) {
	var absentSince time.Time
	err = j.watch(ctx, volumeSideConfirmed, began, func(s sighting) bool {
		if a := s.volume.attachmentTo(j.node); a != nil {
			shown, absentSince = a, time.Time{}
			j.change.Progress(a.status)
			staying := a.state() == volumes.Attached || a.state() == volumes.Attaching
			return staying && j.trusted() && !j.instance.ending()
		}
		if absentSince.IsZero() {
			absentSince = s.sent
			if !s.instance.witnesses() {
				return false
			}
		}
		if a := s.instance.attachmentOf(j.volume); a != nil {
			// The instance's side is overruled only by a run of reads.
			shown, off = a, s.sent.Sub(absentSince) >= j.settings.maxReadLag
		} else {
			// Reads that have never shown the attachment may all be from before it.
			off = (shown != nil || j.trusted()) && !j.mayPredateOurAttach(s)
		}
		return off
	})
	if off {
		j.recordDetached(cmp.Or(shown, &attachment{}).device)
	}
	return off, err
}

// mayPredateOurAttach is true of a read so soon after this driver's attach that
// both of its sides could be from before it.
func (j *job) mayPredateOurAttach(s sighting) bool {
	write := j.ledger.recentWrites(j.node)[j.volume]
	began := write.shownBy.Add(-j.settings.maxReadLag)
	return write.attached && s.sent.Sub(began) < j.settings.shortestStay
}

func (j *job) recordDetached(device string) {
	j.pending = false
	j.ledger.recordWrite(j.node, j.volume, recentWrite{shownBy: time.Now().Add(j.settings.maxReadLag)})
	if device != "" {
		j.ledger.settle(j.node, device, j.volume)
	}
}

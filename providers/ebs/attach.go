package ebs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// Bounds on what one Apply tries before it hands the change back.
const (
	maxClashes       = 16
	maxStuckAttaches = 3
	maxInUseRefusals = 3
)

// maxHolders is how many instances a Multi-Attach volume takes.
const maxHolders = 16

// lateEffect is how long a lost request may take to reach EC2.
const lateEffect = 30 * time.Second

// errLookAgain ends a step that leaves the attach undecided.
var errLookAgain = errors.New("look again")

type attachJob struct {
	*job
	options AttachOptions

	// inUse is EC2's refusal, for as long as no read has explained it.
	inUse error
	// lastHolders is what the previous look said of other holders.
	lastHolders *[]volumes.NodeID
	// attachingSince is when the attach that is being waited for began.
	attachingSince time.Time

	clashes, stuck, inUseRefusals int
}

func (j *attachJob) run(ctx context.Context) error {
	j.options, _ = attachOptions(j.change.Intent) // Check has passed them.
	if wait := time.Until(j.ledger.lostUndoShownBy(j.node, j.volume)); wait > 0 {
		j.change.Progress("waiting for a lost detach")
		if err := backoff.Sleep(ctx, wait); err != nil {
			return err
		}
		j.distrustReads()
	}
	for {
		s, err := j.look(ctx, bothSides)
		if err == nil {
			err = j.step(ctx, s)
		}
		if !errors.Is(err, errLookAgain) {
			return err
		}
	}
}

// step does what one sighting of both sides calls for.
func (j *attachJob) step(ctx context.Context, s sighting) error {
	if err := j.checkBothExist(s); err != nil {
		return err
	}
	ours, mapped := s.volume.attachmentTo(j.node), s.instance.attachmentOf(j.volume)
	// A write cannot settle what the reads leave open if EC2 has just refused one,
	// or if it would go through although another node has the volume.
	mustRead := j.inUse != nil || ours != nil && s.volume.multiAttach && !j.change.Shared
	switch state := ours.state(); {
	case s.instance.bootsFrom(mapped):
		j.show(mapped)
		return nil
	case ours == nil && mapped != nil && j.pending && j.doubt():
		return errLookAgain
	case ours == nil && j.pending:
		j.pending = false
		return problem(backoff.Transient, "EC2 accepted the attach and then dropped it; if the volume is encrypted, check access to its KMS key")
	case ours == nil:
		if err := j.checkHolders(s); err != nil {
			return err
		}
	case j.ledger.justDetached(j.node, j.volume, s.sent):
		// The read is probably from before our detach.
	case state == volumes.Attached:
		if j.pending || mustRead && j.trusted() || mapped != nil && mapped.device == ours.device && mapped.state() != volumes.Detaching {
			return j.succeed(ours, time.Now())
		}
	case state == volumes.Attaching:
		if mapped.state() == volumes.Attached {
			j.attachingSince = time.Now() // Not stuck, if the instance has it.
		} else if j.isStuck(ours) {
			return j.unstick(ctx, ours)
		}
		j.change.Progress(ours.status)
		return j.await(ctx, j.alreadyUnderWay(), ours.device, ours.began)
	default:
		j.change.Progress("an earlier detach is " + ours.status)
		j.inUse, j.pending = nil, false
		if _, err := j.awaitDetached(ctx, j.alreadyUnderWay(), ours); err != nil {
			return err
		}
		return errLookAgain
	}
	if mustRead && j.doubt() {
		return errLookAgain
	}
	return j.send(ctx, s.instance)
}

// checkBothExist gives a new instance or volume time to appear in reads.
func (j *attachJob) checkBothExist(s sighting) error {
	var err error
	switch {
	case s.instance == nil:
		missingSince := j.directory.lookup(j.node).missingSince
		if (missingSince.IsZero() || s.sent.Sub(missingSince) < j.settings.maxReadLag) && j.doubt() {
			return errLookAgain
		}
		j.show(nil)
		err = volumes.ErrNodeNotFound
	case s.instance.ending():
		j.show(nil)
		err = volumes.NewError(volumes.ErrNodeNotFound, "the instance is "+string(s.instance.state), nil)
	case (s.volume == nil || s.volume.state == types.VolumeStateCreating) && j.doubt():
		return errLookAgain
	case s.volume == nil, s.volume.state == types.VolumeStateDeleting, s.volume.state == types.VolumeStateDeleted:
		err = volumes.ErrVolumeNotFound
	case s.volume.state == types.VolumeStateError:
		err = volumes.NewError(volumes.ErrIncompatible, `the volume is in the "error" state`, nil)
	default:
		return nil
	}
	j.pending = false
	return err
}

// checkHolders refuses a volume that other nodes have. It takes two looks that
// agree to refuse one, and also to pass a Multi-Attach volume as free, since EC2
// would not refuse a second holder for that.
func (j *attachJob) checkHolders(s sighting) error {
	if s.volume.multiAttach && j.change.Shared && len(s.volume.attachments) < maxHolders {
		return nil
	}
	holders, previous := j.otherHolders(s.volume), j.lastHolders
	j.lastHolders = &holders
	agreed := previous != nil && slices.Equal(*previous, holders)
	if len(s.volume.attachments) == 0 {
		if s.volume.multiAttach && !agreed {
			return errLookAgain
		}
		return nil
	}
	staying := slices.ContainsFunc(s.volume.attachments, func(a attachment) bool {
		return a.state() != volumes.Detaching && !j.ledger.justDetached(a.instance, j.volume, s.sent)
	})
	if (!staying || !agreed && j.inUse == nil) && j.doubt() {
		return errLookAgain
	}
	return &volumes.HeldError{Holders: holders, Cause: j.inUse}
}

func (j *attachJob) otherHolders(v *volume) []volumes.NodeID {
	var holders []volumes.NodeID
	for _, a := range v.attachments {
		if holder := cmp.Or(a.instance, a.service); holder != "" && holder != j.node {
			holders = append(holders, volumes.NodeID(holder))
		}
	}
	slices.Sort(holders)
	return holders
}

func (j *attachJob) send(ctx context.Context, i *instance) error {
	if j.inUseRefusals == maxInUseRefusals {
		return &volumes.HeldError{Cause: j.inUse}
	}
	device, err := j.ledger.reserve(i, j.volume, j.options.Device)
	if err != nil {
		return err
	}
	input := &ec2.AttachVolumeInput{VolumeId: &j.volume, InstanceId: &j.node, Device: &device}
	if j.options.CardIndex != 0 {
		input.EbsCardIndex = &j.options.CardIndex
	}
	var began time.Time
	sent, err := j.write(ctx, attachVolume, func(ctx context.Context) error {
		j.ledger.forgetWrite(j.node, j.volume)
		out, err := j.client.AttachVolume(ctx, input, noRetries)
		if err == nil {
			began = aws.ToTime(out.AttachTime)
		}
		return err
	})
	j.ledger.unreserve(j.node, device, err == nil || errors.Is(err, volumes.ErrUnconfirmed))
	j.inUse, j.lastHolders = nil, nil

	switch code := codeOf(err); {
	case err == nil:
		j.attachingSince = sent
		return j.await(ctx, sent, device, began)
	case code == codeVolumeInUse:
		j.inUse = err
		j.inUseRefusals++
		j.distrustReads()
		return errLookAgain
	case isDeviceClash(err):
		j.ledger.quarantine(j.node, device, j.volume)
		if j.clashes++; j.clashes == maxClashes || j.options.Device != "" {
			return backoff.Mark(err, backoff.Conflict)
		}
		return errLookAgain
	case (code == codeVolumeNotFound || code == codeInstanceNotFound) && j.doubt():
		// A read has just shown it, so it may be too new for the write to find.
		return errLookAgain
	}
	return err
}

// await polls an attach that EC2 says began at the given time, under device.
func (j *attachJob) await(ctx context.Context, sent time.Time, device string, began time.Time) error {
	// Describes round the time down, and an earlier attachment is older than this.
	notBefore := began.Truncate(time.Second).Add(-time.Second)
	var attached *attachment
	var rivals []volumes.NodeID
	err := j.watch(ctx, volumeSide, sent, func(s sighting) bool {
		ours := s.volume.attachmentTo(j.node)
		switch {
		case ours.state() == volumes.Attaching:
			j.change.Progress(ours.status)
			return ours.device == device && j.isStuck(ours) || ours.device != device && j.trusted()
		case ours.state() != volumes.Attached:
			return j.trusted()
		case !j.trusted() && (ours.device != device || ours.began.Before(notBefore)):
			return false
		case j.lostRace(s.volume, ours) && (rivals == nil || !j.trusted()):
			rivals = j.otherHolders(s.volume)
			return false
		case !j.lostRace(s.volume, ours):
			rivals = nil
		}
		attached = ours
		return true
	})
	switch {
	case err != nil:
		return err
	case attached == nil:
		return errLookAgain
	case rivals != nil:
		return cmp.Or(j.undo(ctx, attached), error(&volumes.HeldError{Holders: rivals}))
	}
	return j.succeed(attached, j.attachingSince)
}

// lostRace reports that another writer attached a Multi-Attach volume between
// our look and our write, although the request does not allow sharing.
func (j *attachJob) lostRace(v *volume, ours *attachment) bool {
	return v.multiAttach && !j.change.Shared && slices.ContainsFunc(v.attachments, func(a attachment) bool {
		return a.instance != j.node && !a.began.After(ours.began)
	})
}

// succeed closes the change. Reads from before began do not show the attachment.
func (j *attachJob) succeed(ours *attachment, began time.Time) error {
	j.pending = false
	j.ledger.settle(j.node, ours.device, j.volume)
	if wanted := j.options.Device; wanted != "" && slotOf(wanted) != slotOf(ours.device) {
		return volumes.NewError(volumes.ErrIncompatible, fmt.Sprintf("the volume is attached as %s, not %s", ours.device, wanted), nil)
	}
	j.ledger.recordWrite(j.node, j.volume, recentWrite{attached: true, shownBy: began.Add(j.settings.maxReadLag)})
	j.show(ours)
	return nil
}

// isStuck goes by EC2's own time for an attach that an earlier process sent.
func (j *attachJob) isStuck(ours *attachment) bool {
	if j.attachingSince.IsZero() {
		j.attachingSince = time.Now()
		if !ours.began.IsZero() && ours.began.Before(j.attachingSince) {
			j.attachingSince = ours.began
		}
	}
	return j.trusted() && j.lastRead.Sub(j.attachingSince) >= j.settings.stuckAfter
}

// unstick frees a volume whose device name the guest probably still holds.
func (j *attachJob) unstick(ctx context.Context, ours *attachment) error {
	j.change.Progress("stuck attaching as " + ours.device)
	j.ledger.quarantine(j.node, ours.device, j.volume)
	if err := j.undo(ctx, ours); err != nil {
		return err
	}
	j.attachingSince, j.inUse = time.Time{}, nil
	if j.stuck++; j.stuck == maxStuckAttaches || j.options.Device != "" {
		return problem(backoff.Blocked, "the volume stuck in attaching and was detached again; the instance may be over its volume limit or need a reboot")
	}
	return errLookAgain
}

// undo takes back an attach. It names the device, so that a request that arrives
// late cannot end an attachment under another name. It can still end this one,
// and the client holds nothing back for it, since it knows only of an attach.
func (j *attachJob) undo(ctx context.Context, ours *attachment) error {
	off, err := j.takeOff(ctx, ours, ours.device)
	if errors.Is(err, volumes.ErrUnconfirmed) {
		j.ledger.recordLostUndo(j.node, j.volume, time.Now().Add(lateEffect+j.settings.maxReadLag))
	}
	if err == nil && !off {
		return problem(backoff.Conflict, "EC2 did not take back the attachment at %s", ours.device)
	}
	return err
}

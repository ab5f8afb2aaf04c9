package ebs

import (
	"context"
	"errors"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// gatherWindow lets writes that start together share their first read.
	gatherWindow     = time.Millisecond
	firstRereadPause = 250 * time.Millisecond
	maxPollInterval  = 2 * time.Second
)

// usualPolls are the ages at which a write is polled by default. EC2 takes 1 to
// 4 s. The gaps shrink as the end grows likelier, which gives the least delay
// for three polls on average.
var usualPolls = []time.Duration{
	1770 * time.Millisecond, 2410 * time.Millisecond, 2950 * time.Millisecond, 3390 * time.Millisecond,
	3730 * time.Millisecond, 3970 * time.Millisecond, 4050 * time.Millisecond,
}

// nextPoll returns the age at which to poll a write that was last polled at age.
func (s *settings) nextPoll(age time.Duration) time.Duration {
	if s.pollInterval == 0 {
		for _, at := range usualPolls {
			if at > age {
				return at
			}
		}
	}
	return age + max(s.pollInterval, min(age/6, maxPollInterval))
}

// job carries one change through one Apply.
//
// Its rule is that a write is skipped only if both sides of EC2 show the work
// done. Otherwise the write is sent: its answer, unlike a read's, is never stale.
type job struct {
	*Driver
	poller       *poller
	change       *volumes.Change
	node, volume string

	// instance is the node as last read, and lastRead when the last read was sent.
	instance *instance
	lastRead time.Time
	// pending means that EC2 accepted a write whose end has not been seen.
	pending bool
	// Reads sent before trustFrom may be from before the last thing that happened.
	trustFrom time.Time
	pause     time.Duration
}

func newJob(d *Driver, p *poller, node string, change *volumes.Change) *job {
	j := &job{Driver: d, poller: p, change: change, node: node, volume: string(change.Volume)}
	j.distrustReads()
	return j
}

func (j *job) run(ctx context.Context) {
	write, work := attachVolume, (&attachJob{job: j}).run
	if j.change.Action == volumes.ActionDetach {
		write, work = detachVolume, j.detach
	}
	var err error
	if !j.change.Resumed { // A resumed change may need no write.
		err = j.poller.gate.Cooldown(j.call(write, j.node))
	}
	if err == nil {
		err = work(ctx)
	}
	if err == nil || ctx.Err() != nil {
		return // The client words the error of an Apply that was cut short.
	}
	if j.pending && !errors.Is(err, volumes.ErrUnconfirmed) {
		err = backoff.Mark(volumes.NewError(volumes.ErrUnconfirmed, err.Error(), err), backoff.ClassOf(err))
	}
	j.change.Fail(err)
}

// show has the client judge the change by the given attachment, or its absence.
func (j *job) show(a *attachment) {
	view := j.view(j.node, j.instance)
	if a != nil {
		view.Disks = []volumes.Disk{j.instance.disk(a)}
	}
	j.pending = false
	j.change.Observe(view)
}

func (j *job) distrustReads() {
	j.trustFrom, j.pause = time.Now().Add(j.settings.maxReadLag), 0
}

// trusted reports whether the last read was too late to be from before the job
// began, or before its last write.
func (j *job) trusted() bool { return !j.lastRead.Before(j.trustFrom) }

// doubt reports whether the last read may have been stale, and if so delays the
// next look.
func (j *job) doubt() bool {
	j.pause = min(max(2*j.pause, firstRereadPause), maxPollInterval, time.Until(j.trustFrom))
	return !j.trusted()
}

// look reads now, or after the pause that doubt set. While a write is pending, a
// failed read is tried again.
func (j *job) look(ctx context.Context, want sides) (sighting, error) {
	pause := max(j.pause, gatherWindow)
	for {
		s, err := j.read(ctx, &look{sides: want, due: time.Now().Add(pause)})
		if err != nil || s.err == nil {
			return s, err
		}
		if !j.pending {
			return s, s.err
		}
		pause = maxPollInterval
	}
}

// watch polls something that began at the given time until done accepts a
// sighting. A failed poll is tried again, since EC2 carries on regardless.
func (j *job) watch(ctx context.Context, want sides, began time.Time, done func(sighting) bool) error {
	age := time.Duration(0)
	for {
		// A failed poll, or a write that was slow to return, skips the polls it missed.
		age = j.settings.nextPoll(max(age, time.Since(began)-firstRereadPause))
		young := age <= usualPolls[len(usualPolls)-1]+maxPollInterval
		s, err := j.read(ctx, &look{sides: want, due: began.Add(age), poll: true, young: young})
		if err != nil {
			return err
		}
		if s.err != nil {
			j.change.Progress("cannot poll: " + s.err.Error())
		} else if done(s) {
			return nil
		}
		age = s.sent.Sub(began)
	}
}

// alreadyUnderWay is the start to assume for a write that someone else sent, so
// that its first poll comes soon.
func (j *job) alreadyUnderWay() time.Time {
	return time.Now().Add(firstRereadPause - j.settings.nextPoll(0))
}

// read fails only if there is no point in going on. A failed read is the
// sighting's error.
func (j *job) read(ctx context.Context, l *look) (sighting, error) {
	if closed := j.change.Observe(volumes.NodeView{}); closed {
		return sighting{}, volumes.ErrWithdrawn
	}
	l.node, l.volume = j.node, j.volume
	s := j.poller.read(ctx, l)
	if s.err == nil {
		j.lastRead = s.sent
		if l.sides != volumeSide && (l.sides != volumeSideConfirmed || s.volume.attachmentTo(j.node) == nil) {
			j.instance = s.instance
		}
	}
	return s, ctx.Err()
}

// write sends one request, and returns when it left.
func (j *job) write(ctx context.Context, a action, send func(context.Context) error) (sent time.Time, err error) {
	j.poller.countWrite(1)
	defer j.poller.countWrite(-1)
	err = j.poller.gate.Write(ctx, j.call(a, j.node), []*volumes.Change{j.change}, func(ctx context.Context, _ []*volumes.Change) error {
		sent = time.Now()
		return classify(a, send(ctx))
	})
	if err == nil {
		j.pending = true
		j.distrustReads()
	}
	return sent, err
}

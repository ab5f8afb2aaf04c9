package ebs

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// lateEffect is how long a lost request may take to reach EC2. AWS gives no bound, so
	// it is the client's default.
	lateEffect = 30 * time.Second
	// A write may start from another's read of a running instance; no result rests
	// on it. An attach needs it only to choose a name, which EC2 checks. A detach
	// needs it to show that the volume is not the root, which it can become only
	// by way of a stop, a detach and an attach.
	attachReuse, detachReuse = 10 * time.Minute, 30 * time.Second
	// maxExclusiveWait is how long an exclusive attach of a Multi-Attach volume may wait for
	// quota. It is as long as a read may lag anyway, by default.
	maxExclusiveWait = 5 * time.Second
	// A read that may have been stale is repeated after a pause, which doubles from the
	// first of these to the second. Most lag is short, and the default then takes five reads.
	firstRereadPause, maxRereadPause = 250 * time.Millisecond, 2 * time.Second
)

// attempt is one Apply.
type attempt struct {
	*Driver
	gate  *volumes.Gate
	node  string
	began time.Time
}

// Apply implements [volumes.Driver]. EC2 has no bulk write, so the changes run
// side by side, each to its own end.
func (d *Driver) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	a := &attempt{Driver: d, gate: gate, node: string(batch.Node()), began: time.Now()}
	err := driverkit.Each(ctx, batch.Open(), 0, func(ctx context.Context, change *volumes.Change) error {
		(&write{attempt: a, change: change, volume: string(change.Volume)}).run(ctx)
		return nil
	})
	return cmp.Or(ctx.Err(), err)
}

// write carries one change through an attempt.
//
// Its rule is that a request is skipped only if both sides of EC2 show the work
// done. Otherwise it is sent: its answer, unlike a read's, is never stale.
type write struct {
	*attempt
	change *volumes.Change
	volume string

	// instance is the node as last read, by a request sent at instanceAt. That is
	// before the attempt began if another write's read was reused.
	instance   *instance
	instanceAt time.Time
	// readAt is when the last read of either side was sent.
	readAt time.Time
	// pending means that EC2 accepted a request whose end has not been seen.
	pending bool
	// Reads sent before freshFrom may be from before the last thing that happened.
	freshFrom time.Time
	// rereading means that the write is waiting for freshFrom, with pause between its reads.
	rereading bool
	pause     time.Duration
}

func (w *write) action() action {
	if w.change.Action == volumes.ActionDetach {
		return detachVolume
	}
	return attachVolume
}

func (w *write) run(ctx context.Context) {
	work := (&attach{write: w}).run
	if w.action() == detachVolume {
		work = w.detach
	}
	w.forgetLandedUndos()
	var err error
	if !w.change.Resumed { // A resumed change may need no request.
		err = w.gate.Cooldown(w.call(w.action(), w.node))
	}
	if err == nil {
		w.expectStaleReads()
		err = work(ctx)
	}
	if err == nil || ctx.Err() != nil {
		return // The client words the error of an Apply that was cut short.
	}
	if w.pending {
		err = volumes.Unconfirmed(err)
	}
	w.change.Fail(err)
}

// observe has the client judge the change by the given attachment, or its absence.
func (w *write) observe(a *attachment) {
	view := w.view(w.node, w.instance, slices.MinFunc([]time.Time{w.instanceAt, w.readAt}, time.Time.Compare))
	if a != nil {
		view.Disks = []volumes.Disk{w.instance.disk(a)}
	}
	w.pending = false
	w.change.Observe(view)
}

func (w *write) expectStaleReads() {
	w.freshFrom, w.rereading, w.pause = time.Now().Add(w.settings.maxReadLag), false, 0
}

// readIsFresh reports whether the last read was too late to be from before the write
// began, or before its last request.
func (w *write) readIsFresh() bool { return !w.readAt.Before(w.freshFrom) }

// retryStaleRead reports whether the last read may have been stale, and if so delays the
// next.
func (w *write) retryStaleRead() bool {
	w.pause = min(max(2*w.pause, firstRereadPause), maxRereadPause, time.Until(w.freshFrom))
	w.rereading = !w.readIsFresh()
	return w.rereading
}

// ridesOut reports whether to repeat a read that failed. A new attempt would wait out the
// lag from the start, so a reread is repeated for as long as that would take.
func (w *write) ridesOut(err error) bool {
	class := backoff.ClassOf(err)
	mayPass := class == backoff.Transient || class == backoff.Throttled
	quickerThanRestart := w.rereading && time.Since(w.freshFrom) < w.settings.maxReadLag
	return mayPass && quickerThanRestart
}

// reuseInstance takes another write's recent read of the node, if it was running
// and this driver has not moved the volume since. It reports whether it did.
func (w *write) reuseInstance(maxAge time.Duration) bool {
	i, ok := w.lastRead.Get(w.node)
	if !ok || w.change.Resumed {
		return false
	}
	recent := time.Since(i.readAt) <= maxAge
	steady := i.nodeState() == volumes.NodeRunning && i.listsAll()
	mayPredateOurs := w.history.of(w.node)[w.volume].shownBy.After(i.readAt)
	if !recent || !steady || mayPredateOurs {
		return false
	}
	w.instance, w.instanceAt = i, i.readAt
	return true
}

// readInstancesForWrites keeps what it reads, for other writes to reuse.
func (d *Driver) readInstancesForWrites(ctx context.Context, gate *volumes.Gate, ids []string) map[string]batching.Result[*instance] {
	results := make(map[string]batching.Result[*instance], len(ids))
	d.readInstances(ctx, gate, slices.Sorted(slices.Values(ids)), func(id string, i *instance, err error) {
		results[id] = batching.Result[*instance]{Value: i, Err: err}
		if i == nil {
			d.lastRead.Delete(id)
		} else {
			d.lastRead.Put(id, i, attachReuse)
		}
	})
	return results
}

func (w *write) readInstance(ctx context.Context) error {
	reading := w.instanceReads.Read(ctx, w.gate, w.node, 0)
	if reading.Err == nil {
		w.instance, w.instanceAt = reading.Value, reading.Sent
	}
	return reading.Err
}

// sides says which of EC2's two views of an attachment to read.
type sides int

const (
	instanceSide sides = 1 << iota
	volumeSide
	bothSides = instanceSide | volumeSide
)

// read reads now, or after the pause that retryStaleRead set. It returns the volume, and
// sets w.instance. While a request is pending, a failed read is tried again.
func (w *write) read(ctx context.Context, want sides) (*volume, error) {
	for pause := w.pause; ; pause = maxRereadPause {
		if err := backoff.Sleep(ctx, pause); err != nil {
			return nil, err
		}
		if w.change.Closed() {
			return nil, volumes.ErrWithdrawn
		}
		sent := time.Now()
		var v driverkit.Reading[*volume]
		var instanceErr error
		err := driverkit.Parallel(ctx, func(ctx context.Context) error {
			if want&volumeSide != 0 {
				v = w.volumeReads.Read(ctx, w.gate, w.volume, w.readSpacing())
			}
			return nil
		}, func(ctx context.Context) error {
			if want&instanceSide != 0 {
				instanceErr = w.readInstance(ctx)
			}
			return nil
		})
		if err = cmp.Or(err, v.Err, instanceErr); err == nil {
			w.readAt = sent
			return v.Value, nil
		}
		if !w.pending && !w.ridesOut(err) {
			return nil, err
		}
	}
}

// poll reads the volume until check ends the wait. began is when the request was
// sent, or zero for someone else's. A failed poll is repeated, since EC2 carries
// on regardless; check returns an error to fail one.
func (w *write) poll(ctx context.Context, began time.Time, check func(*volume) (driverkit.State, error)) error {
	op := driverkit.Operation{Began: began, Headroom: w.pollHeadroom}
	return w.volumeReads.Wait(ctx, w.gate, w.poller(), op, w.volume, func(reading driverkit.Reading[*volume]) (status driverkit.Status, err error) {
		if w.change.Closed() {
			return status, volumes.ErrWithdrawn
		}
		if err = reading.Err; err == nil {
			w.readAt = reading.Sent
			status.State, err = check(reading.Value)
		}
		if err != nil {
			w.change.Progress("cannot poll: " + err.Error())
			return driverkit.Status{}, nil
		}
		return status, nil
	})
}

// endedIf is the state of a poll that shows no success.
func endedIf(ended bool) driverkit.State {
	if ended {
		return driverkit.Ended
	}
	return driverkit.Running
}

// request is one AttachVolume or DetachVolume.
type request struct {
	action action
	// patience, unless it is zero, bounds the wait for quota. It is for a request that only
	// the last read makes safe, since EC2 would not refuse it if things had changed.
	patience time.Duration
	// do returns the status in EC2's reply.
	do func(context.Context) (status string, err error)
}

// send makes one request, and returns when it left. It returns errReadAgain if the
// request's patience ran out.
func (w *write) send(ctx context.Context, r request) (sent time.Time, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	inTime := func() bool { return true }
	if r.patience > 0 {
		expiry := time.AfterFunc(r.patience, func() { cancel(errReadAgain) })
		defer expiry.Stop()
		inTime = expiry.Stop
	}
	err = w.gate.Write(ctx, w.call(r.action, w.node), []*volumes.Change{w.change}, func(ctx context.Context, _ []*volumes.Change) error {
		if !inTime() {
			return backoff.Mark(errReadAgain, backoff.Conflict) // Its turn came as it expired.
		}
		sent = time.Now()
		status, err := r.do(ctx)
		if err == nil && status == "" {
			return errMalformed
		}
		return classify(r.action, err)
	})
	expired := errors.Is(context.Cause(ctx), errReadAgain) || errors.Is(err, errReadAgain)
	if expired {
		return sent, errReadAgain
	}
	if err == nil {
		w.pending = true
		w.expectStaleReads()
	} else if code := codeOf(err); code != "" && !isThrottleCode(code) {
		w.lastRead.Delete(w.node) // The instance may have changed.
	}
	return sent, err
}

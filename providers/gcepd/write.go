package gcepd

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"
	"google.golang.org/api/googleapi"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// A read that does not show a finished operation is repeated after firstReread,
	// doubling up to lastReread. Google gives no bound on the lag. These wait 16 s in all,
	// about as long as a slow operation, before the write is left to a new attempt.
	firstReread = 250 * time.Millisecond
	lastReread  = 8 * time.Second
)

var (
	errNotShown = driverkit.Errorf(backoff.Transient, "the node does not show what the cloud reported")
	errReplayed = conflict("an earlier attempt had already ended", nil)
)

// attempt is one call of Apply. Its changes run side by side, and share reads with
// each other and with other attempts.
//
// A change succeeds only on a read of the node that was sent after a listing, newer
// than the attempt, showed which operations could undo it, and after those ended.
// In the other order, one could finish between the two unseen. Unless the change's own
// operation has succeeded, a listing must also follow the read, which may have shown the
// effect of an operation that is still running, and could fail.
type attempt struct {
	*Driver
	gate  *volumes.Gate
	batch *volumes.Batch
	node  nodeRef
	began time.Time

	mu sync.Mutex
	// waits has a wait for each operation of someone else's, by name.
	waits map[string]*sharedWait
	// others is how many such operations are in the VM's queue.
	others int
}

// write is one attachDisk or detachDisk call. It does not change once it is sent.
type write struct {
	*volumes.Change
	disk              diskRef
	device, requestID string
	// deleteWithNode is the flag of a disk that is being detached.
	deleteWithNode bool
	// instanceID names the VM's incarnation, since one that is recreated keeps its name.
	instanceID uint64
	// source is the disk of an attach, as it was read beforehand.
	source *computepb.Disk
	// overLeftover marks an attach to a node that lists the disk and may have lost it by force.
	overLeftover bool
	// undo marks a detach that takes back the change's own attach.
	undo bool
}

func (w *write) verb() volumes.Action {
	if w.undo {
		return volumes.ActionDetach
	}
	return w.Action
}

// Apply makes a batch of changes to one VM, in parallel.
func (d *Driver) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	node, changes := splitNode(batch.Node()), batch.Open()
	a := &attempt{Driver: d, gate: gate, batch: batch, node: node, began: time.Now(), waits: map[string]*sharedWait{}}
	defer d.attempts.add(node, a)()
	return driverkit.Each(ctx, changes, 0, func(ctx context.Context, c *volumes.Change) error {
		// Once the batch has ended, the client knows best what to say of a change.
		if err := a.apply(ctx, c); err != nil && ctx.Err() == nil {
			c.Fail(err)
		}
		return ctx.Err()
	})
}

// apply closes a change, or returns the error to fail it with.
func (a *attempt) apply(ctx context.Context, c *volumes.Change) error {
	var w *write
	var err error
	// A change that was sent before may need nothing but a read.
	if sentBefore := c.Resumed || len(a.unconfirmedInTheWay(c)) > 0; !sentBefore {
		w, err = a.planQuickly(ctx, c)
	}
	if w == nil && err == nil && !c.Closed() {
		w, err = a.planAfterPending(ctx, c)
	}
	if w == nil {
		return err
	}
	op, err := a.operate(ctx, w)
	if err == nil {
		if err := a.keepExclusive(ctx, w); err != nil {
			return err
		}
		return a.confirm(ctx, w, true, nil)
	}
	refusal, class := refusalOf(err), backoff.ClassOf(err)
	lasting := class == backoff.Blocked || class == backoff.Permanent
	// Neither verb is idempotent: this is how GCE says that it was already done.
	alreadyDone := refusal.condition == noSuchDevice || refusal.isInUseBy(a.node)
	// Another writer may have made the same change, or the VM may be gone with its disks.
	mayBeAsWanted := refusal.condition == diskInUse || refusal.condition == noSuchResource ||
		refusal.condition == unexplained || errors.Is(err, errOperationUnknown)
	// An operation may have had its effect before it failed, and no retry would find that out.
	failedForGood := isDone(op) && lasting
	switch {
	case w.overLeftover:
		return a.refusedOverLeftover(ctx, w, err)
	case alreadyDone:
		return a.confirm(ctx, w, true, err)
	case mayBeAsWanted, failedForGood:
		return a.confirm(ctx, w, false, err)
	}
	return err
}

// shows reports whether the view has the volume on or off the node as wanted.
func shows(view *volumes.NodeView, intent volumes.Intent) bool {
	disk := findDisk(view, intent.Volume)
	if intent.Action == volumes.ActionDetach {
		return disk == nil
	}
	return disk != nil && disk.Err == nil
}

// filledByOthers reports that the VM's queue has no room however few writes are sent.
func (a *attempt) filledByOthers() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.others >= queueDepth
}

// asQueueFull recognises the refusal of a full queue whatever its text: a throttle that
// names no quota, on a VM that the listing showed to be full.
func (a *attempt) asQueueFull(call call, err error) error {
	if refusalOf(err).scope != call.scope(writeQuota).Name || !a.filledByOthers() {
		return err
	}
	cause, _ := errors.AsType[*googleapi.Error](err)
	return &refusal{error: conflict("node is busy: "+err.Error(), cause), condition: queueFull}
}

// operate sends a write and follows its operation to the end. It returns the
// operation too if that failed.
func (a *attempt) operate(ctx context.Context, w *write) (op *computepb.Operation, err error) {
	call := writeCall(a.node, w.verb())
	earlier, repeated := a.repeats(w)
	var sent time.Time
	err = a.gate.Write(ctx, call.Call, []*volumes.Change{w.Change}, func(ctx context.Context, _ []*volumes.Change) (err error) {
		w.remember("")
		sent = time.Now()
		op, err = a.conn.mutate(ctx, a.node, w)
		err = call.classify(err)
		a.conn.clients.note(err)
		return a.asQueueFull(call, err)
	})
	if err == nil {
		w.remember(op.GetName())
		replayed := repeated && isDone(op)
		if !isDone(op) {
			if op, err = a.follow(ctx, w, op.GetName(), sent); err != nil {
				return nil, volumes.Unconfirmed(err)
			}
		}
		if repeated {
			w.ForgetWrite(earlier)
		}
		if replayed {
			return nil, errReplayed // Its outcome may be long out of date.
		}
		err = call.operationError(op)
	}
	switch refusal := refusalOf(err); {
	case refusal.condition == queueFull:
		if !a.filledByOthers() {
			w.NarrowNode()
		}
		return op, backoff.After(err, busyPause)
	case refusal.scope != "" && op != nil:
		a.gate.Pause(refusal.scope, operationThrottlePause)
		return op, backoff.After(err, operationThrottlePause)
	}
	return op, err
}

func (a *attempt) follow(ctx context.Context, w *write, name string, sent time.Time) (*computepb.Operation, error) {
	defer a.running.add(a.node, w)()
	w.Progress("operation is running")
	poller := &a.attachPoller
	if w.verb() == volumes.ActionDetach {
		poller = &a.detachPoller
	}
	return a.await(ctx, a.node, name, poller, sent)
}

// confirm closes the change of a write that is over, by reading the node, or returns
// failure explained. That is nil if the operation succeeded. expected means that the
// cloud said the node is now as wanted.
func (a *attempt) confirm(ctx context.Context, w *write, expected bool, failure error) error {
	var view volumes.NodeView
	err := a.waitForPending(ctx, w.Change, a.began, w.requestID)
	for pause := firstReread; err == nil; pause *= 2 {
		var instanceID uint64
		view, instanceID, err = a.readNode(ctx, a.gate, a.node, w.Volume, readOptions{poll: true, listed: expected && pause == firstReread})
		// If the change's own operation failed, what the node shows is someone else's doing,
		// and that operation may still be running and fail in its turn.
		doneByAnother := err == nil && failure != nil && shows(&view, w.Intent)
		if doneByAnother {
			if overlapped, err := a.waitForOverlapping(ctx, w.Change, &view, true); overlapped || err != nil {
				return cmp.Or(err, errKeptBusy)
			}
		}
		if err == nil && w.Observe(view) {
			return nil
		}
		// Reads that lag, or fail for a moment, are worth repeating. A VM that was
		// recreated will never show the change.
		class := backoff.ClassOf(err)
		mayLag := err == nil && instanceID == w.instanceID
		mayShow := mayLag || class == backoff.Transient || class == backoff.Throttled
		if !expected || !mayShow || pause > lastReread {
			break
		}
		err = backoff.Sleep(ctx, pause)
	}
	switch refusal := refusalOf(failure); {
	case expected && err != nil:
		return volumes.Unconfirmed(err)
	case failure == nil:
		return volumes.Unconfirmed(errNotShown)
	case refusal.condition == diskInUse && !expected && w.Action == volumes.ActionAttach:
		return a.heldError(ctx, w.disk, failure)
	case refusal.condition == unexplained && w.Action == volumes.ActionAttach && err == nil:
		return a.explain(ctx, w, &view, failure)
	case refusal.condition == noSuchResource && collectionOf(refusal.message) == "instances":
		return cmp.Or(err, conflict("the node was recreated during the change", failure))
	}
	return failure
}

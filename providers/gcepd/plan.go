package gcepd

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// maxRechecks bounds the reads of a node that others' operations keep overlapping. After
// so many the VM is plainly busy, and the client's backoff does better than another read.
const maxRechecks = 3

var errKeptBusy = conflict("node is busy: other operations kept changing its disks", nil)

// planQuickly makes the reads before a write all at once. That is enough to start a
// write, but not to find that none is needed, so it returns none if the change may
// already be done or an operation is in its way.
func (a *attempt) planQuickly(ctx context.Context, c *volumes.Change) (*write, error) {
	// Among other writes, the last listing will do for now, and they will share a
	// newer one when they are confirmed.
	since := a.began
	if a.running.nodesNear(a.node) > 0 {
		since = since.Add(-lateEffect)
	}
	var ops []nodeOperation
	var view volumes.NodeView
	var listErr, viewErr, sourceErr error
	w := &write{Change: c}
	err := driverkit.Parallel(ctx, func(ctx context.Context) error {
		ops, listErr = a.operationsOn(ctx, a.node, since, false)
		return nil
	}, func(ctx context.Context) error {
		view, w.instanceID, viewErr = a.readNode(ctx, a.gate, a.node, c.Volume, readOptions{listed: true})
		return nil
	}, func(ctx context.Context) error {
		if c.Action == volumes.ActionAttach {
			w.disk, w.source, sourceErr = a.findSource(ctx, a.gate, c.Intent, false, a.node)
		}
		return nil
	})
	switch {
	case err != nil || viewErr != nil:
		return nil, cmp.Or(err, viewErr)
	case view.State == volumes.NodeGone:
		c.Observe(view)
		return nil, nil
	case listErr != nil:
		return nil, listErr
	}
	// A former leader's detach may be queued, and would run after this attach.
	couldBeUndone := len(a.conflicting(c, ops, "")) > 0
	// An operation may have ended between the read and the listing, and overturned the read.
	seemsDone := shows(&view, c.Intent)
	if couldBeUndone || seemsDone {
		return nil, nil
	}
	if refusedByView := c.Observe(view); refusedByView {
		return nil, nil
	}
	if sourceErr != nil {
		return nil, sourceErr
	}
	// The disk that has the name may be on its way out, which a read at rest will show.
	if deviceTaken := c.Action == volumes.ActionAttach && deviceHolder(&view, w.disk) != nil; deviceTaken {
		return nil, nil
	}
	if rivals, err := a.rivalAttaches(ctx, w, since); len(rivals) > 0 || err != nil {
		return nil, err
	}
	return a.plan(w, &view)
}

// planAfterPending waits for the operations that could undo a change, and reads the
// node. It returns no write if that closes the change.
func (a *attempt) planAfterPending(ctx context.Context, c *volumes.Change) (*write, error) {
	earlierAttach := a.unconfirmedAttachHere(c)
	if err := a.waitForEarlier(ctx, c); err != nil {
		return nil, err
	}
	w := &write{Change: c}
	view, err := a.readAtRest(ctx, w)
	if err == nil && c.Action == volumes.ActionAttach {
		w.overLeftover, err = a.doubtEntry(ctx, c, &view, earlierAttach)
	}
	if err != nil {
		return nil, err
	}
	if !w.overLeftover && c.Observe(view) {
		return nil, nil
	}
	if c.Action == volumes.ActionAttach {
		if err := a.findSourceAfterRivals(ctx, w); err != nil {
			return nil, err
		}
	}
	return a.plan(w, &view)
}

// readAtRest returns a view of the node that no pending operation could overturn. The read
// is a get, in case lists lag.
func (a *attempt) readAtRest(ctx context.Context, w *write) (view volumes.NodeView, err error) {
	if err := a.waitForPending(ctx, w.Change, a.began, ""); err != nil {
		return view, err
	}
	for range maxRechecks + 1 {
		view, w.instanceID, err = a.readNode(ctx, a.gate, a.node, w.Volume, readOptions{})
		// A write is confirmed on its own, so the read before it need not be at rest.
		writeFollows := !shows(&view, w.Intent)
		if writeFollows || err != nil {
			return view, err
		}
		if overlapped, err := a.waitForOverlapping(ctx, w.Change, &view, false); !overlapped || err != nil {
			return view, err
		}
	}
	return view, errKeptBusy
}

// plan gives a write its device and its request ID.
func (a *attempt) plan(w *write, view *volumes.NodeView) (*write, error) {
	if w.Action == volumes.ActionDetach {
		// A detach names only the device, so a guess could hit another disk.
		disk := findDisk(view, w.Volume)
		if disk == nil || disk.Attachment.Device == "" {
			return nil, errWrongReply("an instance that names the disk's device")
		}
		w.disk, w.device, w.deleteWithNode = splitDisk(disk.Key), disk.Attachment.Device, disk.Attachment.DeleteWithNode
	} else if holder := deviceHolder(view, w.disk); holder != nil {
		if a.isDetaching(holder.Key) {
			return nil, conflict("the device name is in use until a detach ends", nil)
		}
		return nil, errDeviceTaken(w.disk)
	} else {
		w.device = w.disk.deviceName()
	}
	w.requestID = newRequestID(w.disk, w.device)
	if earlier, ok := a.repeats(w); ok {
		w.requestID = parseToken(earlier.Token).requestID
	}
	return w, nil
}

// isDetaching reports whether this driver is taking a disk of this name off the node.
func (a *attempt) isDetaching(disk volumes.VolumeKey) bool {
	detaches := func(c *volumes.Change) bool {
		return c.Action == volumes.ActionDetach && lastSegment(string(c.Volume)) == lastSegment(string(disk))
	}
	return slices.ContainsFunc(a.batch.Open(), detaches) ||
		slices.ContainsFunc(a.running.on(a.node), func(w *write) bool { return detaches(w.Change) })
}

// token is what the client keeps of a write whose outcome is unknown. The operation
// is empty if the reply was lost, and the device if the write was an undo.
type token struct{ requestID, operation, device string }

func (t token) String() string { return t.requestID + " " + t.operation + " " + t.device }

func parseToken(text string) (t token) {
	t.requestID, text, _ = strings.Cut(text, " ")
	t.operation, t.device, _ = strings.Cut(text, " ")
	return t
}

func (w *write) remember(operation string) {
	t := token{w.requestID, operation, w.device}
	if w.undo {
		t.device = ""
	}
	w.SetToken(t.String())
}

// repeats returns the unconfirmed write that says the same as w. Sent again with the
// same request ID, it takes effect once however many copies arrive.
func (a *attempt) repeats(w *write) (volumes.UnconfirmedWrite, bool) {
	for _, earlier := range w.UnconfirmedWrites() {
		was := earlier.Intent
		sameDevice := earlier.Node == a.batch.Node() && parseToken(earlier.Token).device == w.device
		sameChange := was.Action == w.Action && was.ReadOnly == w.ReadOnly && was.Force == w.Force
		// An undo under the attach's ID would only get the attach's operation back.
		if sameDevice && sameChange && !w.undo {
			return earlier, true
		}
	}
	return volumes.UnconfirmedWrite{}, false
}

// deviceHolder returns the other disk that has the device name that ref needs.
func deviceHolder(view *volumes.NodeView, ref diskRef) *volumes.Disk {
	for i := range view.Disks {
		if disk := &view.Disks[i]; disk.Attachment.Device == ref.deviceName() && disk.Key != ref.key() {
			return disk
		}
	}
	return nil
}

func errDeviceTaken(ref diskRef) error {
	return incompatible("another disk has the device name " + ref.deviceName() + "; detach that one first")
}

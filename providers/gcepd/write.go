package gcepd

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// stallPerOperation, times the operations still running, is how long finished
	// ones wait for another to finish before they get a read of their own.
	stallPerOperation = 2 * time.Second
	// A read that does not show a finished operation is repeated after firstReread,
	// doubling up to lastReread.
	firstReread = 250 * time.Millisecond
	lastReread  = 8 * time.Second
)

var errNotShown = errors.New("the node does not show what the cloud reported")

// write is one attachDisk or detachDisk call, and the changes that it is for.
type write struct {
	mutation
	changes []*volumes.Change
	// deviceTaken means that another disk had the device name.
	deviceTaken bool

	// The rest is set when the write is over. With needsRead false, its changes
	// have been failed.
	needsRead bool
	// expected means that the cloud said the node is now as wanted.
	expected bool
	// err is for the changes that a read does not settle.
	err error
}

// perform runs writes in parallel and confirms them with one shared read. Only if
// some are stuck do the others get an earlier one.
func (a *applier) perform(ctx context.Context, writes []*write, mark int) {
	var running sync.WaitGroup
	defer running.Wait()
	over := make(chan *write, len(writes))
	for _, w := range writes {
		// Detaches come first, so an attach sees them all as under way.
		if w.action == volumes.ActionDetach {
			a.ledger.queue.beginDetach()
		}
		running.Go(func() {
			a.run(ctx, w, mark, len(writes))
			over <- w
		})
	}

	var unread []*write
	for left := len(writes); left > 0; {
		var stalled <-chan time.Time
		if len(unread) > 0 {
			stalled = time.After(stallPerOperation * time.Duration(left))
		}
		select {
		case w := <-over:
			if left--; w.needsRead {
				unread = append(unread, w)
			}
		case <-stalled:
			a.confirm(ctx, unread)
			unread = nil
		}
	}
	a.confirm(ctx, unread)
}

// run makes a write, and either fails its changes or leaves them for a read.
func (a *applier) run(ctx context.Context, w *write, mark, peers int) {
	var err error
	if w.deviceTaken {
		err = volumes.NewError(volumes.ErrIncompatible, "another disk has the device name "+w.device, nil)
	} else {
		err = a.operate(ctx, w, peers)
	}
	if w.action == volumes.ActionDetach {
		a.ledger.queue.endDetach()
	}
	if (w.deviceTaken || errors.Is(err, volumes.ErrNodeFull)) && a.ledger.queue.freedSince(ctx, mark) {
		err = conflict("the node had no room until a detach ended", nil)
	}

	w.err = err
	switch refusal := refusalOf(err); {
	case err == nil:
		w.needsRead, w.expected, w.err = true, true, unconfirmed(errNotShown)
	case refusal.condition == noSuchDevice,
		refusal.condition == diskInUse && slices.ContainsFunc(nodesIn(refusal.message), a.isSelf):
		// Neither verb is idempotent: this is how GCE says that it was already done.
		w.needsRead, w.expected = true, true
	case refusal.condition == diskInUse, refusal.condition == noSuchResource:
		w.needsRead = true
	case errors.Is(err, errOperationUnknown):
		w.needsRead = true
	case !w.needsRead:
		fail(ctx, w.changes, err)
	}
}

// operate sends a write and follows its operation to the end. It sets needsRead
// if the operation failed for good, since the node may be as wanted all the same.
// Other failures are retried, and the next attempt begins by reading.
func (a *applier) operate(ctx context.Context, w *write, peers int) error {
	request, reused, err := a.ledger.claim(w.mutation, w.changes[0].Volume)
	if err != nil {
		return err
	}
	defer a.ledger.release(request)

	call := writeCall(a.node, w.action)
	op, leaveRegion, err := a.send(ctx, call, w, request)
	if err != nil {
		return err
	}
	defer a.ledger.queue.leave()
	defer leaveRegion()
	replayed := reused && isDone(op)
	if isDone(op) {
		a.ledger.forget(func(r *requestRecord) bool { return r == request })
	} else {
		for _, change := range w.changes {
			change.Progress("operation is running")
		}
		if op, err = a.await(ctx, op.GetName(), peers); err != nil {
			return unconfirmed(err)
		}
	}

	err = call.operationError(op)
	w.needsRead = !replayed && backoff.ClassOf(err) == backoff.Permanent
	switch refusal := refusalOf(err); {
	case err != nil && replayed:
		// The failure may be long out of date. The next attempt has a new ID.
		return conflict("an earlier attempt failed: "+err.Error(), nil)
	case refusal.scope != "":
		a.gate.Pause(refusal.scope, operationThrottlePause)
		return backoff.After(err, operationThrottlePause)
	case refusal.condition == queueFull:
		return backoff.After(err, busyPause)
	}
	return err
}

// send returns an operation, and holds a place in the VM's queue and one in the
// region for it. A write that finds the queue full goes again when one of this
// driver's operations ends.
func (a *applier) send(ctx context.Context, call call, w *write, request *requestRecord) (*computepb.Operation, func(), error) {
	for {
		if err := a.ledger.queue.enter(ctx); err != nil {
			return nil, nil, err
		}
		leaveRegion, err := a.room.enter(ctx, a.node)
		if err != nil {
			a.ledger.queue.leave()
			return nil, nil, err
		}
		var op *computepb.Operation
		err = a.gate.Write(ctx, call.Call, w.changes, func(ctx context.Context, _ []*volumes.Change) (err error) {
			op, err = a.api.mutate(ctx, a.node, w.mutation, request.id)
			return call.classify(err)
		})
		if err == nil {
			a.ledger.sent(request, op.GetName())
			return op, leaveRegion, nil
		}
		leaveRegion()
		switch {
		case errors.Is(err, volumes.ErrUnconfirmed):
			a.ledger.sent(request, "")
		case refusalOf(err).condition == queueFull:
			a.ledger.queue.refused(err)
			for _, change := range w.changes {
				change.Progress("node is busy")
			}
			continue
		}
		a.ledger.queue.leave()
		return nil, nil, err
	}
}

// confirm closes the changes of writes that are over, by reading the node.
func (a *applier) confirm(ctx context.Context, writes []*write) {
	for pause := firstReread; len(writes) > 0; pause *= 2 {
		var changes []*volumes.Change
		for _, w := range writes {
			changes = append(changes, w.changes...)
		}
		view, instanceID, err := a.read(ctx, a.gate.Poll, changes)

		var unseen []*write
		for _, w := range writes {
			if err == nil {
				w.changes = slices.DeleteFunc(w.changes, func(c *volumes.Change) bool { return c.Observe(view) })
			}
			// Reads that lag, or fail for a moment, are worth repeating. A VM that
			// was recreated will never show the change.
			mayShow := err == nil && instanceID == w.instanceID || backoff.ClassOf(err) == backoff.Transient
			switch {
			case len(w.changes) == 0:
			case w.expected && mayShow && pause <= lastReread:
				unseen = append(unseen, w)
			case w.expected && err != nil:
				fail(ctx, w.changes, unconfirmed(err))
			default:
				fail(ctx, w.changes, a.explain(ctx, w, err))
			}
		}
		if writes = unseen; len(writes) > 0 && backoff.Sleep(ctx, pause) != nil {
			return
		}
	}
}

// explain returns the error for a write that the node does not show, or that
// could not be checked because of readErr.
func (a *applier) explain(ctx context.Context, w *write, readErr error) error {
	switch refusal := refusalOf(w.err); {
	case refusal.condition == diskInUse && !w.expected && w.action == volumes.ActionAttach:
		return a.heldError(ctx, w.disk, w.err)
	case refusal.condition == noSuchResource && collectionOf(refusal.message) == "instances":
		if readErr != nil {
			return readErr
		}
		return conflict("the node was recreated during the change", w.err)
	}
	return w.err
}

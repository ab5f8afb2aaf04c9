package gcepd

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// lostRequestMemory is how long the ID of a request that never became an operation is
// kept for a resend. It is far longer than such a request is taken to live.
const lostRequestMemory = time.Hour

// operationsOn returns a node's operations, from a listing that was sent after since.
func (a *attempt) operationsOn(ctx context.Context, node nodeRef, since time.Time, poll bool) ([]nodeOperation, error) {
	zone, err := a.activitySince(ctx, a.gate, node.zoneRef, since, poll, a.spacing(node))
	return zone.byNode[node.name], err
}

// unconfirmedInTheWay returns this client's unconfirmed writes to the disk that a change
// must wait for: those on this node, and an attach elsewhere that would make a second
// holder of a shareable disk.
func (a *attempt) unconfirmedInTheWay(c *volumes.Change) []volumes.UnconfirmedWrite {
	return slices.DeleteFunc(c.UnconfirmedWrites(), func(earlier volumes.UnconfirmedWrite) bool {
		rival := isExclusive(c.Intent) && earlier.Intent.Action == volumes.ActionAttach
		return earlier.Node != a.batch.Node() && !rival
	})
}

// waitForEarlier waits for the operations of unconfirmedInTheWay, however long they take.
func (a *attempt) waitForEarlier(ctx context.Context, c *volumes.Change) error {
	for _, earlier := range a.unconfirmedInTheWay(c) {
		node, t := splitNode(earlier.Node), parseToken(earlier.Token)
		if replyLost := t.operation == "" && t.requestID != ""; replyLost {
			var err error
			if t.operation, err = a.findLost(ctx, earlier); err != nil {
				return err
			}
		}
		if t.operation != "" {
			c.Progress("waiting for an earlier operation on the disk")
			if err := a.awaitShared(ctx, node, t.operation); err != nil {
				return err
			}
		}
		// A request that is not yet an operation may still arrive, so a resend needs its ID.
		hasEnded, neverArrived := t.operation != "", time.Since(earlier.Since) > lostRequestMemory
		if hasEnded || neverArrived {
			c.ForgetWrite(earlier)
		}
	}
	return nil
}

// findLost returns the name of the pending operation of a write whose reply was lost, or "".
func (a *attempt) findLost(ctx context.Context, lost volumes.UnconfirmedWrite) (string, error) {
	t, since := parseToken(lost.Token), a.began
	wasUndo, arrivesBy := t.device == "", lost.Since.Add(lateEffect)
	if wasUndo && arrivesBy.After(since) {
		// The client takes an undo for an attach, so it holds no later attach back for it.
		if err := backoff.Sleep(ctx, time.Until(arrivesBy)); err != nil {
			return "", err
		}
		since = arrivesBy
	}
	ops, err := a.operationsOn(ctx, splitNode(lost.Node), since, false)
	for _, op := range ops {
		if op.isPending() && op.GetClientOperationId() == t.requestID {
			return op.GetName(), nil
		}
	}
	return "", err
}

// conflicting returns the pending operations that could undo a change, apart from its
// own request's. It also notes how much of the VM's queue is someone else's.
func (a *attempt) conflicting(c *volumes.Change, ops []nodeOperation, own string) (refs []operationRef) {
	disk, others := lastSegment(string(c.Volume)), 0
	for _, op := range ops {
		tagged, _ := tagOf(op.Operation, disk)
		switch isOwn := own != "" && op.GetClientOperationId() == own; {
		case !op.isPending(), isOwn:
		case mayChange(op.Operation, disk):
			refs = append(refs, operationRef{a.node, op.GetName()})
		case !tagged:
			others++
		}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.others = others
	return refs
}

// waitForPending waits for the operations in a change's way. own is the change's request
// ID, once that has been sent.
func (a *attempt) waitForPending(ctx context.Context, c *volumes.Change, since time.Time, own string) error {
	ops, err := a.operationsOn(ctx, a.node, since, own != "")
	if err != nil {
		return err
	}
	return a.awaitAll(ctx, c, a.conflicting(c, ops, own))
}

// waitForOverlapping reports whether an operation that could change the disk may have been
// running when a view was read, which was just now. It waits for those that still are.
func (a *attempt) waitForOverlapping(ctx context.Context, c *volumes.Change, view *volumes.NodeView, poll bool) (bool, error) {
	if view.State == volumes.NodeGone {
		return false, nil
	}
	ops, err := a.operationsOn(ctx, a.node, time.Now(), poll)
	if err != nil {
		return false, err
	}
	overlapped := slices.ContainsFunc(ops, func(op nodeOperation) bool {
		mayHaveRun := op.overlaps(view.ReadAt) && !a.hadWaitedOut(op.GetName(), view.ReadAt)
		return mayHaveRun && mayChange(op.Operation, lastSegment(string(c.Volume)))
	})
	return overlapped, a.awaitAll(ctx, c, a.conflicting(c, ops, ""))
}

func (a *attempt) awaitAll(ctx context.Context, c *volumes.Change, refs []operationRef) (err error) {
	if len(refs) == 0 {
		return nil
	}
	c.Progress("waiting for an earlier operation on the node")
	for _, wait := range driverkit.Map(ctx, refs, queueDepth, func(ctx context.Context, ref operationRef) (struct{}, error) {
		return struct{}{}, a.awaitShared(ctx, ref.node, ref.name)
	}) {
		err = cmp.Or(err, wait.Err)
	}
	return err
}

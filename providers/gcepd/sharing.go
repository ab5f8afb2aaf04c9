package gcepd

import (
	"context"
	"errors"
	"slices"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/volumes"
)

// GCE refuses a second holder only of a disk that cannot be shared. For the others, the
// driver keeps an attach exclusive itself: it waits for rival attaches that it can
// recognise, looks for holders before it writes, and looks again afterwards. Of two
// attaches that race, at least the one that ends last then sees the other.

// isExclusive reports whether an intent is an attach that must find the disk free.
func isExclusive(intent volumes.Intent) bool {
	return intent.Action == volumes.ActionAttach && !intent.Shared && !intent.Force
}

// mayShareUnasked reports whether GCE might give the disk of an exclusive attach to a
// second VM. Only the beta API shows that a zonal pd-ssd is multi-writer.
func (w *write) mayShareUnasked() bool {
	hidesItsMode := diskTypeOf(w.source) == "pd-ssd" && !w.disk.regional
	shareable := w.ReadOnly || w.source.GetAccessMode() == readWriteMany || hidesItsMode
	return shareable && isExclusive(w.Intent)
}

// rivalAttaches returns any process's pending attaches of a shareable disk to other VMs.
func (a *attempt) rivalAttaches(ctx context.Context, w *write, since time.Time) (refs []operationRef, err error) {
	if !w.mayShareUnasked() {
		return nil, nil
	}
	zones := replicaZonesOf(w.source)
	if len(zones) == 0 {
		zones = []string{a.node.zone}
	}
	for _, name := range zones {
		zone := zoneRef{a.node.project, name}
		listed, err := a.activitySince(ctx, a.gate, zone, since, false, a.spacing(a.node))
		if err != nil {
			return nil, err
		}
		for vm, ops := range listed.byNode {
			for _, op := range ops {
				if node := (nodeRef{zone, vm}); node != a.node && op.isPending() && attaches(op.Operation, w.disk.name) {
					refs = append(refs, operationRef{node, op.GetName()})
				}
			}
		}
	}
	return refs, nil
}

// findSourceAfterRivals gives an attach its disk, once its rivalAttaches have ended.
func (a *attempt) findSourceAfterRivals(ctx context.Context, w *write) (err error) {
	if w.disk, w.source, err = a.findSource(ctx, a.gate, w.Intent, false, a.node); err != nil {
		return err
	}
	rivals, err := a.rivalAttaches(ctx, w, a.began)
	if len(rivals) == 0 {
		return err
	}
	if err := a.awaitAll(ctx, w.Change, rivals); err != nil {
		return err
	}
	w.disk, w.source, err = a.findSource(ctx, a.gate, w.Intent, false, a.node)
	return err
}

// keepExclusive takes back an attach that has just succeeded, if it made a second holder.
func (a *attempt) keepExclusive(ctx context.Context, w *write) error {
	if !w.mayShareUnasked() {
		return nil
	}
	disk, err := a.readDisk(ctx, a.gate, a.node, w.disk, true)
	if err != nil {
		return volumes.Unconfirmed(err)
	}
	holders := except(usersOf(disk), a.node)
	if len(holders) == 0 {
		return nil
	}
	undo := *w
	undo.undo, undo.requestID = true, newRequestID(w.disk, w.device)
	w.Progress("another node got the disk at the same time; detaching it again")
	if _, err := a.operate(ctx, &undo); err != nil {
		return errSharedUnasked(holders)
	}
	return &volumes.HeldError{Holders: holders}
}

func errSharedUnasked(holders []volumes.NodeID) error {
	held := &volumes.HeldError{Holders: holders}
	return volumes.Unconfirmed(volumes.NewError(nil, held.Error()+"; it may be on this node too, so detach it from one", held))
}

// unconfirmedAttachHere returns the token of this client's unconfirmed attach of the disk
// to this node, or "".
func (a *attempt) unconfirmedAttachHere(c *volumes.Change) string {
	for _, earlier := range c.UnconfirmedWrites() {
		if earlier.Node == a.batch.Node() && earlier.Intent.Action == volumes.ActionAttach {
			return earlier.Token
		}
	}
	return ""
}

// doubtEntry looks at the disk's users before an attach is found done, and reports whether
// the node's entry for the disk may be a leftover. Google does not say that a VM stops listing a
// regional disk that was taken from it by force.
//
// It also refuses an exclusive attach that an earlier attempt, named by its token, may have
// made beside another holder. That one is not taken back, since it may be in use by now.
func (a *attempt) doubtEntry(ctx context.Context, c *volumes.Change, view *volumes.NodeView, earlierAttach string) (leftover bool, err error) {
	entry := findDisk(view, c.Volume)
	if entry == nil || entry.Err != nil || entry.Boot {
		return false, nil
	}
	ref := splitDisk(entry.Key)
	// The earlier attempt ended before keepExclusive, so a rival may have got the disk too.
	unchecked := earlierAttach != "" && isExclusive(c.Intent)
	if !ref.regional && !unchecked {
		return false, nil
	}
	disk, err := a.readDisk(ctx, a.gate, a.node, ref, false)
	if unchecked {
		c.SetToken(earlierAttach) // So that the next attempt looks too.
	}
	switch holders := except(usersOf(disk), a.node); {
	case err != nil && unchecked:
		return false, volumes.Unconfirmed(err)
	case err != nil:
		return false, err
	case ref.regional && mayBeLeftover(entry, disk, a.node):
		return true, nil
	case unchecked && len(holders) > 0:
		return false, errSharedUnasked(holders)
	}
	return false, nil
}

// mayBeLeftover reports whether a regional disk's users fail to prove that a node which lists
// it has it: they lack the node, or are several where only one can be.
func mayBeLeftover(entry *volumes.Disk, disk *computepb.Disk, node nodeRef) bool {
	users := usersOf(disk)
	shareable := entry.Attachment.ReadOnly || disk.GetAccessMode() == readWriteMany
	contested := len(users) > 1 && !shareable
	return contested || !slices.ContainsFunc(users, node.is)
}

const leftoverEntry = "the node lists the disk, but may have lost it to a forced attach; detach it from this node first"

// refusedOverLeftover follows a failed attach to a node whose entry was in doubt. A read of
// the node would prove nothing, so only GCE's word that the node uses the disk will do.
func (a *attempt) refusedOverLeftover(ctx context.Context, w *write, failure error) error {
	refusal := refusalOf(failure)
	aboutTheEntry := refusal.condition == diskInUse || refusal.condition == unexplained || errors.Is(failure, volumes.ErrIncompatible)
	switch {
	case !aboutTheEntry:
		return failure
	case refusal.isInUseBy(a.node) && slices.ContainsFunc(usersOf(w.source), a.node.is):
		return a.confirm(ctx, w, true, failure)
	}
	return conflict(leftoverEntry, failure)
}

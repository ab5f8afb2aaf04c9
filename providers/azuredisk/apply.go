package azuredisk

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// maxRounds bounds the writes of one attempt. It is a VM's whole budget.
	maxRounds = 12
	// maxWait bounds an attempt's wait for work that is not its own.
	maxWait = 5 * time.Minute
	// maxReadInterval keeps a wait within a VM's budget of 12 reads a minute.
	maxReadInterval = 5 * time.Second
)

// attempt is one Apply: rounds of reading the VM, planning a write from that
// read, and awaiting it. One round is the rule.
type attempt struct {
	session
	batch *volumes.Batch
	ref   vmRef

	// vetted has the disks that were read and found fit to attach.
	vetted map[volumes.VolumeKey]*disk
	// flagged has the volumes that were marked toBeDetached. Such a disk stays in
	// the goal until it has left, so its absence needs no second opinion.
	flagged map[volumes.VolumeKey]bool
	// yielded says that the batch has given up its slot, and so may not write.
	yielded bool
	remedies
}

// Apply implements [volumes.Driver].
func (d *Driver) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	a := &attempt{
		session: session{Driver: d, gate: gate}, batch: batch,
		vetted: map[volumes.VolumeKey]*disk{}, flagged: map[volumes.VolumeKey]bool{},
	}
	var isID bool
	if a.ref, isID = parseVM(string(batch.Node())); !isID {
		return a.awaitNameless(ctx)
	}
	refused, _ := d.noAction.get(a.ref.shard())
	a.useUpdate = refused || d.updateOnly
	if err := gate.Cooldown(a.call(a.ref.writeRequest(a.useUpdate))); err != nil {
		return err
	}
	vm := a.takeLocated()
	for range maxRounds {
		var err error
		if vm, err = a.awaitIdle(ctx, vm); err != nil || len(batch.Open()) == 0 {
			return err
		}
		if vm, err = a.round(ctx, vm); err != nil || len(batch.Open()) == 0 {
			return err
		}
	}
	return conflict("the VM kept refusing writes")
}

// takeLocated returns Locate's read if it shows that every change needs a write.
// That read is older than the batch, so it may plan a write but judge nothing.
func (a *attempt) takeLocated() *machine {
	vm, ok := a.located.get(a.ref.key())
	a.located.drop(a.ref.key())
	last, _ := a.overwritten.get(a.ref.key())
	if !ok || !vm.settled() || last.at.After(vm.asked) || a.doubt(vm) != nil {
		return nil
	}
	disks := vm.disks()
	for _, c := range a.batch.Open() {
		i := slices.IndexFunc(disks, func(d volumes.Disk) bool { return d.Key == c.Volume })
		if (i >= 0) != (c.Action == volumes.ActionDetach) || i >= 0 && disks[i].Boot {
			return nil
		}
	}
	return vm
}

// round plans and makes one write. It returns a read made after it, or nil.
func (a *attempt) round(ctx context.Context, vm *machine) (*machine, error) {
	w := a.plan(ctx, vm)
	switch {
	case len(w.changes) > 0:
	case !w.redrive:
		return nil, nil
	case a.yielded: // The gate refuses only a write that carries changes.
		return nil, conflict("an earlier detach from the VM has not finished")
	}
	op, err := a.send(ctx, w)
	switch {
	case errors.Is(err, volumes.ErrWithdrawn):
		return vm, nil
	case err != nil:
		return a.refused(ctx, w, err)
	}
	a.accepted(w)
	a.followsWrite = true
	after, err := a.await(ctx, op)
	a.followsWrite = false
	if err != nil {
		return nil, err
	}
	if op.failure != nil && (after.updating() || after.deleting()) {
		// What displaced the operation may yet do its work.
		if after, err = a.awaitIdle(ctx, after); err != nil {
			return nil, err
		}
	}
	if !after.deleting() && !after.updating() {
		failUndone(w, op.failure)
	}
	return after, nil
}

// failUndone fails the changes that an operation left open. They stay in the VM's
// goal, so a later update may yet carry them out.
func failUndone(w *write, failure error) {
	if failure == nil {
		failure = transient("the operation ended and the VM does not show the change")
	}
	cause := asAzure(failure)
	someBlamed := slices.ContainsFunc(w.changes, func(c *volumes.Change) bool { return cause.blames(c.Volume) })
	for _, c := range w.changes {
		class := backoff.ClassOf(failure)
		if someBlamed && !cause.blames(c.Volume) {
			class = backoff.Conflict
		}
		c.Fail(backoff.Mark(volumes.NewError(volumes.ErrUnconfirmed, failure.Error(), failure), class))
	}
}

// look reads the VM and judges the open changes by it.
func (a *attempt) look(ctx context.Context) (*machine, error) {
	vm, err := a.getVM(ctx, a.ref)
	if err == nil {
		err = a.doubt(vm)
	}
	if err != nil {
		return nil, err
	}
	var detaches []volumes.VolumeKey
	for _, c := range a.batch.Open() {
		switch {
		case c.Action == volumes.ActionDetach && (vm.deleting() || !a.flagged[c.Volume]):
			detaches = append(detaches, c.Volume)
		case c.Action == volumes.ActionAttach && vm.deleting() && !vm.gone:
			c.Fail(volumes.NewError(volumes.ErrNodeNotFound, "the VM is being deleted", nil))
		}
	}
	view := a.view(vm)
	doubted := inDoubt(vm, view, detaches)
	a.addOwned(ctx, &view, vm, doubted, a.shareDiskReads(ctx, doubted))
	a.batch.Observe(view)
	return vm, nil
}

// awaitIdle returns a read of the VM once it can take a write, or no change is
// open. It starts from vm, if that is not nil. A forced detach does not wait for
// an update, which may be the hung detach that it is meant to end.
func (a *attempt) awaitIdle(ctx context.Context, vm *machine) (*machine, error) {
	for start := time.Now(); ; vm = nil {
		var err error
		if vm == nil {
			vm, err = a.look(ctx)
		}
		var note string
		switch open := a.batch.Open(); {
		case errors.Is(err, errStale):
			note = waitingForReads
		case err != nil || len(open) == 0:
			return vm, err
		case vm.deleting():
			note = waitingForRelease
		case !vm.updating() || !a.forceRefused && slices.ContainsFunc(open, forced):
			return vm, nil
		default:
			note = "waiting for another update of the VM"
		}
		if err := a.pause(ctx, start, note); err != nil {
			return nil, err
		}
	}
}

const (
	waitingForRelease = "waiting for the deleted VM to release the disk"
	waitingForReads   = "waiting for reads of the VM to catch up"
)

func forced(c *volumes.Change) bool { return c.Action == volumes.ActionDetach && c.Force }

// pause sleeps between the reads of a wait that began at start. While it is for
// someone else's work, other VMs get the batch's slot.
func (a *attempt) pause(ctx context.Context, start time.Time, note string) error {
	waited := time.Since(start)
	if waited > maxWait {
		return conflict("gave up " + note)
	}
	if note != waitingForReads && !a.yielded {
		a.yielded = true
		a.batch.Yield()
	}
	for _, c := range a.batch.Open() {
		c.Progress(note)
	}
	return backoff.Sleep(ctx, min(max(waited/3, time.Second), maxReadInterval))
}

// awaitNameless serves a node name that no VM has, by waiting for its volumes to
// be free of any deleted holder.
func (a *attempt) awaitNameless(ctx context.Context) error {
	for start := time.Now(); ; {
		query := volumes.NodeQuery{Node: a.batch.Node()}
		for _, c := range a.batch.Open() {
			if c.Action == volumes.ActionDetach {
				query.Volumes = append(query.Volumes, c.Volume)
			}
		}
		views, err := a.Describe(ctx, a.gate, []volumes.NodeQuery{query})
		if err != nil {
			return err
		}
		switch view := views[0]; {
		case view.Err != nil || len(a.batch.Observe(view)) == 0:
			return view.Err
		case view.State != volumes.NodeGone:
			return conflict("a VM took the node's name during the call")
		}
		if err := a.pause(ctx, start, waitingForRelease); err != nil {
			return err
		}
	}
}

package vsphere

import (
	"context"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// readNode reads the VM at a moment when no attach or detach is under way on it, and
// closes the changes that it shows done.
func (a *attempt) readNode(ctx context.Context) error {
	node := a.batch.Node()
	for relocations := 0; ; {
		sent, at := time.Now(), a.driver.nodes.find(node)
		if at == nil {
			found := a.driver.lookup(ctx, a.gate, []volumes.NodeKey{node})[node]
			if at = found.Value; at == nil {
				a.batch.Observe(absent(node, found.Err, sent))
				if isGone := found.Err == nil; isGone {
					a.settle()
				}
				return found.Err
			}
		}
		if a.vcenter != at.vcenter {
			clear(a.checked)
			a.vcenter = at.vcenter
		}
		vm, busy, err := a.readWithTasks(ctx, at.vm, a.earlierTasks())
		switch {
		case err != nil:
			return err
		case vm == nil || !vm.is(at.key):
			a.driver.nodes.forget(node, at)
			if relocations++; relocations > maxRelocations {
				return errVMMoved
			}
		case vm.err() != nil:
			return vm.err()
		case len(busy) > 0:
			driverkit.ProgressAll(a.batch.Open(), "waiting for an earlier task on the VM")
			if _, err := a.awaitTask(ctx, busy[len(busy)-1]); err != nil {
				return err
			}
		default:
			a.at, a.vm, a.paths = at, vm, a.newResolver()
			view := a.observable(ctx, sent)
			view.Aliases = at.aliases
			a.forgetLostAttaches()
			a.batch.Observe(view)
			a.settle()
			return nil
		}
	}
}

// observable returns the view by which to judge the open changes. It first fails those
// that the VM shows done, but whose disks cannot be protected.
func (a *attempt) observable(ctx context.Context, sent time.Time) volumes.NodeView {
	d, viewer := a.vm.devices, newViewer(a.batch.Node(), a.vm, sent)
	for _, c := range a.batch.Open() {
		search := a.paths.locate
		if c.Action == volumes.ActionAttach { // If its file is missing, the task will say so.
			search = a.paths.find
		}
		i, _, err := search(ctx, d, c.Volume)
		viewer.add(c.Volume, i, err)
		if i < 0 {
			continue
		}
		disk := &d.disks[i]
		if !isPath(c.Volume) {
			a.driver.identities.learn(c.Volume, keysOf(disk.files))
			continue
		}
		a.noteUUID(c.Volume, disk.uuid)
		if a.needsProtection(c) && !disk.boot {
			if err := a.protectAttached(ctx, c, disk); err != nil {
				c.Fail(err)
			}
		}
	}
	return viewer.view
}

// earlierTasks returns the tasks on this node that were not seen to end. A CNS task
// may not be among the VM's own.
func (a *attempt) earlierTasks() (tasks []string) {
	for _, c := range a.batch.Open() {
		for _, earlier := range c.UnconfirmedWrites() {
			if earlier.Node == a.batch.Node() {
				tasks = append(tasks, earlier.Token)
			}
		}
	}
	return tasks
}

// forgetLostAttaches follows a read of the VM at rest. The client starts a detach only once a
// lost attach of its disk can no longer arrive, so no later task of the VM is that attach.
func (a *attempt) forgetLostAttaches() {
	for _, c := range a.batch.Open() {
		for _, earlier := range c.UnconfirmedWrites() {
			attachedHere := earlier.Node == a.batch.Node() && earlier.Intent.Action == volumes.ActionAttach
			if attachedHere && c.Action == volumes.ActionDetach {
				c.ForgetWrite(earlier)
			}
		}
	}
}

// readWithTasks reads a VM, or nil if it is not there. busy are those of its recent
// tasks, and of those named, that may yet change its disks.
func (c conn) readWithTasks(ctx context.Context, target ref, tasks []string) (vm *machine, busy []ref, err error) {
	objects := []types.ObjectSpec{withTasks(target)}
	for _, task := range slices.Compact(slices.Clone(tasks)) {
		if task != "" && task != unnamedTask {
			objects = append(objects, types.ObjectSpec{Obj: ref{Type: taskType, Value: task}})
		}
	}
	sentAt := c.clock.Add(1)
	contents, err := c.retrieveMachines(ctx, objects, machineProperties(), taskActivity)
	for _, content := range contents {
		if mayChangeDisks(content) {
			busy = append(busy, content.Obj)
		}
		if content.Obj == target {
			vm = c.memory.put(newMachine(content), sentAt).withStarting(slices.ContainsFunc(contents, mayLeaveStopped))
		}
	}
	return vm, busy, err
}

// refuseHeld fails the attaches of volumes that other VMs hold, or may be about to.
func (a *attempt) refuseHeld(ctx context.Context, attaches []*volumes.Change) error {
	if err := a.refuseInFlight(ctx, attaches); err != nil {
		return err
	}
	if attaches = stillOpen(attaches); len(attaches) == 0 {
		return nil
	}
	intents := make([]volumes.Intent, len(attaches))
	for i, c := range attaches {
		intents[i] = c.Intent
	}
	refusals, err := a.newResolver().checkHolders(ctx, a.vm, intents)
	for i, refusal := range refusals {
		a.checked[attaches[i]] = true
		if refusal == nil {
			refusal = a.checkOtherVCenters(ctx, intents[i])
		}
		if refusal != nil {
			attaches[i].Fail(refusal)
		}
	}
	return err
}

// refuseInFlight fails the attaches of volumes whose earlier attach to another VM
// was not seen to end. Until it does, that VM does not show the disk, and if either
// VM is off, no lock stops a second attach. The holder check comes afterwards, and
// so sees whatever a task that has ended did.
func (a *attempt) refuseInFlight(ctx context.Context, attaches []*volumes.Change) error {
	for _, c := range attaches {
		for _, earlier := range c.UnconfirmedWrites() {
			bothShared := earlier.Intent.Shared && c.Shared
			attachesElsewhere := earlier.Node != a.batch.Node() && earlier.Intent.Action == volumes.ActionAttach
			if !attachesElsewhere || bothShared {
				continue
			}
			at, err := a.driver.placeOf(ctx, a.gate, earlier.Node)
			var busy []ref
			if at != nil {
				_, busy, err = conn{at.vcenter, a.gate, a.polling}.readWithTasks(ctx, at.vm, []string{earlier.Token})
			}
			if err != nil {
				return err
			}
			if len(busy) > 0 {
				c.Fail(errInFlight)
			} else {
				c.ForgetWrite(earlier)
				a.driver.identities.noteSettled(earlier.Node)
			}
		}
	}
	return nil
}

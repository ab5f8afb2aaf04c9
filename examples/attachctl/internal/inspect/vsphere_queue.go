package inspect

import (
	"context"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/volumes"
)

// probeQueue sends a CNS task while the VM has another. Both are detaches, so an
// interrupted check leaves no attach waiting in vCenter.
func (vm scratchVM) probeQueue(ctx context.Context, firstID, secondID string) {
	const check = "cns-queue"
	k := vm.k
	if !k.answered(vm.ensureAttached(ctx, firstID), check) || !k.answered(vm.ensureAttached(ctx, secondID), check) {
		return
	}
	first, err := vm.beginCNS(ctx, volumes.ActionDetach, firstID)
	if !k.answered(err, check) {
		return
	}
	second, secondErr := vm.beginCNS(ctx, volumes.ActionDetach, secondID)
	firstNow, readErr := read[mo.Task](ctx, k, vm.vsphereInspector, first, "info")
	firstErr := vm.await(ctx, "CnsDetachVolume", first)
	if secondErr == nil {
		secondErr = vm.await(ctx, "CnsDetachVolume", second)
	}
	if !k.answered(firstErr, check) {
		return
	}
	if isFault(secondErr) {
		// The first task was the cause only if the second succeeds alone.
		if k.answered(vm.cnsDetach(ctx, secondID), check) {
			k.record(check, Fail, secondErr, "a task is refused while the VM has another")
		}
		return
	}
	if !k.answered(secondErr, check) || !k.answered(readErr, check) {
		return
	}
	if hasEnded(firstNow) {
		k.record(check, NotChecked, nil, "the first task ended too soon to tell")
		return
	}
	k.record(check, Pass, nil, "with two detaches")
}

func (vm scratchVM) ensureAttached(ctx context.Context, id string) error {
	now, err := vm.readVM(ctx, vm.k, vm.ref)
	if err != nil || diskWithID(disksOf(now), id) != nil {
		return err
	}
	task, err := vm.beginCNS(ctx, volumes.ActionAttach, id)
	if err != nil {
		return err
	}
	return vm.await(ctx, "CnsAttachVolume", task)
}

func hasEnded(task mo.Task) bool {
	return task.Info.State == types.TaskInfoStateSuccess || task.Info.State == types.TaskInfoStateError
}

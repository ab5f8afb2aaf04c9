package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// Device changes are built by hand, and never have a FileOperation: govmomi's
// helpers set one, and that of a removal deletes the disk's file.
type deviceChange = types.BaseVirtualDeviceConfigSpec

// planDetach removes the disks of the changes. One First Class Disk at a time
// goes through CNS instead, whichever name it was asked by.
func (a *applier) planDetach(ctx context.Context, group []*volumes.Change) *step {
	var changes []*volumes.Change
	specs := map[*volumes.Change]deviceChange{}
	removed := map[int]bool{}
	for _, c := range group {
		i, name, err := a.paths.find(ctx, a.vm.devices, c.Volume)
		switch {
		case i < 0: // Its folder's link changed since the VM was judged.
			c.Fail(cmp.Or(err, problem(backoff.Transient, "the volume's folder changed during the detach")))
		case a.vm.devices.shared[name]:
			c.Fail(volumes.NewError(volumes.ErrIncompatible, "the file is the parent of several of the VM's disks; name one of those", nil))
		case a.vm.devices.disks[i].id != "" && !a.withoutCNS[c]:
			if len(changes) == 0 {
				return a.cnsDetach(c, a.vm.devices.disks[i].id)
			}
		case !removed[i]: // A second name for the disk is judged by the next read.
			removed[i], changes = true, append(changes, c)
			specs[c] = &types.VirtualDeviceConfigSpec{Operation: types.VirtualDeviceConfigSpecOperationRemove, Device: a.vm.devices.disks[i].device}
		}
	}
	if len(changes) == 0 {
		return nil
	}
	return a.reconfigure(changes, specs, nil)
}

// planAttach adds as many of the disks as fit. Controllers come first, in a task
// of their own: adding one together with a locked disk has crashed VMs.
func (a *applier) planAttach(group []*volumes.Change) *step {
	var changes []*volumes.Change
	for _, c := range group {
		path := splitPath(c.Volume)
		// What may be a second name for a disk waits for the next read.
		if !slices.ContainsFunc(changes, func(other *volumes.Change) bool { return path.mayBe(splitPath(other.Volume)) }) {
			changes = append(changes, c)
		}
	}
	limit := a.driver.opts.DisksPerController
	free := a.vm.freeSlots(limit)
	if controllers := a.vm.newControllers(len(changes)-len(free), limit); len(controllers) > 0 && a.controllerErr == nil {
		progress(changes, "adding a controller")
		return a.reconfigure(nil, nil, controllers)
	}
	if len(free) == 0 {
		failAll(group, cmp.Or(a.controllerErr, a.vm.fullError(nil)))
		return nil
	}
	changes = changes[:min(len(changes), len(free))]
	specs := make(map[*volumes.Change]deviceChange, len(changes))
	for i, c := range changes {
		specs[c] = addDisk(c.Intent, int32(-100-i), free[i])
	}
	return a.reconfigure(changes, specs, nil)
}

func (m *machine) fullError(cause error) error {
	text := fmt.Sprintf("the VM has %d disks on %d SCSI controllers", len(m.devices.disks), len(m.devices.controllers))
	return backoff.Mark(volumes.NewError(volumes.ErrNodeFull, text, cause), backoff.Blocked)
}

func addDisk(intent volumes.Intent, temporaryKey int32, at slot) deviceChange {
	backing := &types.VirtualDiskFlatVer2BackingInfo{DiskMode: string(diskMode(intent)), Sharing: sharing(intent)}
	backing.FileName = string(intent.Volume)
	device := &types.VirtualDisk{}
	device.Key, device.ControllerKey, device.UnitNumber, device.Backing = temporaryKey, at.controller, &at.unit, backing
	return &types.VirtualDeviceConfigSpec{Operation: types.VirtualDeviceConfigSpecOperationAdd, Device: device}
}

func sharing(intent volumes.Intent) string {
	if intent.Shared {
		return string(types.VirtualDiskSharingSharingMultiWriter)
	}
	return ""
}

// reconfigure is a step that holds only for the VM as it was read. If anyone has
// changed it since, a slot may be taken or a device key may mean another disk.
func (a *applier) reconfigure(changes []*volumes.Change, specs map[*volumes.Change]deviceChange, controllers []deviceChange) *step {
	return &step{changes: changes, start: func(ctx context.Context) (t started, err error) {
		err = a.write(ctx, "ReconfigVM_Task", changes, func(ctx context.Context, open []*volumes.Change) error {
			request := &types.ReconfigVM_Task{This: a.vm.ref, Spec: types.VirtualMachineConfigSpec{ChangeVersion: a.vm.version, DeviceChange: controllers}}
			for _, c := range open {
				request.Spec.DeviceChange = append(request.Spec.DeviceChange, specs[c])
			}
			t.sent = open
			response, err := send(ctx, a.client, methods.ReconfigVM_Task, request)
			if err == nil {
				t.task = response.Returnval
			}
			return err
		})
		return t, err
	}}
}

// blame deals with the changes left by a reconfigure that one bad disk may have
// failed. A change fails only if the fault names its file or it was sent alone;
// otherwise the changes are parted, to be sent again.
func (a *applier) blame(left, sent []*volumes.Change, failure error) {
	if len(sent) <= 1 || !verdictOn(failure).ofDisk {
		for _, c := range left {
			failWrite(c, failure)
		}
		return
	}
	suspect := -1
	if fault, ok := faultAs[types.BaseFileFault](failure); ok {
		file, _ := parsePath(fault.GetFileFault().File)
		suspect = slices.IndexFunc(sent, func(c *volumes.Change) bool { return c.Volume == file })
		if suspect >= 0 {
			failWrite(sent[suspect], failure)
			return
		}
		suspect = slices.IndexFunc(sent, func(c *volumes.Change) bool { return splitPath(c.Volume).mayBe(splitPath(file)) })
	} else if fault, ok := faultAs[types.BaseInvalidDeviceSpec](failure); ok {
		suspect = int(fault.GetInvalidDeviceSpec().DeviceIndex)
	}

	switch {
	case len(left) < len(sent):
		// The read after the task has explained some, and perhaps the failure.
	case suspect >= 0 && suspect < len(sent):
		a.part(sent[suspect : suspect+1])
	default:
		a.part(left[:len(left)/2])
	}
}

func (a *applier) part(changes []*volumes.Change) {
	a.lastCohort++
	for _, c := range changes {
		a.cohorts[c] = a.lastCohort
	}
}

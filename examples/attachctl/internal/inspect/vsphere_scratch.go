package inspect

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	cnsmethods "github.com/vmware/govmomi/cns/methods"
	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/volumes"
)

// scratchVM makes direct writes to the scratch node. None has a file operation, so
// none can create or delete a disk.
type scratchVM struct {
	vsphereInspector
	k   *checker
	ref types.ManagedObjectReference
}

func (v vsphereInspector) probeWrites(ctx context.Context, k *checker, s Scratch) func() {
	var ids []string
	for _, id := range s.Volumes {
		if key, _ := k.Driver.ParseVolume("", id); !strings.HasPrefix(string(key), "[") { // It has been verified.
			ids = append(ids, string(key))
		}
	}
	if len(ids) == 0 {
		return nil
	}
	read, _ := k.Client.Verify(ctx, []volumes.Query{{Node: s.Node}}) // The node has the error.
	found, err := v.findVM(ctx, k, read.Nodes[s.Node])
	if !k.answered(err, "control-flags", "cns-after-reconfigure", "cns-queue") {
		return nil
	}
	vm := scratchVM{v, k, found.Self}
	vm.probeCNS(ctx, ids)
	if len(ids) > 1 {
		vm.probeQueue(ctx, ids[0], ids[1])
	}
	return nil
}

// await returns the fault of a task, or that of any volume in a CNS task.
func (vm scratchVM) await(ctx context.Context, op string, ref types.ManagedObjectReference) error {
	var task mo.Task
	err := poll(ctx, pollInterval, func() (done bool, err error) {
		task, err = read[mo.Task](ctx, vm.k, vm.vsphereInspector, ref, "info")
		return hasEnded(task), err
	})
	fault := task.Info.Error
	if batch, ok := task.Info.Result.(cnstypes.CnsVolumeOperationBatchResult); ok {
		for _, result := range batch.VolumeResults {
			fault = cmp.Or(fault, result.GetCnsVolumeOperationResult().Fault)
		}
	}
	if err != nil || fault == nil {
		return err
	}
	if fault.Fault == nil {
		fault.Fault = &types.MethodFault{}
	}
	return vsphereError(op, soap.WrapVimFault(fault.Fault))
}

// addDisk adds an existing file by a reconfigure.
func (vm scratchVM) addDisk(ctx context.Context, path string) error {
	was, err := vm.readVM(ctx, vm.k, vm.ref)
	if err != nil {
		return err
	}
	devices := object.VirtualDeviceList(was.Config.Hardware.Device)
	controller, err := devices.FindSCSIController("")
	if err != nil {
		return volumes.ErrNodeFull
	}
	backing := &types.VirtualDiskFlatVer2BackingInfo{DiskMode: string(types.VirtualDiskModeIndependent_persistent)}
	backing.FileName = path
	disk := &types.VirtualDisk{VirtualDevice: types.VirtualDevice{Backing: backing}}
	devices.AssignController(disk, controller)
	reply, err := methods.ReconfigVM_Task(ctx, vm.client, &types.ReconfigVM_Task{This: vm.ref, Spec: types.VirtualMachineConfigSpec{
		ChangeVersion: was.Config.ChangeVersion,
		DeviceChange:  []types.BaseVirtualDeviceConfigSpec{&types.VirtualDeviceConfigSpec{Operation: types.VirtualDeviceConfigSpecOperationAdd, Device: disk}},
	}})
	if err := vm.k.vsphereResult("ReconfigVM_Task", err); err != nil {
		return err
	}
	return vm.await(ctx, "ReconfigVM_Task", reply.Returnval)
}

func (vm scratchVM) beginCNS(ctx context.Context, action volumes.Action, ids ...string) (task types.ManagedObjectReference, err error) {
	cns, err := vm.cnsClient(vm.k.Cloud)
	if err != nil {
		return task, err
	}
	var specs []cnstypes.CnsVolumeAttachDetachSpec
	for _, id := range ids {
		specs = append(specs, cnstypes.CnsVolumeAttachDetachSpec{VolumeId: cnstypes.CnsVolumeId{Id: id}, Vm: vm.ref})
	}
	if action == volumes.ActionAttach {
		reply, err := cnsmethods.CnsAttachVolume(ctx, cns, &cnstypes.CnsAttachVolume{This: cnsManager, AttachSpecs: specs})
		return value(reply).Returnval, vm.k.vsphereResult("CnsAttachVolume", err)
	}
	reply, err := cnsmethods.CnsDetachVolume(ctx, cns, &cnstypes.CnsDetachVolume{This: cnsManager, DetachSpecs: specs})
	return value(reply).Returnval, vm.k.vsphereResult("CnsDetachVolume", err)
}

func (vm scratchVM) cnsDetach(ctx context.Context, id string) error {
	task, err := vm.beginCNS(ctx, volumes.ActionDetach, id)
	if err != nil {
		return err
	}
	return vm.await(ctx, "CnsDetachVolume", task)
}

// cnsAttach attaches the first disk, and the second with it where CNS should take both.
func (vm scratchVM) cnsAttach(ctx context.Context, ids []string) (task types.ManagedObjectReference, err error) {
	if len(ids) > 1 && vm.isAtLeast(9, 1) {
		task, err = vm.beginCNS(ctx, volumes.ActionAttach, ids...)
		if apiErrorOf(err).Code != "InvalidArgument" {
			if vm.k.answered(err, "cns-batch") {
				vm.k.record("cns-batch", Pass, nil, "with two disks")
			}
			return task, err
		}
		vm.k.record("cns-batch", Fail, err, "two specs are refused")
	}
	return vm.beginCNS(ctx, volumes.ActionAttach, ids[0])
}

func diskWithID(disks []*types.VirtualDisk, id string) *types.VirtualDisk {
	if i := slices.IndexFunc(disks, func(d *types.VirtualDisk) bool { return strings.EqualFold(value(d.VDiskId).Id, id) }); i >= 0 {
		return disks[i]
	}
	return nil
}

func (vm scratchVM) probeCNS(ctx context.Context, ids []string) {
	k, id := vm.k, ids[0]
	task, err := vm.cnsAttach(ctx, ids)
	if err == nil {
		err = vm.await(ctx, "CnsAttachVolume", task)
	}
	var now mo.VirtualMachine
	if err == nil {
		now, err = vm.readVM(ctx, k, vm.ref)
	}
	if err == nil && diskWithID(disksOf(now), id) == nil {
		err = errors.New("the VM does not show the disk that CNS attached")
	}
	if !k.answered(err, "control-flags", "cns-after-reconfigure") {
		return
	}
	backing := backingOf(diskWithID(disksOf(now), id))
	vm.probeControlFlags(ctx, types.ID{Id: id}, value(backing.Datastore))

	const check = "cns-after-reconfigure"
	if !k.answered(vm.cnsDetach(ctx, id), check) || !k.answered(vm.addDisk(ctx, backing.FileName), check) {
		return
	}
	if now, err = vm.readVM(ctx, k, vm.ref); k.answered(err, check) && diskWithID(disksOf(now), id) == nil {
		k.record(check, Fail, nil, "the VM does not show the disk's ID")
	}
	if err := vm.cnsDetach(ctx, id); isFault(err) {
		k.record(check, Fail, err, "CNS refuses")
	} else if k.answered(err, check) {
		k.record(check, Pass, nil, "")
	}
}

// probeControlFlags leaves the flag as it found it.
func (vm scratchVM) probeControlFlags(ctx context.Context, id types.ID, datastore types.ManagedObjectReference) {
	const check = "control-flags"
	manager, flags := value(vm.client.ServiceContent.VStorageObjectManager), []string{"keepAfterDeleteVm"}
	was, err := methods.RetrieveVStorageObject(ctx, vm.client, &types.RetrieveVStorageObject{This: manager, Id: id, Datastore: datastore})
	if !vm.k.answered(vm.k.vsphereResult("RetrieveVStorageObject", err), check) {
		return
	}
	_, err = methods.SetVStorageObjectControlFlags(ctx, vm.client, &types.SetVStorageObjectControlFlags{This: manager, Id: id, Datastore: datastore, ControlFlags: flags})
	if err = vm.k.vsphereResult("SetVStorageObjectControlFlags", err); apiErrorOf(err).Code == "InvalidState" {
		vm.k.record(check, Pass, nil, "")
		return
	}
	if !vm.k.answered(err, check) {
		return
	}
	if !value(was.Returnval.Config.KeepAfterDeleteVm) {
		_, err = methods.ClearVStorageObjectControlFlags(ctx, vm.client, &types.ClearVStorageObjectControlFlags{This: manager, Id: id, Datastore: datastore, ControlFlags: flags})
		if err = vm.k.vsphereResult("ClearVStorageObjectControlFlags", err); err != nil {
			vm.k.record(check, Fail, err, "it can be set, and could not be cleared again")
			return
		}
	}
	vm.k.record(check, Fail, nil, "it can be set")
}

package vspheresim

import (
	"cmp"
	"slices"

	cnsmethods "github.com/vmware/govmomi/cns/methods"
	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/volumes"
)

// CnsMissingControllerFault is what CNS says of a full VM. govmomi has no such
// type, so clients decode it as a fault with no detail.
type CnsMissingControllerFault struct{ cnstypes.CnsFault }

type cnsSpec = cnstypes.CnsVolumeAttachDetachSpec

func (a *api) CnsAttachVolume(req *cnstypes.CnsAttachVolume) soap.HasFault {
	task, fault := a.sim.startCNS("CnsAttachVolume", req.AttachSpecs, a.sim.opts.CNSBatches, a.sim.cnsAttach)
	if fault != nil {
		return failed{fault}
	}
	return &cnsmethods.CnsAttachVolumeBody{Res: &cnstypes.CnsAttachVolumeResponse{Returnval: task}}
}

func (a *api) CnsDetachVolume(req *cnstypes.CnsDetachVolume) soap.HasFault {
	task, fault := a.sim.startCNS("CnsDetachVolume", req.DetachSpecs, false, a.sim.cnsDetach)
	if fault != nil {
		return failed{fault}
	}
	return &cnsmethods.CnsDetachVolumeBody{Res: &cnstypes.CnsDetachVolumeResponse{Returnval: task}}
}

// startCNS starts a task that succeeds, with each volume's fault in its result.
func (s *Sim) startCNS(op string, specs []cnsSpec, batches bool, change func(*machine, *volume, cnsSpec) types.BaseMethodFault) (ref, types.BaseMethodFault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(specs) == 0 || len(specs) > 1 && !batches || slices.ContainsFunc(specs, func(spec cnsSpec) bool { return spec.Vm != specs[0].Vm }) {
		return ref{}, &types.InvalidArgument{InvalidProperty: "specs"}
	}
	vm := s.vms[specs[0].Vm]
	if vm == nil {
		return ref{}, &types.ManagedObjectNotFound{Obj: specs[0].Vm}
	}
	return s.startTask(op, vm, func() (types.AnyType, types.BaseMethodFault) {
		var batch cnstypes.CnsVolumeOperationBatchResult
		for _, spec := range specs {
			v := s.volumes[volumes.VolumeID(spec.VolumeId.Id)]
			var fault types.BaseMethodFault
			if cause := s.refusal(vm); cause != nil {
				fault = &cnstypes.CnsFault{MethodFault: types.MethodFault{FaultCause: localized(cause)}}
			} else if v == nil || v.fcd == "" {
				fault = &cnstypes.CnsVolumeNotFoundFault{VolumeId: spec.VolumeId}
			} else {
				fault = change(vm, v, spec)
			}
			result := cnstypes.CnsVolumeOperationResult{VolumeId: spec.VolumeId}
			if fault != nil {
				result.Fault = localized(fault)
			}
			if fault == nil && op == "CnsAttachVolume" {
				batch.VolumeResults = append(batch.VolumeResults, &cnstypes.CnsVolumeAttachResult{CnsVolumeOperationResult: result, DiskUUID: v.uuid})
			} else {
				batch.VolumeResults = append(batch.VolumeResults, &result)
			}
		}
		return batch, nil
	}), nil
}

func (s *Sim) cnsAttach(vm *machine, v *volume, spec cnsSpec) types.BaseMethodFault {
	multiWriter := spec.Sharing == "sharingMultiWriter"
	if v.holders[vm] || v.locked || v.heldAgainst(multiWriter, anyPower) {
		return &types.ResourceInUse{Name: "volume"}
	}
	if multiWriter && !v.shareable {
		return &types.InvalidDeviceBacking{}
	}
	bus, unit, ok := vm.freeSlot()
	if !ok {
		return &CnsMissingControllerFault{}
	}
	s.setDisks(vm, append(vm.disks, disk{volume: v, bus: bus, unit: unit, mode: cmp.Or(spec.DiskMode, "persistent"), multiWriter: multiWriter}))
	return nil
}

func (s *Sim) cnsDetach(vm *machine, v *volume, _ cnsSpec) types.BaseMethodFault {
	switch {
	case !v.holders[vm]:
		return &types.NotFound{}
	case len(v.deltas) > 0:
		return &cnstypes.CnsFault{MethodFault: types.MethodFault{FaultCause: localized(&types.InvalidDeviceSpec{})}}
	}
	s.setDisks(vm, vm.without(v))
	return nil
}

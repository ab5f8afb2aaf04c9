package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/volumes"
)

const (
	vsphereRoundTrip = 20 * time.Millisecond
	vsphereOperation = 2 * time.Second
	// vCenter documents no rate limit. This one is the model's own, and applies
	// only in the storm, so that the neighbour has something to take.
	vsphereCallsPerSecond = 400
)

var vsphereCloud = cloud{
	name: "vSphere", writeCap: 8, oneWritePerNode: true,
	lacks: func(b baseline, v verb) string {
		switch {
		case b != sdkDefaults:
			return ""
		case v == verify:
			return noWaiterInVerify
		}
		return "govmomi has one waiter, which the other baselines use"
	},
	open: func(s scenario) world {
		opts := vspheresim.Options{RoundTrip: vsphereRoundTrip, OperationTime: vsphereOperation}
		if s.storm {
			opts.CallsPerSecond = vsphereCallsPerSecond
		}
		return vsphereWorld{vspheresim.New(opts)}
	},
}

type vsphereWorld struct{ *vspheresim.Sim }

func (w vsphereWorld) addNode(n int) volumes.NodeID {
	controllers := []vspheresim.ControllerKind{vspheresim.PVSCSI, vspheresim.PVSCSI}
	return w.AddNodeWith(vspheresim.NodeSpec{Name: fmt.Sprint("node-", n), Controllers: controllers})
}

func (w vsphereWorld) addVolume(_ int, name string) volumes.VolumeID { return w.AddVolume(name) }

func (w vsphereWorld) driver() (volumes.Driver, error) { return w.NewDriver() }

func (w vsphereWorld) startNeighbour(ctx context.Context) {
	everyPeriod(ctx, time.Second, func() { w.UseQuota(vsphereCallsPerSecond / 2) })
}

// floor has one read for any number of VMs, and one task for each VM. The tasks
// of every scenario fit in one second's calls.
func (vsphereWorld) floor(j job, writeCap int) cost {
	if j.verb == verify {
		return cost{calls: 1, time: vsphereRoundTrip}
	}
	waves := ceilDiv(j.nodes, cmp.Or(writeCap, j.nodes))
	return cost{calls: j.nodes + 1, time: vsphereRoundTrip + time.Duration(waves)*vsphereOperation}
}

// connect looks each VM up beforehand, as a cache would have.
func (w vsphereWorld) connect(ctx context.Context, _ baseline, work []volumes.Query) (sdk, error) {
	client, _, err := w.Connect()
	if err != nil {
		return nil, err
	}
	vms := govmomiSDK{}
	for _, q := range work {
		found, err := object.NewSearchIndex(client).FindByUuid(ctx, nil, string(q.Node), true, nil)
		if err != nil {
			return nil, err
		}
		if found == nil {
			return nil, fmt.Errorf("no VM has the UUID %s", q.Node)
		}
		vms[q.Node] = object.NewVirtualMachine(client, found.Reference())
	}
	return vms, nil
}

type govmomiSDK map[volumes.NodeID]*object.VirtualMachine

func diskFile(device types.BaseVirtualDevice) volumes.VolumeID {
	if backing, ok := device.GetVirtualDevice().Backing.(*types.VirtualDiskFlatVer2BackingInfo); ok {
		return volumes.VolumeID(backing.FileName)
	}
	return ""
}

func (vms govmomiSDK) holds(ctx context.Context, q volumes.Query) (bool, error) {
	devices, err := vms[q.Node].Device(ctx)
	var files []volumes.VolumeID
	for _, device := range devices {
		files = append(files, diskFile(device))
	}
	return containsAll(files, q.Volumes), err
}

// start reads the VM first, since a change names a free slot or a device's key.
func (vms govmomiSDK) start(ctx context.Context, v verb, q volumes.Query) (func(context.Context) error, error) {
	devices, err := vms[q.Node].Device(ctx)
	if err != nil {
		return nil, err
	}
	var spec types.VirtualMachineConfigSpec
	change := func(op types.VirtualDeviceConfigSpecOperation, device types.BaseVirtualDevice) {
		spec.DeviceChange = append(spec.DeviceChange, &types.VirtualDeviceConfigSpec{Operation: op, Device: device})
	}
	if v == detach {
		for _, device := range devices {
			if slices.Contains(q.Volumes, diskFile(device)) {
				change(types.VirtualDeviceConfigSpecOperationRemove, device)
			}
		}
	} else {
		controller, err := devices.FindDiskController("scsi")
		if err != nil {
			return nil, err
		}
		for _, id := range q.Volumes {
			disk := devices.CreateDisk(controller, types.ManagedObjectReference{}, string(id))
			devices = append(devices, disk)
			change(types.VirtualDeviceConfigSpecOperationAdd, disk)
		}
	}
	task, err := vms[q.Node].Reconfigure(ctx, spec)
	if err != nil {
		return nil, err
	}
	return task.Wait, nil
}

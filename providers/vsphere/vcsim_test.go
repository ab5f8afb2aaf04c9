package vsphere_test

import (
	"errors"
	"fmt"
	"reflect"
	"testing"
	"testing/synctest"

	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/drivertest"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestConformanceOnStockVcsim(t *testing.T) {
	t.Cleanup(func() { simulator.TaskDelay.MethodDelay = nil })
	drivertest.Run(t, drivertest.Harness{
		New: func(t *testing.T, timing drivertest.Timing) volumestest.Simulator {
			if simulator.TaskDelay.MethodDelay == nil {
				// Without the hand-off, a VM can be read while its task runs.
				simulator.TaskDelay.MethodDelay = map[string]int{"ReconfigVm": int(timing.OperationTime.Milliseconds()), "LockHandoff": 0}
			}
			return newStock(t, timing.RoundTrip)
		},
		NodeSpellings:   nodeSpellings,
		VolumeSpellings: volumeSpellings,
		BootVolume: func(cloud volumestest.Simulator, node volumes.NodeID) volumes.VolumeID {
			return volumes.VolumeID(backingOf(cloud.(*stock).disks(node)[0]).FileName)
		},
	})
}

func TestOwnersClientOverASocketIsLeftAsItWas(t *testing.T) {
	cloud := newStock(t, 0)
	node, other := cloud.AddNode("a"), cloud.AddNode("b")
	var ids []volumes.VolumeID
	for i := range 10 {
		ids = append(ids, cloud.AddVolume(fmt.Sprint("v", i)))
	}
	owner := connect(serve(t, cloud), nil).Client
	transport, roundTripper, content, version := owner.Transport, owner.RoundTripper, owner.ServiceContent, owner.Version
	client := newClient(t, must(vsphere.New([]vsphere.VCenter{{Client: owner}}, nil)))

	must(client.Attach(t.Context(), testrig.Attaches("vsphere://"+node, ids...)))
	wantState(t, verify(t, client, node, ids...), volumes.Attached, ids...)
	wantState(t, verify(t, client, other, ids...), volumes.Detached, ids...)
	must(client.Detach(t.Context(), testrig.Detaches(node, ids...)))
	wantState(t, verify(t, client, node, ids...), volumes.Detached, ids...)
	check(t, client.Shutdown(t.Context()))

	if owner.Transport != transport || owner.RoundTripper != roundTripper || owner.Version != version || !reflect.DeepEqual(owner.ServiceContent, content) {
		t.Error("the owner's client was changed")
	}
	if ops := cloud.Traffic().ByOp; ops["CreatePropertyCollector"] != ops["DestroyPropertyCollector"] || ops["Logout"] != 0 {
		t.Errorf("calls: %v", ops)
	}
	if _, exists := cloud.Holders(ids[0]); !exists {
		t.Error("a detach deleted the file")
	}
}

// https://github.com/kubernetes-sigs/vsphere-csi-driver/issues/2534
func TestMigratedVolumeAnswersToItsPathAndItsID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const id = "8a1c3a7e-52d4-4c0b-9f6e-0d2b7c1e4f90"
		cloud := newStock(t, 0)
		node, path := cloud.AddNode("a"), cloud.AddVolume("v")
		check(t, cloud.attachAs(node, path, &types.ID{Id: id}))
		client := newClient(t, must(cloud.NewDriver()))

		for range 10 {
			wantState(t, verify(t, client, node, path, id), volumes.Attached, path, id)
		}
		wantState(t, must(client.Attach(t.Context(), testrig.Attaches(node, path, id))).Nodes[node], volumes.Attached, path, id)
		if writes := cloud.Traffic().Writes; writes != 0 {
			t.Errorf("%d tasks, want none", writes)
		}
		if listed := must(client.List(t.Context(), nil)).Nodes[node].Volumes; len(listed) != 1 || listed[id].State != volumes.Attached {
			t.Errorf("listed %v, want the ID alone", listed)
		}

		// CNS does not know this disk, so the path is all that there is to go by.
		must(client.Detach(t.Context(), testrig.Detaches(node, path)))
		testrig.New(t, cloud).WantHolders(path)
	})
}

// https://github.com/vmware-archive/kubernetes-archived/issues/514
func TestStoppedNodeKeepsItsDiskUntilItIsDetached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := newStock(t, 0)
		a, b, v := cloud.AddNode("a"), cloud.AddNode("b"), cloud.AddVolume("v")
		check(t, cloud.Attach(a, v))
		check(t, cloud.StopNode(a))

		// Even a process that has never heard of the holder.
		_, err := newClient(t, must(cloud.NewDriver())).Attach(t.Context(), testrig.Attaches(b, v))
		testrig.New(t, cloud).WantHeldBy(err, a)

		client := newClient(t, must(cloud.NewDriver()))
		got := verify(t, client, a, v)
		if wantState(t, got, volumes.Attached, v); got.State != volumes.NodeStopped {
			t.Errorf("the node is %v", got.State)
		}
		_, err = client.Attach(t.Context(), testrig.Attaches(b, v))
		testrig.New(t, cloud).WantHeldBy(err, a)
		if writes := cloud.Traffic().Writes; writes != 0 {
			t.Errorf("%d tasks, want none", writes)
		}
		must(client.Detach(t.Context(), testrig.Detaches(a, v)))
		must(client.Attach(t.Context(), testrig.Attaches(b, v)))
		testrig.New(t, cloud).WantHolders(v, b)
	})
}

// Stock vcsim says nothing of a new filter's objects until something changes.
func TestNodesThatTheCollectorIsSilentAboutAreReadDirectly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := newStock(t, 0)
		queries := testrig.New(t, cloud).Populate(4, 1)
		client := newClient(t, must(cloud.NewDriver()))
		for n := range queries {
			wantAllAttached(t, client, queries[:n+1])
			wantCalls(t, testrig.New(t, cloud).Cost(func() { wantAllAttached(t, client, queries[:n+1]) }), 2)
		}
	})
}

// Stock vcsim's CNS records an attach, and adds no device.
func TestCNSSuccessWithoutADeviceIsNoSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := newStock(t, 0)
		request := volumes.AttachRequest{Node: cloud.AddNode("a"), Volume: "8a1c3a7e-52d4-4c0b-9f6e-0d2b7c1e4f90"}
		client := must(volumes.New(must(cloud.NewDriver()), &volumes.Options{MaxAttempts: 1}))
		result, _ := client.AttachOne(t.Context(), request)
		wantFailure(t, result, volumes.ErrUnconfirmed, backoff.Transient)
		if _, err := client.AttachOne(t.Context(), request); !errors.Is(err, volumes.ErrAttachedElsewhere) {
			t.Errorf("a second attach, which CNS calls in use: %v", err)
		}
		_ = client.Shutdown(t.Context()) // It may report the unconfirmed attach.
	})
}

func TestParentOfTwoLinkedClonesIsNotDetached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := newStock(t, 0)
		node, base := cloud.AddNode("a"), cloud.AddVolume("base")
		clones := []volumes.VolumeID{cloud.AddVolume("x"), cloud.AddVolume("y")}
		for _, clone := range clones {
			devices := cloud.devices(node)
			disk := devices.CreateDisk(must(devices.FindSCSIController("")), types.ManagedObjectReference{}, string(clone))
			backingOf(disk).Parent = &types.VirtualDiskFlatVer2BackingInfo{}
			backingOf(disk).Parent.FileName = string(base)
			add := &types.VirtualDeviceConfigSpec{Operation: types.VirtualDeviceConfigSpecOperationAdd, Device: disk}
			check(t, await(cloud.vms[node].Reconfigure(t.Context(), types.VirtualMachineConfigSpec{DeviceChange: []types.BaseVirtualDeviceConfigSpec{add}})))
		}
		client := newClient(t, must(cloud.NewDriver()))
		wantState(t, verify(t, client, node, base), volumes.Attached, base)
		result, _ := client.DetachOne(t.Context(), volumes.DetachRequest{Node: node, Volume: base})
		wantFailure(t, result, volumes.ErrIncompatible, backoff.Permanent)
		wantState(t, verify(t, client, node, clones...), volumes.Attached, clones...)
	})
}

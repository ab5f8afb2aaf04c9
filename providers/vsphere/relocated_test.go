package vsphere_test

import (
	"context"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/csicontroller"
)

const queryUUID = "QueryVirtualDiskUuid"

// published returns the ID that a publish of the path is pinned by.
func (r rig) published(node volumes.NodeID, path volumes.VolumeID) volumes.VolumeID {
	publishContext, code := publish(r, r.Client, node, path, oneWriter)
	pinned := private.Info(r.Client).CSI.Pin(path, publishContext)
	if pinned == "" {
		r.Fatalf("%s is not pinned by %v (%v)", path, publishContext, code)
	}
	return pinned
}

func TestPinnedPathIsFoundAfterStorageVMotionAndARestart(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		node, path, bystander := r.sim.AddNode("n"), r.sim.AddVolume("v"), r.sim.AddVolume("bystander")
		pinned := r.published(node, path)
		r.published(node, bystander)
		r.Must(r.sim.Relocate(path, "n/n_1.vmdk"))
		r.Must(r.sim.Relocate(bystander, "n/n_2.vmdk"))

		r.Client = r.restarted()
		got := r.verify(node, pinned, path)
		wantState(r, got, volumes.Attached, pinned)
		wantFailure(r, got.Volumes[path], nil, backoff.Blocked)
		if a, b := must(private.Identify(r.Client, r.Context(), node, pinned)), must(private.Identify(r.Client, r.Context(), node, path)); a != b {
			r.Errorf("one disk is both %s and %s", a, b)
		}
		wantFailure(r, r.attach(node, pinned).Volumes[pinned], volumes.ErrUnsupported, backoff.Permanent)

		wantState(r, r.detach(node, pinned), volumes.Detached, pinned)
		wantState(r, verify(r, r.restarted(), node, pinned), volumes.Detached, pinned)
		r.WantHolders(path)
		r.WantHolders(bystander, node)
	})
}

type oneAttachment csicontroller.VolumeAttachment

func (a oneAttachment) VolumeAttachments(context.Context, csicontroller.VolumeAttachmentQuery) ([]csicontroller.VolumeAttachment, error) {
	return []csicontroller.VolumeAttachment{csicontroller.VolumeAttachment(a)}, nil
}

func TestUnpublishAfterStorageVMotionAndARestart(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		node, path := r.sim.AddNode("n"), r.sim.AddVolume("v")
		publishContext, _ := publish(r, r.Client, node, path, oneWriter)
		r.Must(r.sim.Relocate(path, "n/n_1.vmdk"))
		unpublish := func(opts *csicontroller.Options) error {
			request := &csi.ControllerUnpublishVolumeRequest{NodeId: string(node), VolumeId: string(path)}
			_, err := must(csicontroller.New(r.restarted(), opts)).ControllerUnpublishVolume(r.Context(), request)
			return err
		}
		if unpublish(nil) == nil {
			r.Error("unpublished with no record of the disk's UUID")
		}
		r.Must(unpublish(&csicontroller.Options{Cluster: oneAttachment{Node: node, Volume: path, Attached: true, PublishContext: publishContext}}))
		r.WantHolders(path)
	})
}

func TestCopyOfAPinnedDiskIsNotDetached(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		node, path, copied := r.sim.AddNode("n"), r.sim.AddVolume("v"), r.sim.AddVolume("copy")
		pinned := r.published(node, path)
		r.Must(r.sim.Detach(node, path))
		r.Must(r.sim.Attach(node, copied))
		r.editDisk(node, "copy", func(disk *types.VirtualDisk) { backingOf(disk).Uuid = string(pinned[len(pinned)-32:]) })
		r.Client = r.restarted()
		wantFailure(r, r.detach(node, pinned).Volumes[pinned], nil, backoff.Blocked)
		r.WantHolders(copied, node)
	})
}

func TestAbsentPathIsLookedUpOnlyIfADiskMayHaveMoved(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		node, free, deleted, moved := r.sim.AddNode("n"), r.sim.AddVolume("free"), r.sim.AddVolume("deleted"), r.sim.AddVolume("moved")
		r.Must(r.sim.DeleteVolume(deleted))
		r.Must(r.sim.Attach(node, moved))
		wantState(r, r.verify(node, free, deleted), volumes.Detached, free, deleted)
		r.wantOp(queryUUID, 0)

		r.Must(r.sim.Relocate(moved, "n/n_1.vmdk"))
		for range 3 {
			wantState(r, r.verify(node, free), volumes.Detached, free)
		}
		r.wantOp(queryUUID, 1)
		wantFailure(r, r.attach(node, deleted).Volumes[deleted], volumes.ErrVolumeNotFound, backoff.Permanent)

		r.failCalls(map[string]types.BaseMethodFault{queryUUID: &types.NoPermission{}})
		wantFailure(r, verify(r, r.restarted(), node, free).Volumes[free], nil, backoff.Blocked)
	})
}

func TestVolumeExists(t *testing.T) {
	simulate(t, vspheresim.Options{CNS: true}, nil, func(r rig) {
		gone, tracked, untracked := r.sim.AddNode("gone"), r.sim.AddVolume("tracked"), r.sim.AddVolume("untracked")
		r.Must(r.sim.DeleteNode(gone))
		r.Must(r.sim.SetTracked(untracked, false))
		r.vsanVolume("disks", "a")
		const missing = "8a1c3a7e-52d4-4c0b-9f6e-0d2b7c1e4f90"
		for id, want := range map[volumes.VolumeID]bool{
			tracked: true, untracked: true, "[ds1] kubevols/tracked": true, "[vsan] disks/a": true,
			missing: false, "[ds1] kubevols/missing": false, "[nosuch] kubevols/tracked": false,
		} {
			if got, err := r.Client.VolumeExists(r.Context(), gone, id); got != want || err != nil {
				r.Errorf("%s exists: %v, with error %v", id, got, err)
			}
		}
		r.failCalls(map[string]types.BaseMethodFault{queryUUID: &types.NoPermission{}, "RetrieveVStorageObject": &types.NoPermission{}})
		for _, id := range []volumes.VolumeID{missing, "[ds1] kubevols/missing"} {
			if _, err := r.Client.VolumeExists(r.Context(), gone, id); backoff.ClassOf(err) != backoff.Blocked {
				r.Errorf("a denied lookup of %s gave %v", id, err)
			}
		}
	})
}

package vsphere_test

import (
	"errors"
	"testing"
	"testing/synctest"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/volumes"
)

// wantMoveRefused checks that a move fails with nothing sent. kind may be nil.
func (r rig) wantMoveRefused(move volumes.MoveRequest, kind error) {
	r.Helper()
	var err error
	cost := r.traffic(func() { _, err = r.Client.Move(r.Context(), []volumes.MoveRequest{move}) })
	if cost.Writes != 0 || err == nil || backoff.ClassOf(err) == backoff.Transient {
		r.Errorf("the move gave %v after %d writes", err, cost.Writes)
	}
	if kind != nil && !errors.Is(err, kind) {
		r.Errorf("the move gave %v, want %v", err, kind)
	}
}

// Each case also shows that the attach is refused once the disk is off its source.
func TestMoveForetellsEachRefusal(t *testing.T) {
	type node = vspheresim.NodeSpec
	type volume = vspheresim.VolumeSpec
	for name, test := range map[string]struct {
		to      node
		volume  volume
		shared  bool
		arrange func(rig, volumes.VolumeID)
		kind    error
	}{
		"Privilege":           {to: node{Lacks: "VirtualMachine.Config.AddExistingDisk"}},
		"EncryptionPrivilege": {to: node{Encrypted: true, Lacks: "Cryptographer.AddDisk"}, volume: volume{Encrypted: true}},
		"Encryption":          {volume: volume{Encrypted: true}, kind: volumes.ErrIncompatible},
		"Question":            {to: node{Question: true}},
		"Backup":              {to: node{Disabled: true}},
		"LostDatastore":       {to: node{Inaccessible: vspheresim.Datastore}, kind: volumes.ErrIncompatible},
		"OldHardware":         {to: node{Hardware: 11}, volume: volume{CNS: true}, kind: volumes.ErrIncompatible},
		"ChangeTracking":      {volume: volume{CNS: true, ChangeTracking: true}, kind: volumes.ErrIncompatible},
		"SharedThinDisk":      {shared: true, kind: volumes.ErrIncompatible},
		"UnknownToCNS":        {volume: volume{CNS: true}, arrange: func(r rig, v volumes.VolumeID) { r.Must(r.sim.SetTracked(v, false)) }},
		"StoppedHolder": {kind: volumes.ErrAttachedElsewhere, arrange: func(r rig, _ volumes.VolumeID) {
			stopped := r.sim.AddNode("stopped")
			r.Must(errors.Join(r.sim.StopNode(stopped), r.sim.Attach(stopped, r.sim.AddVolume("w"))))
			r.editDisk(stopped, "w.vmdk", func(disk *types.VirtualDisk) { backingOf(disk).FileName = "[ds1] kubevols/v.vmdk" })
		}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, vspheresim.Options{}, nil, func(r rig) {
				test.to.Name, test.volume.Name = "to", "v"
				from := r.sim.AddNodeWith(node{Name: "from", ChangeTracking: true, Encrypted: true})
				to, v := r.sim.AddNodeWith(test.to), r.sim.AddVolumeWith(test.volume)
				r.Must(r.sim.Attach(from, v))
				if test.arrange != nil {
					test.arrange(r, v)
				}
				r.wantMoveRefused(volumes.MoveRequest{Volume: v, From: from, To: to, Shared: test.shared}, test.kind)

				r.Must(r.sim.Detach(from, v))
				if _, err := r.Client.AttachOne(r.Context(), volumes.AttachRequest{Node: to, Volume: v, Shared: test.shared}); err == nil {
					r.Error("the attach would have worked")
				}
			})
		})
	}
}

func TestMoveIsNotRefusedForWhatItsUserMayNotRead(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		able := func(name string) volumes.NodeID {
			return r.sim.AddNodeWith(vspheresim.NodeSpec{Name: name, ChangeTracking: true, Encrypted: true})
		}
		from, to := able("from"), able("to")
		v := r.sim.AddVolumeWith(vspheresim.VolumeSpec{Name: "v", CNS: true, ChangeTracking: true, Encrypted: true})
		r.Must(r.sim.Attach(from, v))
		r.failCalls(map[string]types.BaseMethodFault{"CnsQueryAllVolume": &types.NoPermission{}, "HasPrivilegeOnEntities": &types.NoPermission{}})
		must(r.Client.Move(r.Context(), []volumes.MoveRequest{{Volume: v, From: from, To: to}}))
		r.WantHolders(v, to)
	})
}

func TestMoveOnStockVcsim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := newStock(t, 0)
		queries := testrig.New(t, cloud).Populate(2, 1)
		move := volumes.MoveRequest{Volume: queries[0].Volumes[0], From: queries[0].Node, To: queries[1].Node}
		must(newClient(t, must(cloud.NewDriver())).Move(t.Context(), []volumes.MoveRequest{move}))
		if testrig.New(t, cloud).WantHolders(move.Volume, move.To); cloud.Traffic().ByOp["HasPrivilegeOnEntities"] != 1 {
			t.Errorf("calls: %v", cloud.Traffic().ByOp)
		}
	})
}

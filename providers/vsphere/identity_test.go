package vsphere_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestNamesThatCannotBeToldApartDoNotPutADiskOnTwoVMs(t *testing.T) {
	for _, pair := range [][2]int{{0, 1}, {1, 0}, {0, 2}, {2, 0}, {1, 2}, {2, 1}} {
		simulate(t, timed, nil, func(r rig) {
			a, b := r.sim.AddNode("a"), r.sim.AddNode("b")
			r.Must(errors.Join(r.sim.StopNode(a), r.sim.StopNode(b)))
			path := r.sim.AddVolumeWith(vspheresim.VolumeSpec{Name: "v", Datastore: vspheresim.VSANDatastore, Migrated: true})
			names := []volumes.VolumeID{path, "[vsan] kubevols/v.vmdk", r.sim.FirstClassID(path)}
			denied := &types.NoPermission{}
			r.failCalls(map[string]types.BaseMethodFault{catalogRead: denied, cnsQuery: denied, convert: denied, queryUUID: denied})
			_, err := r.Client.Attach(r.Context(), append(testrig.Attaches(a, names[pair[0]]), testrig.Attaches(b, names[pair[1]])...))
			if holders, _ := r.sim.Holders(path); len(holders) != 1 || backoff.ClassOf(err) != backoff.Blocked {
				r.Errorf("%v: the disk is on %v, with error %v", pair, holders, err)
			}
		})
	}
}

func TestAttachStuckForDaysIsRememberedUnderEveryNameOfItsDisk(t *testing.T) {
	for _, order := range [][]int{{0, 1}, {1, 0}, {0, 2}, {2, 0}, {0, 1, 2}} {
		simulate(t, vspheresim.Options{}, nil, func(r rig) {
			stopped, other := r.sim.AddNode("stopped"), r.sim.AddNode("other")
			r.Must(r.sim.StopNode(stopped))
			path := r.sim.AddVolumeWith(vspheresim.VolumeSpec{Name: "v", Datastore: vspheresim.VSANDatastore, Migrated: true})
			names := []volumes.VolumeID{path, "[vsan] kubevols/v.vmdk", r.sim.FirstClassID(path)}
			// The first name becomes the disk's identity, even if the stuck attach uses another.
			must(private.Identify(r.Client, r.Context(), stopped, names[order[0]]))
			stuck, next := names[order[len(order)-2]], names[order[len(order)-1]]

			r.troubleFirstTask(vspheresim.TaskFault{Delay: 49 * time.Hour})
			wantFailure(r, r.attach(stopped, stuck).Volumes[stuck], volumes.ErrUnconfirmed, backoff.Transient)
			time.Sleep(48 * time.Hour)
			wantFailure(r, r.attach(other, next).Volumes[next], nil, backoff.Conflict)
			time.Sleep(time.Hour)
			r.WantHolders(path, stopped)
		})
	}
}

func TestListedIDIsMatchedToItsPathByAUserWhoMayOnlyRead(t *testing.T) {
	simulate(t, vspheresim.Options{}, nil, func(r rig) {
		node, path := r.sim.AddNode("n"), r.sim.AddVolumeWith(vspheresim.VolumeSpec{Name: "v", Migrated: true})
		r.Must(r.sim.Attach(node, path))
		r.failCalls(map[string]types.BaseMethodFault{"RetrieveVStorageObject": &types.NoPermission{}})
		id := r.sim.FirstClassID(path)
		wantState(r, must(r.Client.List(r.Context(), nil)).Nodes[node], volumes.Attached, id)
		identify := func(id volumes.VolumeID) volumes.VolumeKey {
			return must(private.Identify(r.Client, r.Context(), node, id))
		}
		if other := identify("[ds2] kubevols/v"); identify(id) != identify(path) || identify(id) == other {
			r.Errorf("the ID is %s, its path %s, and another path %s", identify(id), identify(path), other)
		}
	})
}

func TestAttachStuckOnAStoppedVMIsRememberedWhileItsTaskRuns(t *testing.T) {
	for _, loseReply := range []bool{false, true} {
		simulate(t, vspheresim.Options{}, nil, func(r rig) {
			stopped, other, v := r.sim.AddNode("stopped"), r.sim.AddNode("other"), r.sim.AddVolume("v")
			r.Must(r.sim.StopNode(stopped))
			r.troubleFirstTask(vspheresim.TaskFault{Delay: 4 * time.Hour})
			var lost atomic.Bool
			r.sim.SetFaults(func(request volumestest.Request) (fault volumestest.Fault) {
				if request.Write && loseReply && !lost.Swap(true) {
					fault.Kind = volumestest.LoseReply
				}
				return fault
			})
			wantFailure(r, r.attach(stopped, v).Volumes[v], volumes.ErrUnconfirmed, backoff.Transient)
			time.Sleep(3 * time.Hour)
			wantFailure(r, r.attach(other, v).Volumes[v], nil, backoff.Conflict)
			time.Sleep(time.Hour)
			r.WantHolders(v, stopped)
		})
	}
}

func TestCallsKeepTheirOrderUnderOtherNamesOfTheDiskAndTheNode(t *testing.T) {
	simulate(t, vspheresim.Options{RoundTrip: 400 * time.Millisecond}, nil, func(r rig) {
		const alias = "50000000-0000-4000-8000-000000000001"
		node := r.sim.AddNodeWith(vspheresim.NodeSpec{Name: "n", InstanceUUID: alias})
		path := r.sim.AddVolumeWith(vspheresim.VolumeSpec{Name: "v", Migrated: true})
		id := r.sim.FirstClassID(path)
		var earlier sync.WaitGroup
		for _, name := range []volumes.VolumeID{path, id} {
			earlier.Go(func() { wantState(r, r.detach(alias, name), volumes.Detached, name) })
			time.Sleep(time.Millisecond)
		}
		wantState(r, r.attach(node, path), volumes.Attached, path)
		earlier.Wait()
		r.WantHolders(path, node)
	})
}

package vsphere_test

import (
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// reregisterAt registers a node again just before each call whose number, from 1, is picked.
func (r rig) reregisterAt(node volumes.NodeID, picks func(call int32) bool) (calls *atomic.Int32) {
	calls = new(atomic.Int32)
	r.sim.SetCallFaults(func(string) types.BaseMethodFault {
		if picks(calls.Add(1)) {
			r.Must(r.sim.Reregister(node))
		}
		return nil
	})
	return calls
}

// withStoppedHolder gives a test a volume whose holder takes no lock, and a node to attach it to.
func withStoppedHolder(t *testing.T, opts *vsphere.Options, test func(r rig, node, holder volumes.NodeID, v volumes.VolumeID)) {
	simulate(t, vspheresim.Options{}, opts, func(r rig) {
		node, holder, v := r.sim.AddNode("n"), r.sim.AddNode("holder"), r.sim.AddVolume("v")
		r.Must(errors.Join(r.sim.Attach(holder, v), r.sim.StopNode(holder)))
		test(r, node, holder, v)
	})
}

func TestHolderIsFoundWheneverItIsRegisteredAgain(t *testing.T) {
	for _, opts := range []*vsphere.Options{nil, {DisableIncremental: true}} {
		for _, readBefore := range []bool{false, true} {
			for nth, reached := int32(1), true; reached; nth++ {
				withStoppedHolder(t, opts, func(r rig, node, holder volumes.NodeID, v volumes.VolumeID) {
					if readBefore {
						r.verify(holder)
					}
					calls := r.reregisterAt(holder, func(call int32) bool { return call == nth })
					r.WantHeldBy(r.attach(node, v).Volumes[v].Err, holder)
					r.WantHolders(v, holder)
					reached = calls.Load() > nth
				})
			}
		}
	}
}

func TestHolderThatKeepsBeingRegisteredAgainLetsNoAttachThrough(t *testing.T) {
	withStoppedHolder(t, nil, func(r rig, node, holder volumes.NodeID, v volumes.VolumeID) {
		r.reregisterAt(holder, func(int32) bool { return true })
		wantFailure(r, r.attach(node, v).Volumes[v], nil, backoff.Transient)
		r.WantHolders(v, holder)
	})
}

func TestStoppedHolderOnAnotherVCenter(t *testing.T) {
	for storage, held := range map[string]bool{"san": true, "its-own": false} {
		synctest.Test(t, func(t *testing.T) {
			here := newSim(t, vspheresim.Options{Name: "here.test", Storage: "san", FewDevices: true})
			there := newSim(t, vspheresim.Options{Name: "there.test", Storage: storage, FewDevices: true})
			var vcenters []vsphere.VCenter
			for _, sim := range []*vspheresim.Sim{here, there} {
				client, login, err := sim.Connect()
				check(t, err)
				vcenters = append(vcenters, vsphere.VCenter{Client: client, Login: login})
			}
			r := newRig(t, here, must(vsphere.New(vcenters, nil)))
			node, holder, v := here.AddNode("n"), there.AddNode("holder"), here.AddVolume("v")
			check(t, errors.Join(there.Attach(holder, there.AddVolume("v")), there.StopNode(holder)))
			r.verify(holder)
			if held {
				r.WantHeldBy(r.attach(node, v).Volumes[v].Err, holder)
				check(t, there.Reregister(holder))
				r.WantHeldBy(r.attach(node, v).Volumes[v].Err, holder)
				check(t, there.Detach(holder, v))
			}
			wantState(t, r.attach(node, v), volumes.Attached, v)
		})
	}
}

func TestDetachEndsTheDoubtOverALostAttach(t *testing.T) {
	simulate(t, vspheresim.Options{CNS: true, OperationTime: time.Minute}, nil, func(r rig) {
		first, second, v, other := r.sim.AddNode("first"), r.sim.AddNode("second"), r.sim.AddVolume("v"), r.sim.AddVolume("other")
		r.sim.SetFaults(func(request volumestest.Request) (fault volumestest.Fault) {
			if request.Write {
				fault.Kind = volumestest.Unavailable
			}
			return fault
		})
		wantFailure(r, r.attach(first, v).Volumes[v], volumes.ErrUnconfirmed, backoff.Transient)
		r.sim.SetFaults(nil)
		wantState(r, r.detach(first, v), volumes.Detached, v)

		// The first VM's next task could pass for the lost one.
		var busy sync.WaitGroup
		defer busy.Wait()
		busy.Go(func() { wantState(r, r.attach(first, other), volumes.Attached, other) })
		time.Sleep(time.Second)
		wantState(r, r.attach(second, v), volumes.Attached, v)
	})
}

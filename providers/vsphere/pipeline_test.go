package vsphere_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

const farAway, taskTime = 300 * time.Millisecond, 2 * time.Second

// taskStarts records when each task is asked for, and gives the nth, from 0, its trouble.
func (r rig) taskStarts(trouble map[int]vspheresim.TaskFault) *[]time.Time {
	var starts []time.Time
	r.sim.SetTaskFaults(func(vspheresim.TaskRequest) vspheresim.TaskFault {
		starts = append(starts, time.Now())
		return trouble[len(starts)-1]
	})
	return &starts
}

// warmUp makes the lookups and collectors of a first write.
func (r rig) warmUp(node volumes.NodeID) {
	v := r.sim.AddVolume("warm-up")
	wantState(r, r.attach(node, v), volumes.Attached, v)
	time.Sleep(time.Second)
}

func TestEachWriteReturnsWhenItsOwnTaskEnds(t *testing.T) {
	// The second disk's task is the next one, or else the one after a refusal.
	for queues, slow := range map[bool]int{true: 1, false: 2} {
		farVCenter(t, queues, func(r rig, node volumes.NodeID) {
			ids := r.volumes("v", 2)
			starts := r.taskStarts(map[int]vspheresim.TaskFault{slow: {Delay: time.Minute}})
			var second sync.WaitGroup
			second.Go(func() {
				time.Sleep(time.Millisecond)
				wantState(r, r.attach(node, ids[1]), volumes.Attached, ids[1])
			})
			wantState(r, r.attach(node, ids[0]), volumes.Attached, ids[0])
			returned := time.Now()
			if second.Wait(); returned.Sub((*starts)[0]) > taskTime+farAway*3/2 {
				r.Errorf("the first returned %v after its task began", returned.Sub((*starts)[0]))
			}
		})
	}
}

func TestFailureInTheMiddleOfAVMsTasksIsItsOwn(t *testing.T) {
	for queues, refused := range map[bool]int{true: 0, false: 1} {
		simulate(t, vspheresim.Options{CNS: true, RoundTrip: roundTrip, OperationTime: taskTime, QueueCNSTasks: queues}, nil, func(r rig) {
			node, holder, ids := r.sim.AddNode("n"), r.sim.AddNode("holder"), r.volumes("v", 7)
			check(r, r.sim.SetLocked(ids[1], true)) // Its task succeeds, with a fault inside.
			check(r, r.sim.Attach(holder, ids[3]))
			check(r, r.sim.StopNode(holder))
			check(r, r.sim.Attach(node, ids[4]))
			r.taskStarts(map[int]vspheresim.TaskFault{3 + refused: {Fault: &types.NoPermission{}}})
			got := attachEach(r, node, ids, 200*time.Millisecond)
			wantState(r, got, volumes.Attached, ids[0], ids[2], ids[4], ids[6])
			wantFailure(r, got.Volumes[ids[1]], volumes.ErrAttachedElsewhere, backoff.Conflict)
			r.WantHeldBy(got.Volumes[ids[3]].Err, holder)
			wantFailure(r, got.Volumes[ids[5]], nil, backoff.Blocked)
			r.wantOp("CnsAttachVolume", 5+refused)
		})
	}
}

func TestAnAttachThatTakesAWithdrawnOnesTurnIsCheckedForHolders(t *testing.T) {
	farVCenter(t, true, func(r rig, node volumes.NodeID) {
		holder, ids := r.sim.AddNode("holder"), r.volumes("v", 3)
		running, withdrawn, held := ids[0], ids[1], ids[2]
		check(r, r.sim.Attach(holder, held))
		// A disk that shows no ID makes the driver ask the catalog about each attach.
		check(r, r.sim.Attach(node, r.sim.AddVolumeWith(vspheresim.VolumeSpec{Name: "plain"})))
		ctx, leave := context.WithCancel(r.Context())
		defer leave()
		var late sync.WaitGroup
		var sent atomic.Int32
		r.sim.SetFaults(func(request volumestest.Request) volumestest.Fault {
			if request.Write && sent.Add(1) == 1 {
				late.Go(func() { r.WantHeldBy(r.attach(node, held).Volumes[held].Err, holder) })
			}
			if request.Op == "RetrieveVStorageObject" && sent.Load() > 0 {
				leave()
			}
			return volumestest.Fault{}
		})
		_, _ = r.Client.Attach(ctx, testrig.Attaches(node, running, withdrawn))
		if late.Wait(); sent.Load() != 1 {
			r.Errorf("%d attaches were sent, want only the first", sent.Load())
		}
	})
}

func TestTaskThatChangedNothingIsNoSuccessBesideTheNext(t *testing.T) {
	for queues, refused := range map[bool]int{true: 0, false: 1} {
		simulate(t, vspheresim.Options{CNS: true, RoundTrip: roundTrip, OperationTime: taskTime, QueueCNSTasks: queues}, nil, func(r rig) {
			query := r.Populate(1, 3)[0]
			r.taskStarts(map[int]vspheresim.TaskFault{0: {NoEffect: true}, 1 + refused: {NoEffect: true}})
			wantState(r, r.detach(query.Node, query.Volumes...), volumes.Detached, query.Volumes...)
			for _, id := range query.Volumes {
				r.WantHolders(id)
			}
		})
	}
}

func TestOnlyWhatCanShareATaskIsGathered(t *testing.T) {
	for _, test := range []struct {
		opts           vspheresim.Options
		attach, detach time.Duration
	}{
		{vspheresim.Options{CNS: true}, 0, 0},
		{vspheresim.Options{CNS: true, APIVersion: "9.1.0.0"}, 50 * time.Millisecond, 0},
		{vspheresim.Options{}, 50 * time.Millisecond, 50 * time.Millisecond},
	} {
		simulate(t, test.opts, nil, func(r rig) {
			node, v := r.sim.AddNode("n"), r.sim.AddVolume("v")
			r.warmUp(node)
			attach, detach := testrig.Timed(func() { r.attach(node, v) }), testrig.Timed(func() { r.detach(node, v) })
			if attach.Round(time.Millisecond) != test.attach || detach.Round(time.Millisecond) != test.detach {
				r.Errorf("with %+v, an attach took %v and a detach %v", test.opts, attach, detach)
			}
		})
	}
}

// storm attaches a disk to each of many new VMs, and returns how long that took.
func (r rig) storm(nodes int) time.Duration {
	var requests []volumes.AttachRequest
	for i := range nodes {
		name := fmt.Sprint(time.Now().Unix(), "-", i)
		requests = append(requests, testrig.Attaches(r.sim.AddNode(name), r.sim.AddVolume("v"+name))...)
	}
	return testrig.Timed(func() { must(r.Client.Attach(r.Context(), requests)) })
}

func TestCapFallsWhileVCenterQueuesTasksAndKeepsItBusy(t *testing.T) {
	const capacity, nodes = 10, 200
	simulate(t, vspheresim.Options{CNS: true, RoundTrip: roundTrip, OperationTime: taskTime, MaxRunningTasks: capacity}, nil, func(r rig) {
		queued := make(chan int, 1)
		time.AfterFunc(25*time.Second, func() { queued <- r.sim.QueuedTasks() })
		if took, floor := r.storm(nodes), taskTime*nodes/capacity; took > floor*102/100 {
			r.Errorf("the storm took %v, and vCenter needs %v", took, floor)
		}
		if n := <-queued; n > 2*capacity {
			r.Errorf("%d tasks were still queued", n)
		}
		// The queue has gone, and so has the lower cap.
		time.AfterFunc(time.Second, func() { queued <- r.sim.QueuedTasks() })
		if r.storm(40); <-queued != 40-capacity {
			r.Error("the next storm was held back")
		}
	})
}

func TestAFewQueuedTasksLeaveTheCapAlone(t *testing.T) {
	simulate(t, vspheresim.Options{CNS: true, RoundTrip: roundTrip, OperationTime: 6 * time.Second, MaxRunningTasks: 1}, nil, func(r rig) {
		var few sync.WaitGroup
		few.Go(func() { r.storm(4) })
		time.Sleep(13 * time.Second) // The second has ended, after 6 s in the queue.
		few.Go(func() { r.storm(30) })
		if time.Sleep(time.Second); r.sim.QueuedTasks() != 31 {
			r.Errorf("%d tasks are queued, want all 31", r.sim.QueuedTasks())
		}
		few.Wait()
	})
}

package gcepd_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/gcesim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// https://github.com/kubernetes-sigs/gcp-compute-persistent-disk-csi-driver/issues/965
func TestLateDetachCannotRemoveFreshAttachment(t *testing.T) {
	for _, variant := range []string{"Plain", "LostReply", "Restart", "LostReplyAndRestart"} {
		t.Run(variant, func(t *testing.T) {
			simulate(t, gcesim.Options{OperationTime: 3 * time.Second, Parallelism: 2, NewestFirst: true}, func(r *rig) {
				node := r.AddNode("node")
				disk := r.attached(node, "pvc")
				r.faultOperations(1, disk, gcesim.OperationFault{Delay: 90 * time.Second})
				if strings.Contains(variant, "LostReply") {
					r.FaultFirst(1, opDetach, volumestest.Fault{Kind: volumestest.LoseReply})
				}
				r.wantUnconfirmed(errOf(r.detachAll(r.Within(15*time.Second), node, disk)))
				if strings.Contains(variant, "Restart") {
					r.restart()
				}
				if _, err := r.detachAll(r.Within(15*time.Second), node, disk); err == nil {
					r.Error("a detach succeeded while its operation was held")
				}
				r.Must(r.attach(node, disk))

				time.Sleep(10 * time.Minute)
				r.WantHolders(disk, node)
				ops := r.Operations()
				if len(ops) != 2 || ops[0].Type != "detachDisk" || ops[1].Inserted.Before(ops[0].Finished) {
					r.Errorf("want one detach and then one attach, got %+v", ops)
				}
			})
		})
	}
}

// https://github.com/kubernetes-sigs/gcp-compute-persistent-disk-csi-driver/issues/1129
func TestBurstStaysWithinTheOperationQueue(t *testing.T) {
	for _, test := range []struct {
		name          string
		depth, others int
		maxRefusals   int
	}{
		{"Alone", 32, 0, 0},
		{"QueueShared", 32, 30, 100},
		{"QueueShorterThanExpected", 8, 0, 150},
	} {
		t.Run(test.name, func(t *testing.T) {
			simulate(t, gcesim.Options{OperationTime: 3 * time.Second, QueueDepth: test.depth}, func(r *rig) {
				busy, other := r.AddNode("busy"), r.AddNode("other")
				for range test.others {
					r.Must(r.StartOther(busy, time.Minute))
				}
				disks := r.disks("pvc", 100)
				var burst sync.WaitGroup
				burst.Go(func() { equal(r, "error", r.attach(busy, disks...), nil) })
				time.Sleep(time.Second)
				atMost(r, "time on the other node", testrig.Timed(func() { r.Must(r.attach(other, r.AddVolume("single"))) }), 3600*time.Millisecond)
				burst.Wait()
				for _, disk := range disks {
					r.WantHolders(disk, busy)
				}
				atMost(r, "refused writes", r.Traffic().Writes-101, test.maxRefusals)
			})
		})
	}
}

func TestFullQueueIsBusyAndSlowsNoOtherNode(t *testing.T) {
	simulate(t, gcesim.Options{OperationTime: time.Second}, func(r *rig) {
		busy, other, disks := r.AddNode("busy"), r.AddNode("other"), r.disks("pvc", 20)
		for range 32 {
			r.Must(r.StartOther(busy, time.Minute))
		}
		err := r.attach(busy, disks...)
		r.WantErr(err, nil, backoff.Conflict)
		if _, ok := backoff.RetryAfter(err); !ok || !strings.Contains(fmt.Sprint(err), "node is busy") || errors.Is(err, volumes.ErrUnconfirmed) {
			r.Errorf("got %v, want a clean refusal that says the node is busy and for how long", err)
		}
		atMost(r, "probes of the full queue, at one for each attempt", r.Traffic().Writes, 4*len(disks))
		atMost(r, "time on the other node", testrig.Timed(func() { r.Must(r.attach(other, r.AddVolume("single"))) }), 1600*time.Millisecond)
		time.Sleep(time.Minute)
		r.Must(r.attach(busy, disks...))
	})
}

// https://github.com/kubernetes-sigs/gcp-compute-persistent-disk-csi-driver/issues/1029
func TestMissingDiskDoesNotStarveItsNode(t *testing.T) {
	simulate(t, gcesim.Options{OperationTime: 3 * time.Second}, func(r *rig) {
		node, missing, healthy := r.AddNode("node"), r.AddVolume("missing"), r.AddVolume("healthy")
		r.Must(r.DeleteVolume(missing))
		var loop sync.WaitGroup
		loop.Go(func() {
			for range 30 {
				r.WantErr(r.attach(node, missing), volumes.ErrVolumeNotFound, backoff.Permanent)
				equal(r, "detach error", r.detach(node, missing), nil)
			}
		})
		time.Sleep(5 * time.Second)
		atMost(r, "time", testrig.Timed(func() { r.Must(r.attach(node, healthy)) }), 3700*time.Millisecond)
		loop.Wait()
		equal(r, "writes", r.Traffic().Writes, 1)
	})
}

// https://github.com/hashicorp/terraform-provider-google/issues/8360
func TestRateLimitIsThrottlingAndForbiddenIsNot(t *testing.T) {
	simulate(t, gcesim.Options{}, func(r *rig) {
		queries := r.cluster(200, 1, 3)
		locked := r.CreateNode(gcesim.NodeSpec{Project: "locked", Name: "node"})
		r.SetProjectDenied("locked", true)
		time.Sleep(15 * time.Second)
		r.UseQuota(gcesim.Project, gcesim.Region, gcesim.Reads, 1500)

		var callers sync.WaitGroup
		for _, query := range queries {
			callers.Go(func() {
				for {
					result := r.verifyOne(query.Node, query.Volumes[0])
					if result.Err == nil {
						equal(r, "state", result.State, volumes.Attached)
						return
					}
					r.WantErr(result.Err, nil, backoff.Throttled)
					equal(r, "state while throttled", result.State, volumes.Unknown)
					wait, _ := backoff.RetryAfter(result.Err)
					time.Sleep(max(wait, time.Second))
				}
			})
		}
		denied := r.verifyOne(locked, "pvc")
		r.WantErr(denied.Err, nil, backoff.Blocked)
		equal(r, "state when denied", denied.State, volumes.Unknown)
		atMost(r, "time until all were answered", testrig.Timed(callers.Wait), 50*time.Second)
		atMost(r, "throttled calls", r.Traffic().Throttled, 6)
	})
}

// https://github.com/kubernetes/kubernetes/issues/19953
// https://github.com/kubernetes/kubernetes/issues/48968
func TestDiskInUse(t *testing.T) {
	cases := map[string]struct {
		holder   string
		stopped  bool
		readOnly bool
	}{
		"ByThisNode":            {holder: "node-1"},
		"ByASimilarName":        {holder: "node-10"},
		"ByAStoppedNode":        {holder: "node-10", stopped: true},
		"ByThisNodeInOtherMode": {holder: "node-1", readOnly: true},
	}
	for name, test := range cases {
		// A holder that comes after the driver's reads is found only by the refusal.
		for _, when := range []string{"Before", "JustBeforeTheWrite"} {
			t.Run(name+"/"+when, func(t *testing.T) {
				bothWays(t, gcesim.Options{OperationTime: time.Second}, func(r *rig) {
					nodes := map[string]volumes.NodeID{"node-1": r.AddNode("node-1"), "node-10": r.AddNode("node-10")}
					node, holder, disk := nodes["node-1"], nodes[test.holder], r.AddVolume("pvc")
					hold := func() { equal(r, "error", r.AttachAs(holder, disk, gcesim.AttachSpec{ReadOnly: test.readOnly}), nil) }
					if test.stopped {
						r.Must(r.StopNode(holder))
					}
					wantWrites := 0
					if when == "Before" {
						hold()
					} else {
						wantWrites = 1
						r.beforeFirstWrite(hold)
					}
					switch err := r.attach(node, disk); {
					case holder != node:
						r.WantHeldBy(err, holder)
					case test.readOnly:
						r.WantErr(err, volumes.ErrIncompatible, backoff.Permanent)
					default:
						r.Must(err)
					}
					r.WantHolders(disk, holder)
					r.wantState(holder, disk, volumes.Attached)
					equal(r, "writes", r.Traffic().Writes, wantWrites)
				})
			})
		}
	}
}

// beforeFirstWrite runs fn as the next write reaches the cloud.
func (r *rig) beforeFirstWrite(fn func()) {
	var once sync.Once
	r.SetFaults(func(request volumestest.Request) volumestest.Fault {
		if request.Write {
			once.Do(fn)
		}
		return volumestest.Fault{}
	})
}

// https://github.com/kubernetes/kubernetes/pull/80923
func TestBootDiskTakesASlot(t *testing.T) {
	simulate(t, gcesim.Options{OperationTime: 3 * time.Second}, func(r *rig) {
		node, disks := r.CreateNode(gcesim.NodeSpec{Name: "small", MaxDisks: 16}), r.disks("pvc", 16)
		report, _ := r.attachAll(r.Ctx, node, disks...)
		var on, off []volumes.VolumeID
		for _, disk := range disks {
			if err := report.Volume(node, disk).Err; err != nil {
				r.WantErr(err, volumes.ErrNodeFull, backoff.Blocked)
				off = append(off, disk)
			} else {
				on = append(on, disk)
			}
		}
		if len(off) != 1 || r.Traffic().Writes != 16 {
			r.Fatalf("%d disks failed after %d writes, want 1 after 16", len(off), r.Traffic().Writes)
		}
		r.Must(r.detach(node, on[0]))
		r.Must(r.attach(node, off[0]))
		equal(r, "request IDs", len(r.requestIDs("/attachDisk")), 17)
	})
}

// https://github.com/kubernetes-sigs/gcp-compute-persistent-disk-csi-driver/pull/2390
func TestDetachWaitsOutAnAbandonedAttach(t *testing.T) {
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("Restart=", restart), func(t *testing.T) {
			simulate(t, gcesim.Options{OperationTime: 40 * time.Second}, func(r *rig) {
				node, disk := r.AddNode("node"), r.AddVolume("pvc")
				r.wantUnconfirmed(errOf(r.attachAll(r.Within(15*time.Second), node, disk)))
				if restart {
					r.restart()
				}
				time.Sleep(time.Second)
				for tries := 1; errOf(r.detachAll(r.Within(15*time.Second), node, disk)) != nil; tries++ {
					if tries == 6 {
						r.Fatal("the detach does not converge under short deadlines")
					}
				}
				r.WantHolders(disk)
				time.Sleep(10 * time.Minute)
				r.WantHolders(disk)
				equal(r, "operations", len(r.Operations()), 2)
			})
		})
	}
}

// https://github.com/kubernetes-sigs/gcp-compute-persistent-disk-csi-driver/issues/942
func TestAttachDuringBackoffIsNotReportedDone(t *testing.T) {
	simulate(t, gcesim.Options{OperationTime: time.Second}, func(r *rig) {
		node, disk := r.AddNode("node"), r.AddVolume("pvc")
		r.Client = r.newClient(nil, &volumes.Options{RetryPolicy: backoff.Policy{Default: backoff.Curve{Initial: 10 * time.Second, Max: 10 * time.Second}}})
		r.faultOperations(1, disk, gcesim.OperationFault{Code: "INTERNAL_ERROR"})
		var first sync.WaitGroup
		first.Go(func() { equal(r, "error", r.attach(node, disk), nil) })
		time.Sleep(3 * time.Second)

		// A caller who cannot wait for the retry gets an attempt of its own.
		r.WantHolders(disk)
		r.Must(errOf(r.attachAll(r.Within(2*time.Second), node, disk)))
		r.WantHolders(disk, node)
		first.Wait()
	})
}

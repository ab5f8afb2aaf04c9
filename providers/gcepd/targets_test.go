package gcepd_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/internal/sim/gcesim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/volumes"
)

func TestTargetVerify1000Nodes(t *testing.T) {
	simulate(t, gcesim.Options{}, func(r *rig) {
		queries := r.cluster(1000, 15, 3)
		took := testrig.Timed(func() { atMost(r, "calls for 1,000 nodes x 15 disks", r.verifyAttached(queries), 3) })
		atMost(r, "time, with the zones in parallel", took, roundTrip)
	})
}

// Name filters outgrow their limit, and single gets the quota, in a big cluster:
// https://github.com/kubernetes/kubernetes/pull/81034
// https://github.com/kubernetes/kubernetes/pull/27741
func TestTargetVerify5000Nodes(t *testing.T) {
	simulate(t, gcesim.Options{}, func(r *rig) {
		queries := r.cluster(5000, 4, 3)
		atMost(r, "calls for 1 node, cold", r.verifyAttached(queries[4999:]), 1)
		atMost(r, "calls for 5,000 nodes x 4 disks", r.verifyAttached(queries), 12)
		equal(r, "lists", r.Traffic().ByOp[opList], 12)
		equal(r, "throttles", r.Traffic().Throttled, 0)
		atMost(r, "calls for 1 node, warm", r.verifyAttached(queries[4999:]), 1)
	})
}

func TestTargetAttachAndDetach32Disks(t *testing.T) {
	for name, opts := range map[string]gcesim.Options{
		"Parallel":   {OperationTime: 10 * time.Second},
		"OneAtATime": {OperationTime: 3 * time.Second, Parallelism: 1},
		"Reordered":  {OperationTime: 10 * time.Second, Parallelism: 8, NewestFirst: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, opts, func(r *rig) {
				node, disks := r.AddNode("node"), r.disks("pvc", 32)
				// A write and a wait each, a read for each moment at which some end, 3 reads
				// first, and a listing again for every 30 s.
				rounds := 32 / cmp.Or(opts.Parallelism, 32)
				limit := 2*32 + rounds + 3 + rounds*int(opts.OperationTime/time.Second)/30
				atMost(r, "calls to attach", r.calls(func() { r.Must(r.attach(node, disks...)) }), limit)
				for _, disk := range disks {
					r.WantHolders(disk, node)
				}
				// The 3 first reads find it done, and a read at rest and a listing confirm that.
				atMost(r, "calls to attach again", r.calls(func() { r.Must(r.attach(node, disks...)) }), 5)
				atMost(r, "calls to detach", r.calls(func() { r.Must(r.detach(node, disks...)) }), limit)
				for _, disk := range disks {
					r.WantHolders(disk)
				}
				atMost(r, "calls to detach again", r.calls(func() { r.Must(r.detach(node, disks...)) }), 4)
			})
		})
	}
}

func TestTarget32SingleCallers(t *testing.T) {
	simulate(t, gcesim.Options{OperationTime: 10 * time.Second}, func(r *rig) {
		node := r.AddNode("node")
		var callers sync.WaitGroup
		for _, disk := range r.disks("pvc", 32) {
			callers.Go(func() { equal(r, "error", r.attach(node, disk), nil) })
		}
		atMost(r, "time", testrig.Timed(callers.Wait), 11*time.Second)
		atMost(r, "calls", r.Traffic().Calls, 70)
	})
}

func TestTargetOperationIsNoticedPromptly(t *testing.T) {
	for name, hold := range map[string]time.Duration{"WaitHolds": 0, "WaitReturnsEarly": 3 * time.Second, "WaitReturnsAtOnce": -1} {
		t.Run(name, func(t *testing.T) {
			simulate(t, gcesim.Options{OperationTime: 10*time.Second + time.Millisecond, WaitHold: hold}, func(r *rig) {
				node, disk := r.AddNode("node"), r.AddVolume("pvc")
				limit := 200 * time.Millisecond
				if hold < 0 {
					limit = 3 * time.Second // It has to poll, has seen no operation yet, and just misses this one at 10 s.
				}
				r.Log("whole attach:", testrig.Timed(func() { r.Must(r.attach(node, disk)) }))
				atMost(r, "attach noticed after", time.Since(r.Operations()[0].Finished), limit)
				r.Log("whole detach:", testrig.Timed(func() { r.Must(r.detach(node, disk)) }))
				atMost(r, "detach noticed after", time.Since(r.Operations()[1].Finished), limit)
			})
		})
	}
}

func TestTargetCancelledVerify(t *testing.T) {
	simulate(t, gcesim.Options{PageSize: 10}, func(r *rig) {
		queries := r.cluster(300, 0, 3)
		const cancelAt = roundTrip + 10*time.Millisecond // The second pages are on their way.
		ctx, cancel := context.WithCancel(r.Ctx)
		time.AfterFunc(cancelAt, cancel)
		took := testrig.Timed(func() {
			if report, _ := r.Client.Verify(ctx, queries); !errors.Is(report.Err(), context.Canceled) {
				r.Errorf("got error %v, want a cancellation", report.Err())
			}
		})
		atMost(r, "time from the cancel to the return", took-cancelAt, 0)
		sent := len(r.sent("/instances"))
		equal(r, "pages asked for", sent, 6)
		time.Sleep(time.Minute)
		atMost(r, "pages asked for afterwards", len(r.sent("/instances"))-sent, 0)
		// The SDK alone would have let the requests in flight run on.
		equal(r, "pages that reached the server", r.Traffic().Calls, 3)
		equal(r, "state of a node afterwards", r.verifyOne(queries[0].Node, "pvc").State, volumes.Detached)
	})
}

// A merged queue runs the first operation alone, and the rest of the 32 together, by turns.
func TestTargetMergedOperations(t *testing.T) {
	for _, test := range []struct {
		merged              bool
		disks, turns, calls int
	}{{false, 1, 1, 6}, {true, 1, 1, 6}, {false, 32, 1, 68}, {true, 32, 2, 69}, {false, 100, 4, 225}, {true, 100, 8, 230}} {
		t.Run(fmt.Sprint("Merged=", test.merged, "/", test.disks), func(t *testing.T) {
			const each = 10 * time.Second
			simulate(t, gcesim.Options{OperationTime: each, MergeQueued: test.merged}, func(r *rig) {
				atMost(r, "time", testrig.Timed(func() { r.attachAcross(1, test.disks) }), time.Duration(test.turns)*(each+time.Second))
				atMost(r, "calls", r.Traffic().Calls, test.calls)
			})
		})
	}
}

package drivertest

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func (r *rig) faultAll(fault volumestest.Fault) {
	r.cloud.SetFaults(func(volumestest.Request) volumestest.Fault { return fault })
}

func testFailedReads(r *rig) {
	before := r.cloud.Traffic()
	node, gone := r.node(), r.node()
	volume := r.attached(node)
	r.must(r.cloud.DeleteNode(gone))

	for _, fault := range []struct {
		kind  volumestest.FaultKind
		class backoff.Class
	}{
		{volumestest.Unavailable, backoff.Transient},
		{volumestest.Deny, backoff.Blocked},
		{volumestest.LoseReply, backoff.Transient},
		{volumestest.Throttle, backoff.Throttled},
	} {
		r.faultAll(volumestest.Fault{Kind: fault.kind})
		report, err := r.client.Verify(r.ctx, []volumes.Query{ask(node, volume), ask(gone, volume)})
		// Some clouds say "unavailable" when they are overloaded.
		if fault.kind != volumestest.Unavailable || backoff.ClassOf(err) != backoff.Throttled {
			r.wantClass(err, fault.class)
		}
		for _, id := range []volumes.NodeID{node, gone} {
			got := report.Nodes[id]
			if result := got.Volumes[volume]; got.Err == nil || got.State != volumes.NodeUnknown || result.Err == nil || result.State != volumes.Unknown {
				r.Errorf("fault %d: a node that could not be read is %+v", fault.kind, got)
			}
		}
		if _, err := r.client.List(r.ctx, nil); err == nil {
			r.Errorf("fault %d: List succeeded", fault.kind)
		}
		if fault.kind != volumestest.LoseReply {
			if result, err := r.detach(r.ctx, node, volume); err == nil || result.State == volumes.Detached {
				r.Errorf("fault %d: a detach is %v with error %v", fault.kind, result.State, err)
			}
		}

		r.cloud.SetFaults(nil)
		time.Sleep(3 * time.Minute)
		r.wantIn(r.verify(ask(node, volume)), node, volume, volumes.Attached)
	}
	r.wantAllCallsGated(before.Calls)
}

// testOneFailedRequest fails each request of a verify and of a listing in turn,
// which covers every page and every lookup.
func testOneFailedRequest(r *rig) {
	var queries []volumes.Query
	for range 5 {
		node := r.node()
		queries = append(queries, ask(node, r.attached(node)))
	}
	reads := map[string]func() (volumes.Report, error){
		"Verify": func() (volumes.Report, error) { return r.client.Verify(r.ctx, queries) },
		"List":   func() (volumes.Report, error) { return r.client.List(r.ctx, nil) },
	}
	for name, read := range reads {
		for failing := int64(1); ; failing++ {
			r.restart()
			var requests atomic.Int64
			r.cloud.SetFaults(func(volumestest.Request) volumestest.Fault {
				if requests.Add(1) == failing {
					return volumestest.Fault{Kind: volumestest.Deny}
				}
				return volumestest.Fault{}
			})
			report, err := read()
			r.cloud.SetFaults(nil)
			for _, query := range queries {
				_, listed := report.Nodes[query.Node]
				got := report.Volume(query.Node, query.Volumes[0])
				admitted := got.Err != nil || report.Nodes[query.Node].Err != nil || !listed && err != nil
				if got.State != volumes.Attached && (got.State != volumes.Unknown || !admitted) {
					r.Errorf("%s with request %d refused: an attached volume is %v, with error %v", name, failing, got.State, err)
				}
			}
			if requests.Load() < failing {
				break
			}
		}
	}
}

// testFailedPolls refuses every read once a write has been accepted.
func testFailedPolls(r *rig) {
	node, volume := r.node(), r.volume()
	var written atomic.Bool
	r.cloud.SetFaults(func(request volumestest.Request) volumestest.Fault {
		if request.Write {
			written.Store(true)
		} else if written.Load() {
			return volumestest.Fault{Kind: volumestest.Deny}
		}
		return volumestest.Fault{}
	})
	_, err := r.attach(r.within(time.Minute), node, volume)
	r.wantErr(err, volumes.ErrUnconfirmed)

	r.cloud.SetFaults(nil)
	result, _ := r.attach(r.ctx, node, volume)
	r.wantState(result, node, volume, volumes.Attached)
}

func testRefusedWrite(r *rig) {
	node, volume := r.node(), r.volume()
	r.cloud.SetFaults(func(request volumestest.Request) volumestest.Fault {
		if request.Write {
			return volumestest.Fault{Kind: volumestest.Deny}
		}
		return volumestest.Fault{}
	})
	_, err := r.attach(r.ctx, node, volume)
	r.wantClass(err, backoff.Blocked)
	if errors.Is(err, volumes.ErrUnconfirmed) {
		r.Errorf("a refusal is reported as unconfirmed: %v", err)
	}
	r.wantHolders(volume)

	r.faultFirstWrite(volumestest.Fault{Kind: volumestest.Unavailable})
	result, _ := r.attach(r.ctx, node, volume)
	r.wantState(result, node, volume, volumes.Attached)
}

func testLostReply(r *rig) {
	node, volume := r.node(), r.volume()
	r.faultFirstWrite(volumestest.Fault{Kind: volumestest.LoseReply})
	result, _ := r.attach(r.ctx, node, volume)
	r.wantState(result, node, volume, volumes.Attached)
	r.wantLasting(volume, node)

	r.faultFirstWrite(volumestest.Fault{Kind: volumestest.LoseReply})
	result, _ = r.detach(r.ctx, node, volume)
	r.wantState(result, node, volume, volumes.Detached)
	r.wantLasting(volume)
}

// testLateWrite has the cloud act on a write long after the client lost it, and
// after the caller has asked for the opposite.
func testLateWrite(r *rig) {
	node, volume := r.node(), r.volume()
	late := volumestest.Fault{Kind: volumestest.ServeLate, Delay: 25 * time.Second}

	r.faultFirstWrite(late)
	_, err := r.attach(r.ctx, node, volume)
	r.must(err)
	_, err = r.detach(r.ctx, node, volume)
	r.must(err)
	r.wantLasting(volume)

	r.must(r.cloud.Attach(node, volume))
	r.faultFirstWrite(late)
	_, err = r.detach(r.ctx, node, volume)
	r.must(err)
	_, err = r.attach(r.ctx, node, volume)
	r.must(err)
	r.wantLasting(volume, node)
}

func testThrottled(r *rig) {
	node := r.node()
	volume := r.attached(node)
	const spell = 2 * time.Minute
	start, before := time.Now(), r.cloud.Traffic()
	r.faultAll(volumestest.Fault{Kind: volumestest.Throttle, RetryAfter: spell})

	for time.Since(start) < spell-5*time.Second {
		called := time.Now()
		_, err := r.detach(r.within(time.Second), node, volume)
		if err == nil || time.Since(called) > time.Second {
			r.Fatalf("a throttled detach with a deadline of 1s gave %v after %v", err, time.Since(called))
		}
		if called.Equal(start) {
			r.wantClass(err, backoff.Throttled)
			if _, ok := backoff.RetryAfter(err); !ok {
				r.Errorf("a call that failed fast has no retry-after: %v", err)
			}
		}
		time.Sleep(100 * time.Millisecond)
	}
	if calls := r.cloud.Traffic().Calls - before.Calls; calls > 60 {
		r.Errorf("%d calls in %v of throttling", calls, spell)
	}

	r.cloud.SetFaults(nil)
	time.Sleep(spell)
	result, _ := r.detach(r.ctx, node, volume)
	r.wantState(result, node, volume, volumes.Detached)
}

func testSlowNode(r *rig) {
	slow, healthy := r.node(), r.node()
	stuck, volume := r.volume(), r.volume()
	const delay = 50 * time.Second
	r.faultFirstWrite(volumestest.Fault{Delay: delay})

	var first sync.WaitGroup
	first.Go(func() {
		result, _ := r.attach(r.ctx, slow, stuck)
		r.wantState(result, slow, stuck, volumes.Attached)
	})
	time.Sleep(midway)
	start := time.Now()
	result, _ := r.attach(r.ctx, healthy, volume)
	r.wantState(result, healthy, volume, volumes.Attached)
	if took := time.Since(start); took > 2*operationTime {
		r.Errorf("an attach took %v beside a slow node", took)
	}
	first.Wait()
}

package vsphere_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/vsphere"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

const roundTrip = 20 * time.Millisecond

// checkVerifyTargets verifies nodes of 5 volumes each: cold, idle, after one
// change, and after one deletion.
func checkVerifyTargets(t testing.TB, cloud volumestest.Simulator, nodes int) {
	queries := testrig.New(t, cloud).Populate(nodes, 5)
	client := newClient(t, must(cloud.NewDriver()))
	measure := func(name string, calls int, bytes int64, fn func()) {
		cost := testrig.New(t, cloud).Cost(fn)
		t.Logf("%d VMs, %s: %d calls, %d bytes received", nodes, name, cost.Calls, cost.ResponseBytes)
		if wantCalls(t, cost, calls); bytes > 0 && cost.ResponseBytes >= bytes {
			t.Errorf("%s: %d bytes, want under %d", name, cost.ResponseBytes, bytes)
		}
	}
	measure("cold", 12, 0, func() { wantAllAttached(t, client, queries) })
	measure("idle", 1, 1000, func() { wantAllAttached(t, client, queries) })

	changed := queries[nodes/2]
	check(t, cloud.Detach(changed.Node, changed.Volumes[0]))
	measure("one VM changed", 1, 20_000, func() {
		got := must(client.Verify(t.Context(), queries)).Nodes[changed.Node]
		wantState(t, got, volumes.Detached, changed.Volumes[0])
		wantState(t, got, volumes.Attached, changed.Volumes[1:]...)
	})

	check(t, cloud.DeleteNode(changed.Node))
	for range 2 {
		measure("one VM deleted", 4, 20_000, func() {
			report := must(client.Verify(t.Context(), queries))
			check(t, report.Err())
			for _, query := range queries {
				if query.Node != changed.Node {
					wantState(t, report.Nodes[query.Node], volumes.Attached, query.Volumes...)
				}
			}
			if got := report.Nodes[changed.Node].State; got != volumes.NodeGone {
				t.Errorf("the deleted node is %v", got)
			}
		})
	}
}

func TestTargetVerify(t *testing.T) {
	for _, opts := range []vspheresim.Options{{RoundTrip: roundTrip}, {RoundTrip: roundTrip, CNS: true, FewDevices: true}} {
		synctest.Test(t, func(t *testing.T) { checkVerifyTargets(t, newSim(t, opts), 200) })
	}
}

func TestTargetVerifyOnStockVcsim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { checkVerifyTargets(t, newStock(t, roundTrip), 5) })
}

// BenchmarkVerifyTargetsOnStockVcsim is the full size, which takes vcsim minutes.
func BenchmarkVerifyTargetsOnStockVcsim(b *testing.B) {
	for _, nodes := range []int{20, 200} {
		b.Run(fmt.Sprint(nodes), func(b *testing.B) {
			for b.Loop() {
				checkVerifyTargets(b, newStock(b, 0), nodes)
			}
		})
	}
}

// checkAttachTarget attaches 10 disks to a VM, cold, and then 10 to another.
func checkAttachTarget(t *testing.T, cloud volumestest.Simulator, coldCalls int) {
	queries := testrig.New(t, cloud).Populate(3, 0)
	client := newClient(t, must(cloud.NewDriver()))
	for i, calls := range []int{coldCalls, 9} {
		var ids []volumes.VolumeID
		for j := range 10 {
			ids = append(ids, cloud.AddVolume(fmt.Sprintf("new-%d-%d", i, j)))
		}
		node, start := queries[i].Node, time.Now()
		cost := testrig.New(t, cloud).Cost(func() {
			wantState(t, must(client.Attach(t.Context(), testrig.Attaches(node, ids...))).Nodes[node], volumes.Attached, ids...)
		})
		t.Logf("attach %d: %d calls and %d task in %v", i+1, cost.Calls, cost.Writes, time.Since(start))
		if wantCalls(t, cost, calls); cost.Writes != 1 {
			t.Errorf("%d tasks, want 1", cost.Writes)
		}
	}
}

func TestTargetAttachTenDisks(t *testing.T) {
	// A cold attach also finds the VM and the datastores, and sets up two collectors.
	for operation, coldCalls := range map[time.Duration]int{0: 15, 2 * time.Second: 16, 40 * time.Second: 16} {
		t.Run(operation.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				checkAttachTarget(t, newSim(t, vspheresim.Options{RoundTrip: roundTrip, OperationTime: operation}), coldCalls)
			})
		})
	}
	t.Run("StockVcsim", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) { checkAttachTarget(t, newStock(t, roundTrip), 15) })
	})
}

func attachEach(r rig, node volumes.NodeID, ids []volumes.VolumeID, spacing time.Duration) volumes.NodeResult {
	results := make([]volumes.VolumeResult, len(ids))
	var callers sync.WaitGroup
	for i, id := range ids {
		callers.Go(func() { results[i], _ = r.Client.AttachOne(r.Context(), volumes.AttachRequest{Node: node, Volume: id}) })
		time.Sleep(spacing)
	}
	callers.Wait()
	all := volumes.NodeResult{Volumes: map[volumes.VolumeID]volumes.VolumeResult{}}
	for i, id := range ids {
		all.Volumes[id] = results[i]
	}
	return all
}

func TestTargetThirtySingleAttaches(t *testing.T) {
	for _, spacing := range []time.Duration{0, 30 * time.Millisecond} {
		simulate(t, vspheresim.Options{RoundTrip: roundTrip, OperationTime: 2 * time.Second}, nil, func(r rig) {
			node, ids := r.sim.AddNode("a"), r.volumes("v", 30)
			wantState(r, attachEach(r, node, ids, spacing), volumes.Attached, ids...)
			tasks := r.sim.Traffic().Writes
			r.Logf("30 callers %v apart: %d tasks, %d calls", spacing, tasks, r.sim.Traffic().Calls)
			if tasks > 4 {
				r.Errorf("%d tasks, want at most 4", tasks)
			}
		})
	}
}

// https://github.com/kubernetes-sigs/vsphere-csi-driver/issues/3936
func TestTargetOutageThatDropsSessions(t *testing.T) {
	const callers, outage = 50, 2 * time.Minute
	simulate(t, vspheresim.Options{RoundTrip: roundTrip, CNS: true}, nil, func(r rig) {
		queries := r.Populate(callers, 1)
		removed, spare := queries[0], r.volumes("spare", 2)
		wantAllAttached(r, r.Client, queries)
		wantState(r, r.attach(queries[1].Node, spare[0]), volumes.Attached, spare[0])

		r.sim.SetFaults(func(volumestest.Request) volumestest.Fault { return volumestest.Fault{Kind: volumestest.Throttle} })
		r.sim.DropSessions()
		r.Must(r.sim.Detach(removed.Node, removed.Volumes[0]))
		recovery := time.Now().Add(outage)

		var answers atomic.Int64
		var running sync.WaitGroup
		for _, query := range queries {
			want := volumes.Attached
			if query.Node == removed.Node {
				want = volumes.Detached
			}
			running.Go(func() {
				for answered := false; !answered && time.Since(recovery) < time.Minute; time.Sleep(5 * time.Second) {
					ctx, cancel := context.WithTimeout(r.Context(), 10*time.Second)
					report, err := r.Client.Verify(ctx, []volumes.Query{query})
					cancel()
					got := report.Volume(query.Node, query.Volumes[0])
					if answered = err == nil; answered {
						answers.Add(1)
					}
					if answered && (got.State != want || time.Now().Before(recovery)) || !answered && got.State != volumes.Unknown {
						r.Errorf("%v from recovery: %v with error %v", time.Since(recovery), got.State, err)
					}
					if !answered && ctx.Err() != context.DeadlineExceeded && backoff.ClassOf(err) != backoff.Throttled {
						r.Errorf("error %v has class %q", err, backoff.ClassOf(err))
					}
				}
			})
		}
		during := r.traffic(func() { time.Sleep(outage) })
		r.sim.SetFaults(nil)
		running.Wait()

		r.Logf("%d calls during the outage, %d login after it", during.Calls, r.sim.Traffic().ByOp["Login"])
		wantCalls(r, during, 40)
		if answers.Load() != callers {
			r.Errorf("%d of %d callers were answered", answers.Load(), callers)
		}
		wantCalls(r, r.traffic(func() { wantAllAttached(r, r.Client, queries[1:]) }), 1)
		wantState(r, r.attach(queries[1].Node, spare[1]), volumes.Attached, spare[1])
		r.Must(must(r.Client.List(r.Context(), nil)).Err())
		r.wantOp("Login", 1)
	})
}

func TestTargetSettleWindowOutlastsFlapping(t *testing.T) {
	const settle, flapping = 10 * time.Second, time.Minute
	simulate(t, vspheresim.Options{RoundTrip: roundTrip}, nil, func(r rig) {
		query := r.Populate(1, 50)[0]
		var flapper sync.WaitGroup
		var lastChange time.Time
		flapper.Go(func() {
			for _, id := range query.Volumes {
				_ = r.sim.Detach(query.Node, id)
			}
			for i, start := 0, time.Now(); time.Since(start) < flapping; i++ {
				time.Sleep(5 * time.Second)
				_ = r.sim.Attach(query.Node, query.Volumes[i*7%50])
				time.Sleep(3 * time.Second)
				_ = r.sim.Detach(query.Node, query.Volumes[i*7%50])
				lastChange = time.Now()
			}
		})
		must(r.Client.WaitDetached(r.Context(), []volumes.Query{query}, &volumes.WaitOptions{Settle: settle}))
		returned := time.Now()
		flapper.Wait()
		r.Logf("the wait returned %v after the last flap", returned.Sub(lastChange))
		if returned.Sub(lastChange) < settle {
			r.Errorf("want at least %v", settle)
		}
	})
}

func BenchmarkIdleVerify(b *testing.B) {
	sim := newSim(b, vspheresim.Options{})
	queries := testrig.New(b, sim).Populate(200, 5)
	client := newClient(b, must(sim.NewDriver()))
	wantAllAttached(b, client, queries)
	b.ReportAllocs()
	for b.Loop() {
		must(client.Verify(b.Context(), queries))
	}
}

func BenchmarkParseVolume(b *testing.B) {
	driver := must(newSim(b, vspheresim.Options{}).Driver(&vsphere.Options{}))
	b.ReportAllocs()
	for b.Loop() {
		must(driver.ParseVolume("", "[vsanDatastore] kubevols/kubernetes-dynamic-pvc-1f0e2d3c.vmdk"))
	}
}

func BenchmarkAttachThousandVolumes(b *testing.B) {
	for b.Loop() {
		sim := newSim(b, vspheresim.Options{})
		var requests []volumes.AttachRequest
		for i, query := range testrig.New(b, sim).Populate(200, 0) {
			for j := range 5 {
				requests = append(requests, testrig.Attaches(query.Node, sim.AddVolume(fmt.Sprint(i, "-", j)))...)
			}
		}
		must(newClient(b, must(sim.NewDriver())).Attach(b.Context(), requests))
		b.ReportMetric(float64(sim.Traffic().Calls), "calls")
		b.ReportMetric(float64(sim.Traffic().ResponseBytes)/1e6, "MB-received")
	}
}

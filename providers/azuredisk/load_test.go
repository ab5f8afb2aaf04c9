package azuredisk_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/arm"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/azuredisk"
	"github.com/attachkit/attachkit/volumes"
)

// watch is a pipeline policy that sees each request before it is sent.
type watch func(*http.Request) error

func (see watch) Do(request *policy.Request) (*http.Response, error) {
	if err := see(request.Raw()); err != nil {
		return nil, err
	}
	return request.Next()
}

func watched(cloud azuresim.Options, see watch) setup {
	options := &arm.ClientOptions{ClientOptions: policy.ClientOptions{PerCallPolicies: []policy.Policy{see}}}
	return setup{cloud: cloud, driver: azuredisk.Options{ClientOptions: options}}
}

// hangSick leaves unanswered every request for something named "sick".
func hangSick(request *http.Request) error {
	if strings.Contains(request.URL.Path, "/sick") {
		<-request.Context().Done()
	}
	return request.Context().Err()
}

func TestHungReadOfANamedNodeHoldsNoOther(t *testing.T) {
	for name, kind := range map[string]azuresim.Kind{"OtherScaleSet": azuresim.Uniform, "SameGroup": azuresim.Standalone} {
		t.Run(name, func(t *testing.T) {
			simulate(t, watched(azuresim.Options{NodeNames: true}, hangSick), func(r *rig) {
				sick := r.sim.AddVM(azuresim.VMSpec{Kind: kind, Name: "sick", ScaleSet: "sick"})
				well := r.sim.AddVM(azuresim.VMSpec{Kind: kind, Name: "well", ScaleSet: "well"})
				report, _ := r.Client.Verify(r.Within(15*time.Second), []volumes.Query{ask(sick), ask(well)})
				r.wantNode(report, well, volumes.NodeRunning)
				r.WantErr(report.Nodes[sick].Err, context.DeadlineExceeded, backoff.Transient)
			})
		})
	}
}

func TestHungReadOfADiskHoldsNoOtherVM(t *testing.T) {
	simulate(t, watched(azuresim.Options{}, hangSick), func(r *rig) {
		sick, well := volumes.AttachRequest{Node: r.node(), Volume: r.sim.AddVolume("sick")}, volumes.AttachRequest{Node: r.node(), Volume: r.volume()}
		report, _ := r.Client.Attach(r.Within(oneOperation), []volumes.AttachRequest{sick, well})
		r.want(report, volumes.Attached, well.Node, well.Volume)
	})
}

func TestNameIsLocatedOnce(t *testing.T) {
	simulate(t, setup{cloud: azuresim.Options{NodeNames: true}}, func(r *rig) {
		node := r.node()
		id := r.attached(node, 1)[0]
		r.want(r.attach(node, id), volumes.Attached, node, id)
		r.wantCalls(calls{azuresim.OpGetInstance: 1}, func() { r.want(r.attach(node, id), volumes.Attached, node, id) })
	})
}

func TestForcePassesOurOwnHungDetach(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{}), func(r *rig) {
		node := r.node()
		id := r.attached(node, 1)[0]
		r.Must(r.sim.BlockDetach(id, azuresim.Outcome{Stuck: true}))
		var ordinary sync.WaitGroup
		ordinary.Go(func() { r.want(r.detach(node, id), volumes.Detached, node, id) })
		time.Sleep(10 * time.Second)
		r.script(azuresim.Outcome{Duration: 600 * time.Millisecond})
		report, _ := r.Client.Detach(r.Within(6*time.Second), []volumes.DetachRequest{{Node: node, Volume: id, Force: true}})
		r.want(report, volumes.Detached, node, id)
		ordinary.Wait()
	})
}

// moveAll moves perNode disks from each of some VMs to as many others, in one call.
func (r *rig) moveAll(nodes, perNode int) cost {
	var moves []volumes.MoveRequest
	for _, from := range r.loaded(several(nodes, r.node), perNode) {
		to := r.node()
		for _, id := range from.Volumes {
			moves = append(moves, volumes.MoveRequest{Volume: id, From: from.Node, To: to})
		}
	}
	return r.measure(func() {
		report, err := r.Client.Move(r.Ctx, moves)
		r.Must(err)
		for _, move := range moves {
			r.want(report, volumes.Detached, move.From, move.Volume)
			r.want(report, volumes.Attached, move.To, move.Volume)
		}
	})
}

// A neighbour has used up the burst, so a few hundred disks wait for quota as thousands would.
func TestBulkMoveOutlastsTheQuota(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		r.sim.UseQuota("", "", 0)
		r.Log(r.moveAll(150, 2))
	})
}

// goodput offers attaches to random VMs at a rate, retried as a CSI sidecar does, and
// returns how many a second succeed in the second half of the run.
func (r *rig) goodput(nodes []volumes.NodeID, perSecond float64, lasts time.Duration) float64 {
	var done atomic.Int64
	var callers sync.WaitGroup
	start, run, random := time.Now(), r.Within(lasts), rand.New(rand.NewPCG(1, 2))
	for run.Err() == nil {
		request := volumes.AttachRequest{Node: nodes[random.IntN(len(nodes))], Volume: r.volume()}
		callers.Go(func() {
			for gap := time.Second; run.Err() == nil; gap *= 2 {
				ctx, cancel := context.WithTimeout(run, 15*time.Second)
				_, err := r.Client.AttachOne(ctx, request)
				if cancel(); err == nil {
					if time.Since(start) > lasts/2 {
						done.Add(1)
					}
					return
				}
				_ = backoff.Sleep(run, gap) // The loop sees the run's end.
			}
		})
		time.Sleep(time.Duration(random.ExpFloat64() / perSecond * float64(time.Second)))
	}
	callers.Wait()
	return float64(done.Load()) / (lasts / 2).Seconds()
}

func TestOverloadKeepsGoodput(t *testing.T) {
	// A tenth of Resource Manager's reads, and of 1,000 VMs, keeps the run small.
	const capacity = 0.8
	var peak float64
	for _, load := range []float64{1, 2, 4} {
		limiter, err := backoff.NewLimiter(&backoff.LimiterOptions{Buckets: map[string]backoff.Bucket{
			"azuredisk/reads/" + azuresim.Subscription: {Burst: 25, Rate: 2.5},
		}})
		if err != nil {
			t.Fatal(err)
		}
		simulate(t, setup{client: volumes.Options{Limiter: limiter}}, func(r *rig) {
			got := r.goodput(several(100, r.node), load*capacity, 4*time.Minute)
			r.Logf("at %v times capacity, %.2f attaches a second: %v", load, got, r.sim.Traffic().ByOp)
			if peak = max(peak, got); got < 0.9*peak || got < capacity/2 {
				r.Errorf("at %v times capacity, %.2f attaches a second; the peak was %.2f", load, got, peak)
			}
		})
	}
}

func TestLargeScaleSetIsVerifiedEachMinuteWithinItsBudgets(t *testing.T) {
	// Pages of 5 make 100 VMs cost what 1,000 do: twice the refill of the list's budget.
	simulate(t, setup{cloud: azuresim.Options{PageSize: 5}}, func(r *rig) {
		queries := r.loaded(several(100, r.node), 1)
		for minute := range 5 {
			got := r.measure(func() { r.wantAll(r.verify(queries...), volumes.Attached, queries) })
			if got.throttled > 0 || got.byOp[azuresim.OpListInstances] < 10 || got.byOp[azuresim.OpGetInstance] > 50 {
				r.Errorf("minute %d cost %v", minute, got)
			}
			time.Sleep(time.Minute - got.took)
		}
	})
}

func TestAttachDoesNotPageThroughEveryDisk(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		several(10_000, r.volume)
		nodes := several(4, r.node)
		var requests []volumes.AttachRequest
		for i := range 199 {
			requests = append(requests, volumes.AttachRequest{Node: nodes[i%4], Volume: r.volume()})
		}
		got := r.measure(func() {
			_, err := r.Client.Attach(r.Ctx, requests)
			r.Must(err)
		})
		if got.byOp[azuresim.OpListDisks] > 20 || got.operations != 4 {
			r.Errorf("cost %v", got)
		}
	})
}

func TestRetriesBehindAHungUpdateKeepWithinTheVMsReads(t *testing.T) {
	simulate(t, setup{cloud: azuresim.Options{OperationTime: time.Hour}}, func(r *rig) {
		request := volumes.AttachRequest{Node: r.node(), Volume: r.volume()}
		r.Must(r.sim.Update(request.Node))
		for range 30 {
			_, err := r.Client.AttachOne(r.Within(15*time.Second), request)
			if !errors.Is(err, context.DeadlineExceeded) {
				r.Fatalf("error %v after %+v", err, r.sim.Traffic())
			}
			time.Sleep(time.Second)
		}
	})
}

func TestWaitsForAHungDetachLeaveReadsToAnOperatorAndAForce(t *testing.T) {
	for name, test := range map[string]struct {
		timeout     time.Duration
		restart     bool
		pollsDenied bool
	}{
		"Restart":      {timeout: 15 * time.Second, restart: true},
		"ShortTimeout": {timeout: 2 * time.Second, restart: true},
		"LongTimeout":  {timeout: 6 * time.Minute, restart: true},
		"PollsDenied":  {timeout: 6 * time.Minute, pollsDenied: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{}, func(r *rig) {
				newClient := func() *volumes.Client {
					driver, err := r.sim.NewDriver()
					r.Must(err)
					return r.ClientOf(driver, nil)
				}
				plugin, operator, node := newClient(), newClient(), r.node()
				request := volumes.DetachRequest{Node: node, Volume: r.attached(node, 1)[0]}
				r.Must(r.sim.BlockDetach(request.Volume, azuresim.Outcome{Stuck: true}))
				if test.pollsDenied {
					r.refuse(azuresim.OpGetOperation, azuresim.Error{Status: 403, Code: "AuthorizationFailed"})
				}
				_, _ = plugin.DetachOne(r.Within(time.Minute), request)
				if test.restart {
					testrig.Crash(plugin)
					plugin = newClient()
				}

				var watching sync.WaitGroup
				watch := r.Within(12 * time.Minute)
				watching.Go(func() {
					for backoff.Sleep(watch, 10*time.Second) == nil {
						_, err := operator.Verify(r.Within(5*time.Second), []volumes.Query{{Node: node}})
						r.check(err)
					}
				})
				for ; watch.Err() == nil; time.Sleep(time.Second) {
					if _, err := plugin.DetachOne(r.Within(test.timeout), request); err == nil {
						r.Error("the hung detach succeeded")
					}
				}
				watching.Wait()

				request.Force = true
				got := r.measure(func() {
					_, err := plugin.DetachOne(r.Ctx, request)
					r.check(err)
				})
				if throttled := r.sim.Traffic().Throttled; got.took > 2*oneOperation || throttled > 0 {
					r.Errorf("the forced detach cost %v, and %d calls were throttled in all", got, throttled)
				}
			})
		})
	}
}

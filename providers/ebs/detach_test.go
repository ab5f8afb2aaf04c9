package ebs_test

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/retryqueue"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/ebs"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// https://github.com/kubernetes-sigs/aws-ebs-csi-driver/issues/535
func TestThrottlingNeverReadsAsDetached(t *testing.T) {
	for name, after := range map[string]time.Duration{"BeforeTheWrite": 0, "DuringThePolls": time.Second} {
		t.Run(name, func(t *testing.T) {
			simulate(t, ebssim.Options{OperationTime: 5 * time.Second}, func(r *rig) {
				node := r.node()
				volume := r.attached(node)
				throttleFrom := time.Now().Add(after)
				throttleUntil := throttleFrom.Add(time.Minute)
				r.cloud.SetFaults(func(volumestest.Request) volumestest.Fault {
					if now := time.Now(); now.Before(throttleFrom) || now.After(throttleUntil) {
						return volumestest.Fault{}
					}
					return volumestest.Fault{Kind: volumestest.Throttle}
				})
				var verifying sync.WaitGroup
				verifying.Go(func() {
					time.Sleep(10 * time.Second)
					got := r.verify(node, volume).Volumes[volume]
					if r.WantErr(got.Err, nil, backoff.Throttled); got.State != volumes.Unknown {
						r.Errorf("a throttled verify says %v", got.State)
					}
				})

				queue := retryqueue.New[volumes.VolumeID](nil)
				defer queue.ShutDown()
				queue.Add(volume)
				for done := false; !done; {
					key, _ := queue.Get()
					result := r.detach(r.Ctx, node, key)
					if done = result.Err == nil; !done {
						r.WantErr(result.Err, nil, backoff.Throttled)
					}
					queue.Finish(key, result.Err)
				}
				late := time.Since(throttleUntil)
				r.Logf("finished %v after the throttling, in %d calls", late, r.calls())
				if r.WantHolders(volume); late < 0 || late > time.Minute || r.calls() > 60 {
					r.Error("want it within a minute, in at most 60")
				}
				verifying.Wait()
			})
		})
	}
}

// https://github.com/kubernetes/kubernetes/issues/32881
func TestBusyIsNotDetached(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node := r.node()
		busy, other := r.attached(node), r.attached(node)
		r.Must(r.cloud.SetBusy(busy, true))
		released := time.Now().Add(5 * time.Minute)
		time.AfterFunc(time.Until(released), func() { _ = r.cloud.SetBusy(busy, false) })

		for range 2 { // The second time, by a process that did not send the detach.
			result := r.detach(r.Within(time.Minute), node, busy)
			if r.WantErr(result.Err, nil, backoff.Conflict); !strings.Contains(fmt.Sprint(result.Err), "busy") || result.State == volumes.Detached {
				r.Errorf("got %v with error %v", result.State, result.Err)
			}
			r.restart()
		}
		if got := r.verify(node, busy).Volumes[busy]; got.State != volumes.Detaching {
			r.Errorf("a busy volume is %v", got.State)
		}
		var waiting sync.WaitGroup
		waiting.Go(func() { r.mustDetach(node, busy) })
		time.Sleep(time.Minute)
		if took := testrig.Timed(func() { r.mustDetach(node, other) }); took > 4*time.Second {
			r.Errorf("a detach beside a busy one took %v", took)
		}
		waiting.Wait()
		if late, sent := time.Since(released), r.sent(ebssim.DetachVolume); late > maxPollInterval+3*roundTrip || len(sent) != 2 || sent[0].Force {
			r.Errorf("noticed %v late, with %v", late, sent)
		}
	})
}

func TestForceGetsPastABusyDetach(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node := r.node()
		volume := r.attached(node)
		r.Must(r.cloud.SetBusy(volume, true))
		r.WantErr(r.detach(r.Within(time.Minute), node, volume).Err, volumes.ErrUnconfirmed, backoff.Conflict)
		result, _ := r.Client.DetachOne(r.Within(5*time.Second), volumes.DetachRequest{Node: node, Volume: volume, Force: true})
		r.wantTrue(result, node, volume, volumes.Detached)
	})
}

// Whichever read is stale, and however far back it goes, the answer is true.
func TestLoneStaleReadNeverEndsADetach(t *testing.T) {
	for _, beforeCreation := range []bool{false, true} {
		for nth := 1; nth <= 16; nth++ {
			t.Run(fmt.Sprintf("beforeCreation=%v/read=%d", beforeCreation, nth), func(t *testing.T) {
				simulate(t, ebssim.Options{OperationTime: 12 * time.Second}, func(r *rig) {
					past := time.Now()
					if beforeCreation {
						time.Sleep(time.Second)
					}
					node, volume := r.node(), r.volume()
					time.Sleep(time.Second)
					r.Must(r.cloud.Attach(node, volume))
					time.Sleep(5 * time.Minute)
					r.lagOnly(nth, past)
					r.mustDetach(node, volume)
				})
			})
		}
	}
}

func TestReadsFromBeforeOurAttachDoNotEndItsDetach(t *testing.T) {
	for _, maxLag := range []time.Duration{0, 10 * time.Second} {
		simulate(t, ebssim.Options{OperationTime: time.Second}, func(r *rig) {
			r.Client = r.newClient(&ebs.Options{PollInterval: roundTrip, MaxReadLag: maxLag})
			node, volume := r.node(), r.volume()
			time.Sleep(time.Minute)
			r.mustAttach(node, volume)
			r.cloud.Configure(func(o *ebssim.Options) { o.OperationTime = time.Minute })
			time.AfterFunc(roundTrip, func() { // Once the detach has read the node.
				r.setLag(func(string) time.Duration { return max(maxLag, 3*time.Second) })
			})
			r.mustDetach(node, volume)
		})
	}
}

func TestDetachAfterARestartFindsAnAttachThatNoReadShows(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node, volume := r.node(), r.volume()
		time.Sleep(time.Minute)
		r.setLag(func(string) time.Duration { return 4 * time.Second })
		r.WantErr(r.attach(r.Within(300*time.Millisecond), node, volume).Err, volumes.ErrUnconfirmed, backoff.Conflict)
		r.restart()
		r.mustDetach(node, volume)
		time.Sleep(time.Minute)
		r.WantHolders(volume)
	})
}

func TestDetachOfADetachedVolume(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node, holder := r.node(), r.node()
		free, held := r.volume(), r.attached(holder)
		for range 2 { // The repeat needs no write.
			for _, volume := range []volumes.VolumeID{free, held} {
				if took := testrig.Timed(func() { r.mustDetach(node, volume) }); took > 4*roundTrip {
					r.Errorf("took %v", took)
				}
			}
		}
		time.Sleep(time.Minute)
		if r.WantHolders(held, holder); len(r.sent(ebssim.DetachVolume)) != 2 {
			r.Errorf("sent %v", r.sent(ebssim.DetachVolume))
		}
	})
}

// A gone node cannot bear a read out, so one stale read of the volume must not do.
func TestDetachFromAGoneNodeWaitsForTheVolume(t *testing.T) {
	for stale := range 20 {
		simulate(t, ebssim.Options{}, func(r *rig) {
			r.lagOnly(stale, time.Now())
			time.Sleep(time.Second)
			node := r.node()
			volume := r.attached(node)
			r.Must(r.cloud.DeleteNodeSlowly(node, 10*time.Second))
			if got := r.verify(node, volume); got.State != volumes.NodeGone || got.Volumes[volume].State != volumes.Detaching {
				r.Errorf("with read %d stale, got %+v", stale, got)
			}
			r.mustDetach(node, volume)
		})
	}
}

func TestRootVolumeOfATerminatingNodeIsLeftToIt(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node := r.node()
		root := r.cloud.RootVolume(node)
		r.Must(r.cloud.SetNodeState(node, "shutting-down"))
		time.AfterFunc(time.Minute, func() { _ = r.cloud.SetNodeState(node, "terminated") })
		if r.mustDetach(node, root); r.cloud.Traffic().Writes != 0 || r.calls() > 50 {
			r.Errorf("got %+v", r.cloud.Traffic())
		}
	})
}

func TestDetachThatEC2GivesUpIsSentAgain(t *testing.T) {
	first := true
	outcome := func(ebssim.Operation) ebssim.Outcome {
		defer func() { first = false }()
		return ebssim.Outcome{Takes: 2 * time.Second, Fails: first}
	}
	simulate(t, ebssim.Options{Outcome: outcome}, func(r *rig) {
		node := r.node()
		if r.mustDetach(node, r.attached(node)); len(r.sent(ebssim.DetachVolume)) != 2 {
			r.Errorf("sent %v", r.sent(ebssim.DetachVolume))
		}
	})
}

func TestFailedPollsDoNotAbandonAWrite(t *testing.T) {
	for _, kind := range []volumestest.FaultKind{volumestest.Unavailable, volumestest.Deny, volumestest.LoseReply} {
		simulate(t, ebssim.Options{}, func(r *rig) {
			node := r.node()
			time.AfterFunc(time.Second, func() { r.FaultAll(volumestest.Fault{Kind: kind}) })
			time.AfterFunc(2*time.Minute, func() { r.cloud.SetFaults(nil) })
			took := testrig.Timed(func() { r.mustDetach(node, r.attached(node)) })
			if traffic := r.cloud.Traffic(); took > 2*time.Minute+maxPollInterval+time.Second || traffic.Writes != 1 || traffic.Calls > 80 {
				r.Errorf("fault %d: took %v, with %+v", kind, took, traffic)
			}
		})
	}
}

func TestHungPollDelaysNoOtherWrite(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		slow, node := r.node(), r.node()
		r.FaultNth(ebssim.DescribeVolumes, 1, volumestest.Fault{Delay: time.Hour})
		var first sync.WaitGroup
		first.Go(func() { r.mustDetach(slow, r.attached(slow)) })
		time.Sleep(3 * time.Second)
		if took := testrig.Timed(func() { r.mustDetach(node, r.attached(node)) }); took > 4*time.Second {
			r.Errorf("took %v", took)
		}
		first.Wait()
	})
}

func TestPollIntervalSuitsAQuickCloud(t *testing.T) {
	simulate(t, ebssim.Options{OperationTime: time.Millisecond}, func(r *rig) {
		r.Client = r.newClient(&ebs.Options{PollInterval: 10 * time.Millisecond})
		node, volume := r.node(), r.volume()
		if took := testrig.Timed(func() { r.mustAttach(node, volume) }); took > 4*roundTrip {
			r.Errorf("took %v", took)
		}
	})
}

func TestQuotaOptionsPaceTheWrites(t *testing.T) {
	simulate(t, ebssim.Options{SharedBuckets: true, Writes: ebssim.Bucket{Size: 10, Refill: 1}}, func(r *rig) {
		r.Client = r.newClient(&ebs.Options{SharedQuotas: true, WriteQuota: backoff.Bucket{Burst: 10, Rate: 1}})
		var callers sync.WaitGroup
		for range 15 {
			node := r.node()
			callers.Go(func() { r.mustAttach(node, r.volume()) })
			callers.Go(func() { r.mustDetach(node, r.attached(node)) })
		}
		if callers.Wait(); r.cloud.Traffic().Throttled != 0 {
			r.Errorf("got %+v", r.cloud.Traffic())
		}
	})
}

// One writer's results, and its verifies, are exactly true while a third of the
// reads go back in time and requests fail in every way.
func TestResultsAreTrueUnderStaleReadsAndFaults(t *testing.T) {
	for seed := range uint64(4) {
		opts := ebssim.Options{Outcome: ebssim.UniformOutcome(seed, time.Second, 4*time.Second), KeepDetached: time.Duration(seed) * time.Second}
		simulate(t, opts, func(r *rig) {
			r.Ctx = r.Within(15 * time.Minute)
			nodes := []volumes.NodeID{r.node(), r.node()}
			ids := []volumes.VolumeID{r.volume(), r.volume(), r.multiAttachVolume()}
			time.Sleep(time.Minute)
			r.setLag(ebssim.RandomLag(seed, 1.0/3, 3*time.Second))
			var mu sync.Mutex
			requests := int(seed)
			r.cloud.SetFaults(func(volumestest.Request) volumestest.Fault {
				mu.Lock()
				defer mu.Unlock()
				if requests++; requests%17 != 0 {
					return volumestest.Fault{}
				}
				kinds := []volumestest.FaultKind{volumestest.Throttle, volumestest.Unavailable, volumestest.LoseReply, volumestest.ServeLate}
				return volumestest.Fault{Kind: kinds[requests/17%len(kinds)], Delay: time.Second}
			})
			var callers sync.WaitGroup
			for _, volume := range ids {
				check := func(node volumes.NodeID, want volumes.State) {
					// A lost request may still act, and the client then says so.
					if got := r.verify(node, volume).Volumes[volume]; got.Err == nil && got.State != volumes.Attaching && got.State != volumes.Detaching {
						r.wantTrue(got, node, volume, want)
					}
				}
				callers.Go(func() {
					for step := range 6 {
						node := nodes[step/2%2]
						r.mustAttach(node, volume)
						check(node, volumes.Attached)
						r.mustDetach(node, volume)
						check(node, volumes.Detached)
					}
				})
			}
			callers.Wait()
		})
	}
}

package azuredisk_test

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/providers/azuredisk"
	"github.com/attachkit/attachkit/volumes"
)

const otherSubscription = "00000000-0000-0000-0000-000000000002"

func TestAttachStatesCachingEncryptionAndDeleteOption(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{}), func(r *rig) {
		node, plain, tuned := r.node(), r.volume(), r.volume()
		encrypted := r.sim.AddDisk(azuresim.DiskSpec{Name: "Encrypted", ResourceGroup: "Data_RG", EncryptionSet: "/sets/one"})
		report, _ := r.Client.Attach(r.Ctx, []volumes.AttachRequest{
			{Node: node, Volume: plain}, {Node: node, Volume: encrypted},
			{Node: node, Volume: tuned, Options: &azuredisk.AttachOptions{Caching: azuredisk.CachingReadOnly, WriteAccelerator: true}},
		})
		r.want(report, volumes.Attached, node, plain, tuned, encrypted)
		r.want(r.detach(node, encrypted), volumes.Detached, node, encrypted) // It must not disturb the others.
		for id, want := range map[volumes.VolumeID]azuresim.Setting{
			plain: {Caching: "None", DeleteOption: "Detach"},
			tuned: {Caching: "ReadOnly", DeleteOption: "Detach", WriteAccelerator: true},
		} {
			if got := r.sim.Setting(node, id); got != want {
				r.Errorf("%s has %+v, want %+v", id, got, want)
			}
		}
	})
}

func TestUnsupportedRequestsCostNoCall(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		for _, request := range []volumes.AttachRequest{{ReadOnly: true}, {Force: true}, {Options: azuredisk.AttachOptions{Caching: "Sometimes"}}} {
			request.Node, request.Volume = r.node(), r.volume()
			r.wantCalls(calls{}, func() {
				_, err := r.Client.AttachOne(r.Ctx, request)
				r.WantErr(err, volumes.ErrUnsupported, backoff.Permanent)
			})
		}
	})
}

func TestUnfitDisksNeverReachTheWrite(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		node, good := r.sim.AddVM(azuresim.VMSpec{Zone: "1"}), r.sim.AddDisk(azuresim.DiskSpec{Name: "good", Zone: "1"})
		cached := azuredisk.AttachOptions{Caching: azuredisk.CachingReadOnly}
		requests := []volumes.AttachRequest{{Node: node, Volume: good, Options: cached}}
		for spec, options := range map[azuresim.DiskSpec]azuredisk.AttachOptions{
			{Zone: "2"}: {}, {Subscription: otherSubscription}: {}, {MaxShares: 3}: {WriteAccelerator: true},
			{SKU: "UltraSSD_LRS"}: cached, {SKU: "PremiumV2_LRS"}: cached, {SizeGB: 4096}: cached, {MaxShares: 2}: cached,
		} {
			spec.Name, spec.Zone = r.name(), cmp.Or(spec.Zone, "1")
			requests = append(requests, volumes.AttachRequest{Node: node, Volume: r.sim.AddDisk(spec), Options: options})
		}
		report, _ := r.Client.Attach(r.Ctx, requests)
		r.want(report, volumes.Attached, node, good)
		for _, request := range requests[1:] {
			r.WantErr(report.Volume(node, request.Volume).Err, volumes.ErrIncompatible, backoff.Permanent)
		}
		if writes := r.sim.Traffic().Writes; writes != 1 {
			r.Errorf("%d writes", writes)
		}
	})
}

func TestSharedDiskIsSharedOnlyOnRequest(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{}), func(r *rig) {
		nodes, shared := several(3, r.node), r.sim.AddDisk(azuresim.DiskSpec{Name: "shared", MaxShares: 2})
		r.want(r.attach(nodes[0], shared), volumes.Attached, nodes[0], shared)
		r.WantErr(r.attach(nodes[1], shared).Err(), volumes.ErrAttachedElsewhere, backoff.Conflict)
		r.WantHolders(shared, nodes[0])

		report, _ := r.Client.Attach(r.Ctx, []volumes.AttachRequest{
			{Node: nodes[1], Volume: shared, Shared: true}, {Node: nodes[2], Volume: shared, Shared: true},
		})
		if report.Volume(nodes[1], shared).Err != nil { // They race for the last share.
			nodes[1], nodes[2] = nodes[2], nodes[1]
		}
		r.want(report, volumes.Attached, nodes[1], shared)
		if held, ok := errors.AsType[*volumes.HeldError](report.Volume(nodes[2], shared).Err); !ok || !slices.Equal(held.Holders, nodes[:2]) {
			r.Errorf("with no share left: %v", report.Err())
		}
		r.want(r.detach(nodes[0], shared), volumes.Detached, nodes[0], shared)
		r.WantHolders(shared, nodes[1])
	})
}

func TestDisksLostBetweenTheReadAndTheWrite(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{VagueErrors: true}), func(r *rig) {
		node, rival, ids := r.node(), r.node(), several(5, r.volume)
		r.beforeWrite(func() {
			r.check(r.sim.Attach(rival, ids[0]))
			r.check(r.sim.DeleteVolume(ids[1]))
		})
		report := r.attach(node, ids...)
		r.want(report, volumes.Attached, node, ids[2:]...)
		r.WantErr(report.Volume(node, ids[1]).Err, volumes.ErrVolumeNotFound, backoff.Permanent)
		if held, ok := errors.AsType[*volumes.HeldError](report.Volume(node, ids[0]).Err); !ok || !slices.Equal(held.Holders, []volumes.NodeID{rival}) {
			r.Errorf("the taken disk: %v", report.Volume(node, ids[0]).Err)
		}
		if n := len(r.operations()); n != 1 {
			r.Errorf("%d operations", n)
		}
	})
}

func TestRefusalFailsOnlyItsCulprit(t *testing.T) {
	// Halving 16 disks takes a write at each of four levels, one that rules out the batch's
	// size as the cause, and the culprit one alone.
	for vague, maxWrites := range map[bool]int{false: 2, true: 8} {
		simulate(t, setup{cloud: azuresim.Options{VagueErrors: vague}}, func(r *rig) {
			node, good := r.node(), several(15, r.volume)
			unfit := r.sim.AddDisk(azuresim.DiskSpec{Name: "unfit", Unfit: true})
			report := r.attach(node, slices.Insert(slices.Clone(good), 5, unfit)...)
			r.want(report, volumes.Attached, node, good...)
			r.WantErr(report.Volume(node, unfit).Err, nil, backoff.Blocked)
			if writes := r.sim.Traffic().Writes; writes > maxWrites {
				r.Errorf("vague %v: %d writes", vague, writes)
			}
		})
	}
}

func TestActionThatTakesFewDisksIsSplit(t *testing.T) {
	simulate(t, setup{cloud: azuresim.Options{MaxDisksPerAction: 8}}, func(r *rig) {
		node, ids := r.node(), several(25, r.volume)
		r.want(r.attach(node, ids...), volumes.Attached, node, ids...)
		if n := len(r.operations()); n != 4 {
			r.Errorf("%d operations", n)
		}
	})
}

func TestSwappingDisks(t *testing.T) {
	for name, test := range map[string]struct {
		cloud            azuresim.Options
		held, operations int
	}{
		"RoomToSpare":      {azuresim.Options{}, 4, 1},
		"DetachFreesSlots": {azuresim.Options{MaxDataDisks: 4, DetachFreesSlot: true}, 4, 1},
		"NoSlotUntilGone":  {azuresim.Options{MaxDataDisks: 4}, 4, 2},
		"NoLUNUntilGone":   {azuresim.Options{}, 64, 2},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{cloud: test.cloud}, func(r *rig) {
				node, added := r.node(), several(2, r.volume)
				old := r.attached(node, test.held)
				var attaching sync.WaitGroup
				attaching.Go(func() { r.want(r.attach(node, added...), volumes.Attached, node, added...) })
				r.want(r.detach(node, old[:2]...), volumes.Detached, node, old[:2]...)
				attaching.Wait()
				if got := r.operations(); len(got) != test.operations || len(got[0].Detach) != 2 {
					r.Errorf("operations %+v", got)
				}
			})
		})
	}
}

func TestForceIsSentOnlyOnRequest(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{}), func(r *rig) {
		node := r.node()
		ids := r.attached(node, 2)
		r.script(azuresim.Outcome{Code: "InternalOperationError"})
		report, _ := r.Client.Detach(r.Ctx, []volumes.DetachRequest{{Node: node, Volume: ids[0]}, {Node: node, Volume: ids[1], Force: true}})
		r.want(report, volumes.Detached, node, ids...)
		for _, op := range r.operations() {
			if !slices.Equal(op.Forced, ids[1:]) {
				r.Errorf("operation %+v", op)
			}
		}
	})
}

func TestForcedDetachDoesNotWaitForAnUpdateItCanEnd(t *testing.T) {
	for preempt, within := range map[bool]time.Duration{true: 5 * time.Second, false: 70 * time.Second} {
		simulate(t, setup{cloud: azuresim.Options{Preempt: preempt, OperationTime: time.Minute}}, func(r *rig) {
			node := r.node()
			id := r.attached(node, 1)[0]
			r.Must(r.sim.Update(node))
			r.script(azuresim.Outcome{Duration: 600 * time.Millisecond})
			got := r.measure(func() {
				report, _ := r.Client.Detach(r.Ctx, []volumes.DetachRequest{{Node: node, Volume: id, Force: true}})
				r.want(report, volumes.Detached, node, id)
			})
			if got.took > within || got.writes > 2 {
				r.Errorf("preempt %v: cost %v", preempt, got)
			}
		})
	}
}

func TestFallbackIsRemembered(t *testing.T) {
	for name, test := range map[string]struct {
		cloud  azuresim.Options
		update string
	}{
		"PUTWhereUnsupported": {azuresim.Options{Action: azuresim.ActionUnsupported}, azuresim.OpUpdateInstance},
		"PATCHWhereForbidden": {azuresim.Options{Action: azuresim.ActionForbidden, Kind: azuresim.Standalone}, azuresim.OpUpdateVM},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{cloud: test.cloud}, func(r *rig) {
				for _, writes := range []int{2, 1} {
					node, id := r.node(), r.volume()
					if got := r.measure(func() { r.want(r.attach(node, id), volumes.Attached, node, id) }); got.writes != writes || got.byOp[test.update] != 1 {
						r.Errorf("cost %v, want %d writes", got, writes)
					}
				}
			})
		})
	}
}

// https://github.com/kubernetes/kubernetes/pull/88444
func TestDeletedDiskInTheGoalBlocksNothing(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{}), func(r *rig) {
		node := r.node()
		ids := r.attached(node, 3)
		r.Must(r.sim.DestroyVolume(ids[0]))
		r.want(r.detach(node, ids[:2]...), volumes.Detached, node, ids[:2]...)
		r.WantHolders(ids[2], node)
	})
}

func TestFailedAttachIsNotAttachedAndIsDrivenAgain(t *testing.T) {
	for _, ignoreRepeats := range []bool{false, true} {
		simulate(t, setup{cloud: azuresim.Options{IgnoreRepeats: ignoreRepeats}, client: volumes.Options{MaxAttempts: 1}}, func(r *rig) {
			node, ids := r.node(), several(3, r.volume)
			r.script(azuresim.Outcome{Code: "AttachDisksToVMFailed", Undone: ids[1:]})
			report := r.attach(node, ids...)
			for _, id := range ids { // The first one's own status is succeeded, which proves nothing.
				r.WantErr(report.Volume(node, id).Err, volumes.ErrUnconfirmed, backoff.Transient)
			}
			r.want(r.verify(ask(node, ids...)), volumes.Attaching, node, ids...)

			r.script(azuresim.Outcome{Code: "AttachDisksToVMFailed", Undone: ids[1:2]})
			r.want(r.detach(node, ids[2]), volumes.Detached, node, ids[2])
			r.want(r.attach(node, ids[:2]...), volumes.Attached, node, ids[:2]...)
			r.WantHolders(ids[2])
		})
	}
}

func TestFailureAboutTheVMDoesNotFailItsDisks(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		node, id := r.node(), r.volume()
		r.script(azuresim.Outcome{Code: "VMExtensionProvisioningError", Undone: []volumes.VolumeID{}})
		r.want(r.attach(node, id), volumes.Attached, node, id)
		r.want(r.detach(node, id), volumes.Detached, node, id)
		if n := len(r.operations()); n != 2 {
			r.Errorf("%d operations", n)
		}
	})
}

func TestVMBeingDeleted(t *testing.T) {
	simulate(t, setup{cloud: azuresim.Options{ReleaseDelay: 10 * time.Second}}, func(r *rig) {
		node := r.node()
		id := r.attached(node, 1)[0]
		r.Must(r.sim.SetProvisioning(node, "Deleting"))
		r.WantErr(r.attach(node, r.volume()).Err(), volumes.ErrNodeNotFound, backoff.Permanent)
		time.AfterFunc(30*time.Second, func() { r.check(r.sim.DeleteNode(node)) })
		r.want(r.detach(node, id), volumes.Detached, node, id)
		if traffic := r.sim.Traffic(); traffic.Writes+traffic.Throttled > 0 {
			r.Errorf("traffic %+v", traffic)
		}
	})
}

func TestDetachOfADiskThatLeftMeanwhile(t *testing.T) {
	onEach(t, bothPaths(azuresim.Options{}), func(r *rig) {
		node := r.node()
		ids := r.attached(node, 2)
		r.beforeWrite(func() { r.check(r.sim.Detach(node, ids[0])) })
		r.want(r.detach(node, ids...), volumes.Detached, node, ids...)
	})
}

func TestScaleSetsHaveTheirOwnCaps(t *testing.T) {
	for name, kind := range map[string]azuresim.Kind{"Uniform": azuresim.Uniform, "Flexible": azuresim.Flexible} {
		t.Run(name, func(t *testing.T) {
			simulate(t, setup{client: volumes.Options{Caps: volumes.Caps{PerGroup: 2}}}, func(r *rig) {
				var nodes []volumes.NodeID
				for _, subscription := range []string{azuresim.Subscription, otherSubscription} {
					for range 4 {
						node := r.sim.AddVM(azuresim.VMSpec{Kind: kind, Name: r.name(), Subscription: subscription})
						r.Must(r.sim.Attach(node, r.sim.AddDisk(azuresim.DiskSpec{Name: r.name(), Subscription: subscription})))
						nodes = append(nodes, node)
					}
				}
				var queries []volumes.Query
				for _, node := range nodes {
					for id := range r.verify(volumes.Query{Node: node, AllVolumes: true}).Nodes[node].Volumes {
						queries = append(queries, ask(node, id))
					}
				}
				got := r.measure(func() { r.wantAll(r.drain(queries...), volumes.Detached, queries) })
				if got.operations != 8 || got.took > 2*oneOperation || r.sim.Stats().PeakPerScaleSet != 2 {
					r.Errorf("cost %v, with %+v", got, r.sim.Stats())
				}
			})
		})
	}
}

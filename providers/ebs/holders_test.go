package ebs_test

import (
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/providers/ebs"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestMultiAttach(t *testing.T) {
	simulate(t, ebssim.Options{Shuffle: true}, func(r *rig) {
		volume := r.multiAttachVolume()
		var nodes []volumes.NodeID
		for range 16 {
			node := r.node()
			result, _ := r.Client.AttachOne(r.Ctx, volumes.AttachRequest{Node: node, Volume: volume, Shared: true})
			r.wantTrue(result, node, volume, volumes.Attached)
			nodes = append(nodes, node)
		}
		extra := r.node()
		_, err := r.Client.AttachOne(r.Ctx, volumes.AttachRequest{Node: extra, Volume: volume, Shared: true})
		r.WantHeldBy(err, nodes...)

		r.mustDetach(nodes[0], volume)
		r.WantHeldBy(r.attach(r.Ctx, extra, volume).Err, nodes[1:]...)
		r.wantTrue(r.verify(nodes[0], volume).Volumes[volume], nodes[0], volume, volumes.Detached)
		r.WantHolders(volume, nodes[1:]...)
	})
}

func TestStaleReadsDoNotShareAMultiAttachVolume(t *testing.T) {
	for nth := range 16 {
		simulate(t, ebssim.Options{}, func(r *rig) {
			holder, node, volume := r.node(), r.node(), r.multiAttachVolume()
			time.Sleep(time.Minute)
			r.Must(r.cloud.Attach(holder, volume))
			if r.lagOnly(nth, time.Now().Add(-time.Second)); nth == 0 {
				r.setLag(func(string) time.Duration { return 4900 * time.Millisecond })
			}
			r.WantHeldBy(r.attach(r.Ctx, node, volume).Err, holder)
			r.wantWrites(0, 0)
		})
	}
}

func TestExclusiveAttachThatWaitsForQuotaLooksAgain(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		r.Client = r.newClient(&ebs.Options{WriteQuota: backoff.Bucket{Burst: 1, Rate: 1.0 / 60}})
		rival, node, taken := r.node(), r.node(), r.multiAttachVolume()
		r.mustAttach(node, r.volume())
		time.AfterFunc(20*time.Second, func() { _ = r.cloud.Attach(rival, taken) })
		r.WantHeldBy(r.attach(r.Ctx, node, taken).Err, rival)
		r.wantWrites(1, 0)
		r.mustAttach(node, r.multiAttachVolume())
	})
}

// race has the rival take the volume while the next AttachVolume is on its way.
func (r *rig) race(rival volumes.NodeID, volume volumes.VolumeID) {
	r.cloud.SetFaults(func(request volumestest.Request) volumestest.Fault {
		if request.Op != ebssim.AttachVolume {
			return volumestest.Fault{}
		}
		time.AfterFunc(time.Second, func() { _ = r.cloud.Attach(rival, volume) })
		return volumestest.Fault{Delay: 3 * time.Second}
	})
}

func TestLoserOfARaceForAMultiAttachVolumeBacksOut(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		rival, node, volume := r.node(), r.node(), r.multiAttachVolume()
		r.race(rival, volume)
		r.WantHeldBy(r.attach(r.Ctx, node, volume).Err, rival)
		r.WantHolders(volume, rival)
	})
}

func TestLoserOfARaceBacksOutOnlyForACaller(t *testing.T) {
	simulate(t, ebssim.Options{OperationTime: 20 * time.Second}, func(r *rig) {
		rival, node, volume := r.node(), r.node(), r.multiAttachVolume()
		r.race(rival, volume)
		r.WantErr(r.attach(r.Within(sidecarDeadline), node, volume).Err, volumes.ErrUnconfirmed, backoff.Conflict)
		time.Sleep(time.Hour)
		r.wantWrites(1, 0)

		r.WantErr(r.attach(r.Within(sidecarDeadline), node, volume).Err, volumes.ErrUnconfirmed, backoff.Conflict)
		time.Sleep(time.Minute)
		r.WantHeldBy(r.attach(r.Within(sidecarDeadline), node, volume).Err, rival)
		r.WantHolders(volume, rival)
		r.wantWrites(1, 1)
	})
}

// The second attachment may have lost a race before a restart, or be in use as a shared one.
func TestSecondHolderIsRefusedAndLeftAlone(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		first, node, volume := r.node(), r.node(), r.multiAttachVolume()
		r.Must(r.cloud.Attach(first, volume))
		time.Sleep(time.Minute)
		_, err := r.Client.AttachOne(r.Ctx, volumes.AttachRequest{Node: node, Volume: volume, Shared: true})
		r.Must(err)
		for range 2 {
			r.WantHeldBy(r.attach(r.Ctx, node, volume).Err, first)
			r.restart()
		}
		r.mustAttach(first, volume)
		r.wantWrites(1, 0)
	})
}

func TestAFailedReadDoesNotRestartTheWaitBeforeAnExclusiveAttach(t *testing.T) {
	for name, test := range map[string]struct {
		outage     time.Duration
		wantWrites int
		within     time.Duration
	}{
		"brief":   {outage: time.Second, wantWrites: 1, within: 8 * time.Second},
		"lasting": {outage: time.Hour, wantWrites: 0, within: 13 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, ebssim.Options{}, func(r *rig) {
				node, volume := r.node(), r.multiAttachVolume()
				time.Sleep(time.Minute)
				driver, err := r.cloud.NewDriver()
				r.Must(err)
				r.Client = r.ClientOf(driver, &volumes.Options{MaxAttempts: 1})
				began := time.Now()
				r.cloud.SetFaults(func(volumestest.Request) (fault volumestest.Fault) {
					if since := time.Since(began) - time.Second; since > 0 && since < test.outage {
						fault.Kind = volumestest.Unavailable
					}
					return fault
				})
				got := r.attach(r.Ctx, node, volume)
				if took := time.Since(began); (got.Err == nil) != (test.wantWrites == 1) || took > test.within {
					r.Errorf("the one attempt ended after %v with %v, want it within %v", took, got.Err, test.within)
				}
				r.wantWrites(test.wantWrites, 0)
			})
		})
	}
}

package allclouds

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestAFormerLeadersDetachThatIsStillOnItsWayUndoesNoPublish(t *testing.T) {
	// A lease is often lost in an outage of the API server, from which the cache recovers last.
	for name, clusterErr := range map[string]error{"cluster is read": nil, "cluster cannot be read": errors.New("connection refused")} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, &volumestest.Options{OperationTime: time.Second}, func(r *rig, cloud *volumestest.Cloud) {
				attachment := r.published(r.node, r.volume, nil)
				attachment.DeletedAt = time.Now()
				cluster := r.withCluster(attachment)
				var lost atomic.Bool
				cloud.SetFaults(func(request volumestest.Request) volumestest.Fault {
					if request.Write && lost.CompareAndSwap(false, true) {
						go r.kill()
						return volumestest.Fault{Kind: volumestest.ServeLate, Delay: 25 * time.Second}
					}
					return volumestest.Fault{}
				})
				if r.unpublish() == nil {
					r.Fatal("the former leader finished")
				}

				time.Sleep(5 * time.Second)
				r.restart()
				cluster.err = clusterErr
				r.must(r.unpublish())
				cluster.err = nil
				r.converge(r.publish)
				r.wantToStay(r.node)
			})
		})
	}
}

func TestAnUnpublishEndsOnlyWhenItsLostRequestCannotArrive(t *testing.T) {
	for name, unpublish := range map[string]func(*rig) error{
		"from its node":   (*rig).unpublish,
		"from every node": func(r *rig) error { return r.unpublishPair("", r.volume) },
	} {
		t.Run(name, func(t *testing.T) {
			inMemory(t, &volumestest.Options{OperationTime: time.Second}, func(r *rig, cloud *volumestest.Cloud) {
				r.converge(r.publish)
				var lost atomic.Bool
				cloud.SetFaults(func(request volumestest.Request) volumestest.Fault {
					if request.Write && lost.CompareAndSwap(false, true) {
						return volumestest.Fault{Kind: volumestest.ServeLate, Delay: 25 * time.Second}
					}
					return volumestest.Fault{}
				})
				r.wantError(unpublish(r), codes.DeadlineExceeded, "may still arrive")
				r.converge(func() error { return unpublish(r) })

				r.restart()
				r.must(r.publish())
				r.wantToStay(r.node)
			})
		})
	}
}

// A hook may block for as long as a log pipe is full.
func TestASlowHookHoldsNoWriteUntilItsCallerHasLeft(t *testing.T) {
	onEveryCloud(t, func(r *rig) {
		r.converge(r.publish)
		driver, err := r.cloud.NewDriver()
		r.must(err)
		var blocked atomic.Bool
		former, err := volumes.New(driver, &volumes.Options{Hooks: volumes.Hooks{Progress: func(e volumes.ProgressEvent) {
			if e.Sent && blocked.CompareAndSwap(false, true) {
				time.Sleep(4 * time.Minute)
			}
		}}})
		r.must(err)
		defer func() { r.must(former.Shutdown(r.Context())) }()
		ctx, cancel := context.WithTimeout(r.Context(), sidecarTimeout)
		defer cancel()
		if _, err := former.DetachOne(ctx, volumes.DetachRequest{Node: r.node, Volume: r.volume}); !errors.Is(err, volumes.ErrUnconfirmed) {
			r.Fatalf("the former leader's detach returned %v", err)
		}

		r.converge(r.unpublish)
		r.converge(r.publish)
		r.wantToStay(r.node)
	})
}

func TestALeadersOwnSlowUnpublishDelaysNoPublish(t *testing.T) {
	inMemory(t, &volumestest.Options{OperationTime: 20 * time.Second}, func(r *rig, _ *volumestest.Cloud) {
		attachment := r.published(r.node, r.volume, nil)
		attachment.DeletedAt = time.Now()
		r.withCluster(attachment)
		r.converge(r.unpublish)
		r.converge(r.publish)
		if took := time.Since(attachment.DeletedAt); took != 40*time.Second {
			r.Errorf("took %v, want the time of the two operations", took)
		}
	})
}

func TestTheTimeOfAnEarlierDeletionForcesNoDetach(t *testing.T) {
	inMemory(t, &volumestest.Options{OperationTime: 40 * time.Second}, func(r *rig, cloud *volumestest.Cloud) {
		attachment := r.published(r.node, r.volume, nil)
		attachment.DeletedAt, r.opts.ForceDetachAfter = time.Now(), time.Minute
		cluster := r.withCluster(attachment)
		if r.unpublish() == nil {
			r.Fatal("the detach ended within one call")
		}

		// Another replica finishes that, publishes again, and begins the next unpublish.
		time.Sleep(5 * time.Minute)
		r.must(cloud.Attach(r.node, r.volume))
		cluster.cached[0].DeletedAt = time.Now()
		other := &rig{T: r.T, cloud: cloud, node: r.node, volume: r.volume}
		other.restart()
		_ = other.unpublish()
		other.kill()

		r.converge(r.unpublish)
		if log := r.log.text.String(); strings.Contains(log, "forcing") {
			r.Errorf("a detach was forced:\n%s", log)
		}
	})
}

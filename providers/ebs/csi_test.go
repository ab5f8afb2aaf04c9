package ebs_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/ebs"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestMultiWriterFilesystemIsRefused(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		prepare := private.Info(r.Client).CSI.Prepare
		r.WantErr(prepare(volumes.CSIPublish{MultiNode: true, MultiWriter: true, Filesystem: true}, nil), volumes.ErrUnsupported, backoff.Permanent)
		r.Must(prepare(volumes.CSIPublish{MultiNode: true, MultiWriter: true}, nil))
		r.Must(prepare(volumes.CSIPublish{Filesystem: true}, nil))
	})
}

func TestNodeLocalVolume(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		r.Client = r.newClient(&ebs.Options{NodeLocalVolumes: true})
		node, gone, volume := r.node(), r.node(), r.volume()
		r.Must(errors.Join(r.cloud.AttachAs(node, volume, "/dev/xvdbz", true), r.cloud.DeleteNode(gone)))
		publish := func(node volumes.NodeID, handle volumes.VolumeID) (map[string]string, error) {
			return r.Client.PublishContext(r.Ctx, volumes.CSIPublish{Node: node, Volume: handle}, volumes.Attachment{})
		}
		got, err := publish(node, "local-ebs://dev/xvdbz")
		if want := map[string]string{"devicePath": "/dev/xvdbz", "volumeID": string(volume)}; err != nil || !maps.Equal(got, want) || r.calls() != 1 {
			r.Errorf("got %v with error %v, in %d calls", got, err, r.calls())
		}
		for handle, want := range map[volumes.VolumeID]error{
			"local-ebs://": volumes.ErrInvalidID, "local-ebs://dev/xvdf": volumes.ErrVolumeNotFound, "local-ebs://dev/xvda": volumes.ErrUnsupported,
		} {
			_, err := publish(node, handle)
			r.WantErr(err, want, backoff.Permanent)
		}
		_, err = publish(gone, "local-ebs://dev/xvdbz")
		r.WantErr(err, volumes.ErrNodeNotFound, backoff.Permanent)
	})
}

func TestNodeLocalVolumesAreOffByDefault(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node := r.node()
		r.Must(r.cloud.AttachAs(node, r.volume(), "/dev/xvdf", false))
		_, err := r.Client.PublishContext(r.Ctx, volumes.CSIPublish{Node: node, Volume: "local-ebs://dev/xvdf"}, volumes.Attachment{})
		r.WantErr(err, volumes.ErrUnsupported, backoff.Permanent)
		r.WantText(err, "NodeLocalVolumes")
	})
}

func TestOnlyANodeLocalVolumeIsPinned(t *testing.T) {
	pin, found := offlineDriver(t, "us-west-2").Info().CSI.Pin, map[string]string{"volumeID": "vol-0123abcd"}
	if local, ordinary := pin("local-ebs://dev/xvdf", found), pin("vol-89abcdef", found); local != "vol-0123abcd" || ordinary != "" {
		t.Errorf("got %q and %q", local, ordinary)
	}
}

func TestVolumeExists(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		gone := r.node()
		freed, deleted, hidden := r.attached(gone), r.volume(), r.attached(r.cloud.AddNodeSpec(ebssim.NodeSpec{Managed: true}))
		r.Must(errors.Join(r.cloud.DeleteNode(gone), r.cloud.DeleteVolume(deleted)))
		for volume, want := range map[volumes.VolumeID]bool{freed: true, hidden: true, deleted: false} {
			if got, err := r.Client.VolumeExists(r.Ctx, gone, volume); got != want || err != nil {
				r.Errorf("got %v with error %v, want %v", got, err, want)
			}
		}
		r.FaultAll(volumestest.Fault{Kind: volumestest.Deny})
		_, err := r.Client.VolumeExists(r.Ctx, gone, freed)
		r.WantErr(err, nil, backoff.Blocked)
	})
}

func (r *rig) awaitInitialized(ctx context.Context, volume volumes.VolumeID) error {
	publish := volumes.CSIPublish{Volume: volume, VolumeContext: map[string]string{"blockattachuntilinitialized": "true"}}
	_, err := r.Client.PublishContext(ctx, publish, volumes.Attachment{})
	return err
}

func TestPublishWaitsForInitialization(t *testing.T) {
	for provisioned, mostCalls := range map[bool]int{false: 45, true: 15} {
		simulate(t, ebssim.Options{}, func(r *rig) {
			const takes = 10 * time.Minute
			var publishes sync.WaitGroup
			for n := range 10 {
				volume := r.cloud.AddVolumeSpec(ebssim.VolumeSpec{InitializingFor: takes, ProvisionedRate: provisioned})
				publishes.Go(func() {
					if took := testrig.Timed(func() { r.Must(r.awaitInitialized(r.Ctx, volume)) }); took < takes || took > takes+time.Minute {
						r.Errorf("publish %d took %v", n, took)
					}
				})
				time.Sleep(time.Second)
			}
			if publishes.Wait(); r.calls() > mostCalls {
				r.Errorf("%d calls", r.calls())
			}
		})
	}
}

func TestInitializationThatCannotBeSeenToEnd(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		restored := func() volumes.VolumeID { return r.cloud.AddVolumeSpec(ebssim.VolumeSpec{InitializingFor: time.Hour}) }
		deleted, kept := restored(), restored()
		if _, err := r.Client.PublishContext(r.Ctx, volumes.CSIPublish{Volume: kept}, volumes.Attachment{}); err != nil || r.calls() != 0 {
			r.Errorf("a publish that does not wait: %v, in %d calls", err, r.calls())
		}
		var other sync.WaitGroup
		other.Go(func() { r.WantErr(r.awaitInitialized(r.Ctx, deleted), volumes.ErrVolumeNotFound, backoff.Permanent) })
		time.AfterFunc(time.Minute, func() { _ = r.cloud.DeleteVolume(deleted) })
		err := r.awaitInitialized(r.Within(5*time.Minute), kept)
		if other.Wait(); !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(fmt.Sprint(err), "still initializing") {
			r.Errorf("got %v", err)
		}

		r.dropFromReplies(`<details>.*</details>`)
		r.WantErr(r.awaitInitialized(r.Ctx, kept), nil, backoff.Transient)
		r.restart()
		r.FaultAll(volumestest.Fault{Kind: volumestest.Deny})
		r.WantErr(r.awaitInitialized(r.Ctx, kept), nil, backoff.Blocked)
	})
}

type records struct{ own, other string }

func (d records) RecordedDevices() (string, []string) { return d.own, []string{d.other} }

func TestRecordedDevicesAreHeeded(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		volume := r.volume()
		attach := func(devices records) string {
			node := r.node()
			result, err := r.Client.AttachOne(r.Ctx, private.Publish(volumes.AttachRequest{Node: node, Volume: volume}, nil, devices))
			r.Must(err)
			r.mustDetach(node, volume)
			return result.Device
		}
		usual := attach(records{})
		if avoiding, own := attach(records{other: usual}), attach(records{own: "/dev/sdq"}); avoiding == usual || own != "/dev/sdq" {
			r.Errorf("got %s when another volume records %s, and %s when this one records /dev/sdq", avoiding, usual, own)
		}
	})
}

package gcepd_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/internal/sim/gcesim"
	"github.com/attachkit/attachkit/volumes"
)

func TestCSIPrepare(t *testing.T) {
	const zonal, regional = "projects/p/zones/z-a/disks/d", "projects/UNSPECIFIED/regions/UNSPECIFIED/disks/d"
	force := func(value string) map[string]string { return map[string]string{"force-attach": value} }
	simulate(t, gcesim.Options{}, func(r *rig) {
		for _, test := range []struct {
			publish        volumes.CSIPublish
			force, refused bool
		}{
			{publish: volumes.CSIPublish{Volume: regional}},
			{publish: volumes.CSIPublish{Volume: regional, VolumeContext: force("True")}, force: true},
			{publish: volumes.CSIPublish{Volume: regional, VolumeContext: force("FALSE")}},
			{publish: volumes.CSIPublish{Volume: zonal, VolumeContext: force("true")}},
			{publish: volumes.CSIPublish{Volume: regional, VolumeContext: force("true"), MultiNode: true}},
			{publish: volumes.CSIPublish{Volume: regional, VolumeContext: force("yes")}, refused: true},
			{publish: volumes.CSIPublish{Volume: zonal, MultiNode: true, MultiWriter: true}},
			{publish: volumes.CSIPublish{Volume: zonal, MultiNode: true, Filesystem: true}},
			{publish: volumes.CSIPublish{Volume: zonal, MultiNode: true, MultiWriter: true, Filesystem: true}, refused: true},
		} {
			var attach volumes.Intent
			test.publish.Node = homeNode
			err := private.Info(r.Client).CSI.Prepare(test.publish, &attach)
			if attach.Force != test.force || errors.Is(err, volumes.ErrUnsupported) != test.refused {
				r.Errorf("%+v: Force is %v and the error %v", test.publish, attach.Force, err)
			}
		}
	})
}

func TestCSIPublishContext(t *testing.T) {
	simulate(t, gcesim.Options{}, func(r *rig) {
		node := r.AddNode("node")
		publish := func(disk volumes.VolumeID, attributes map[string]string) (map[string]string, error) {
			result, err := r.Client.AttachOne(r.Ctx, volumes.AttachRequest{Node: node, Volume: disk})
			r.Must(err)
			return r.Client.PublishContext(r.Ctx, volumes.CSIPublish{Node: node, Volume: disk, VolumeContext: attributes}, result.Attachment)
		}
		got, err := publish(r.regionalDisk("cached"), map[string]string{"data-cache-size": "100", "data-cache-mode": "writeback", "other": "x"})
		equal(r, "with a cache", fmt.Sprint(got, err), "map[data-cache-mode:writeback data-cache-size:100 disk-size:10] <nil>")
		got, err = publish("cached", map[string]string{"data-cache-mode": "writeback"})
		equal(r, "without one", fmt.Sprint(got, err), "map[disk-size:10] <nil>")

		// The in-tree plugin gave a regional disk its bare name as the device.
		misnamed := r.regionalDisk("old")
		r.Must(r.AttachAs(node, misnamed, gcesim.AttachSpec{DeviceName: "old"}))
		r.WantErr(errOf(publish(misnamed, nil)), volumes.ErrIncompatible, backoff.Permanent)
		r.WantHolders(misnamed, node)
	})
}

func TestCSIListsTheRepairedHandle(t *testing.T) {
	simulate(t, gcesim.Options{}, func(r *rig) {
		for handle, want := range map[volumes.VolumeID]volumes.VolumeID{
			"projects/UNSPECIFIED/zones/z-a/disks/d":           "projects/p/zones/z-a/disks/d",
			"projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d":   "projects/p/zones/u-europe-central2-a/disks/d",
			"projects/UNSPECIFIED/regions/UNSPECIFIED/disks/d": "projects/p/regions/u-europe-central2/disks/d",
			"projects/q/zones/UNSPECIFIED/disks/d":             "",
			"projects/UNSPECIFIED/zones/z-a/disks/":            "",
		} {
			equal(r, string(handle), private.Info(r.Client).CSI.ListedAs(homeNode, handle), want)
		}
	})
}

package azuredisk_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/providers/azuredisk"
	"github.com/attachkit/attachkit/volumes"
)

// publish makes the attach that a CSI server would.
func (r *rig) publish(publish volumes.CSIPublish, request volumes.AttachRequest) (volumes.VolumeResult, error) {
	var prepared volumes.Intent
	if err := private.Info(r.Client).CSI.Prepare(publish, &prepared); err != nil {
		return volumes.VolumeResult{}, err
	}
	return r.Client.AttachOne(r.Ctx, private.Publish(request, prepared.CSI.Defaults, nil))
}

func TestPublishChoosesSettingsAsTheCSIDriverDoes(t *testing.T) {
	type attributes = map[string]string
	for name, test := range map[string]struct {
		disk        azuresim.DiskSpec
		attributes  attributes
		options     volumes.AttachOptions
		caching     string
		accelerated bool
	}{
		"Default":     {caching: "ReadOnly"},
		"AnyCase":     {attributes: attributes{"CACHINGmode": "ReadWrite"}, caching: "ReadWrite"},
		"Large":       {disk: azuresim.DiskSpec{SizeGB: 4096}, attributes: attributes{"cachingMode": "ReadWrite"}, caching: "None"},
		"PremiumV2":   {disk: azuresim.DiskSpec{SKU: "PremiumV2_LRS"}, caching: "None"},
		"Ultra":       {disk: azuresim.DiskSpec{SKU: "UltraSSD_LRS"}, caching: "None"},
		"Shared":      {disk: azuresim.DiskSpec{MaxShares: 2}, caching: "None"},
		"Tagged":      {disk: azuresim.DiskSpec{WriteAcceleratorTag: "True"}, caching: "ReadOnly", accelerated: true},
		"TaggedFalse": {disk: azuresim.DiskSpec{WriteAcceleratorTag: "false"}, caching: "ReadOnly"},
		"CachingWins": {
			disk: azuresim.DiskSpec{WriteAcceleratorTag: "true"}, attributes: attributes{"cachingMode": "Sometimes"},
			options: azuredisk.AttachOptions{Caching: azuredisk.CachingNone}, caching: "None", accelerated: true,
		},
		"EmptyOptions": {
			disk: azuresim.DiskSpec{WriteAcceleratorTag: "true"}, options: azuredisk.AttachOptions{}, caching: "ReadOnly", accelerated: true,
		},
		"OnlyAccelerator": {options: azuredisk.AttachOptions{WriteAccelerator: true}, caching: "ReadOnly", accelerated: true},
		"OnlyAcceleratorOnLarge": {
			disk: azuresim.DiskSpec{SizeGB: 4096}, options: azuredisk.AttachOptions{WriteAccelerator: true}, caching: "None", accelerated: true,
		},
		"AcceleratorOverReadWrite": {
			attributes: attributes{"cachingMode": "ReadWrite"},
			options:    azuredisk.AttachOptions{WriteAccelerator: true}, caching: "None", accelerated: true,
		},
		"ReadWriteOverTag": {
			disk:    azuresim.DiskSpec{WriteAcceleratorTag: "true"},
			options: azuredisk.AttachOptions{Caching: azuredisk.CachingReadWrite}, caching: "ReadWrite",
		},
	} {
		simulate(t, setup{}, func(r *rig) {
			test.disk.Name = name
			node, id := r.sim.AddVM(azuresim.VMSpec{UltraSSD: true}), r.sim.AddDisk(test.disk)
			_, err := r.publish(volumes.CSIPublish{VolumeContext: test.attributes}, volumes.AttachRequest{Node: node, Volume: id, Options: test.options})
			if got := r.sim.Setting(node, id); err != nil || got.Caching != test.caching || got.WriteAccelerator != test.accelerated {
				r.Errorf("%s: %+v, with error %v", name, got, err)
			}
		})
	}
}

func TestPlainAttachIgnoresTheTag(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		node, id := r.node(), r.sim.AddDisk(azuresim.DiskSpec{Name: "tagged", WriteAcceleratorTag: "true"})
		r.want(r.attach(node, id), volumes.Attached, node, id)
		if got := r.sim.Setting(node, id); got.Caching != "None" || got.WriteAccelerator {
			r.Errorf("got %+v", got)
		}
	})
}

func TestPublishesThatCannotWorkAreNotSent(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		request := volumes.AttachRequest{Node: r.node(), Volume: r.volume()}
		for _, publish := range []volumes.CSIPublish{{Filesystem: true, MultiNode: true}, {VolumeContext: map[string]string{"cachingMode": "Sometimes"}}} {
			_, err := r.publish(publish, request)
			r.WantErr(err, volumes.ErrUnsupported, backoff.Permanent)
		}
		for _, state := range []string{"ActiveSAS", "ReadyToUpload"} {
			request.Volume = r.sim.AddDisk(azuresim.DiskSpec{Name: state, State: state})
			_, err := r.publish(volumes.CSIPublish{}, request)
			if r.WantErr(err, nil, backoff.Blocked); err != nil && !strings.Contains(err.Error(), "state is "+state) {
				r.Errorf("error %v does not name the state", err)
			}
		}
		if writes := r.sim.Traffic().Writes; writes > 0 {
			r.Errorf("%d writes", writes)
		}
	})
}

// records is a volume's own LUN and the others', separated by spaces.
type records struct{ own, others string }

func (r records) RecordedDevices() (string, []string) { return r.own, strings.Fields(r.others) }

func TestPublishedLUNGoesOnlyToItsVolume(t *testing.T) {
	simulate(t, setup{}, func(r *rig) {
		node, ids := r.node(), several(4, r.volume)
		r.attached(node, 1)
		report, err := r.Client.Attach(r.Ctx, []volumes.AttachRequest{
			{Node: node, Volume: ids[0]},
			private.Publish(volumes.AttachRequest{Node: node, Volume: ids[1]}, nil, records{"", "0 1 3"}),
			private.Publish(volumes.AttachRequest{Node: node, Volume: ids[2]}, nil, records{"3", "0 1"}),
			private.Publish(volumes.AttachRequest{Node: node, Volume: ids[3]}, nil, records{"0", "1 3"}), // Its own is in use.
		})
		var luns []string
		for _, id := range ids {
			luns = append(luns, report.Volume(node, id).Device)
		}
		if want := []string{"2", "4", "3", "5"}; err != nil || !slices.Equal(luns, want) {
			r.Errorf("LUNs %v with error %v, want %v", luns, err, want)
		}
	})
}

func TestNodesInOtherResourceGroups(t *testing.T) {
	groups := map[string]string{"abroad": "Other", "hostile": "a/../b"}
	groupOf := func(name string) (string, error) {
		if name == "unknown" {
			return "", errors.New("the Node is not cached yet")
		}
		return groups[name], nil
	}
	simulate(t, setup{cloud: azuresim.Options{NodeNames: true}, driver: azuredisk.Options{NodeResourceGroupOf: groupOf}}, func(r *rig) {
		home, id := r.node(), r.volume()
		abroad := r.sim.AddVM(azuresim.VMSpec{Kind: azuresim.Standalone, Name: "vm", ComputerName: "abroad", ResourceGroup: "other"})
		r.Must(r.attach("abroad", id).Err())
		r.WantHolders(id, abroad)
		if held, ok := errors.AsType[*volumes.HeldError](r.attach(home, id).Err()); !ok || !slices.Equal(held.Holders, []volumes.NodeID{"abroad"}) {
			r.Errorf("an attach elsewhere gave %v", held)
		}
		report := r.verify(ask(home), ask("abroad"), ask("unknown"), ask("hostile"))
		r.wantNode(report, home, volumes.NodeRunning)
		r.wantNode(report, "abroad", volumes.NodeRunning)
		r.WantErr(report.Nodes["unknown"].Err, nil, backoff.Transient)
		r.WantErr(report.Nodes["hostile"].Err, nil, backoff.Blocked)

		delete(groups, "abroad") // The label goes with the Node.
		if err := r.detach("abroad", id).Err(); err == nil {
			r.WantHolders(id)
		}
	})
}

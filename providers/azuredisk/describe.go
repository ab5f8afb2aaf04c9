package azuredisk

import (
	"context"
	"slices"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

// sighting is what was found for one node key.
type sighting struct {
	// vm is nil, with no error, for a node name that no VM is known to have had.
	vm  *machine
	err error
}

// Describe implements [volumes.Driver].
func (d *Driver) Describe(ctx context.Context, gate *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	s := session{Driver: d, gate: gate}
	keys := convert(queries, func(q volumes.NodeQuery) volumes.NodeKey { return q.Node })
	sightings := s.find(ctx, keys)

	views := make([]volumes.NodeView, len(queries))
	unlisted := make([][]volumes.VolumeKey, len(queries))
	for i, found := range sightings {
		views[i] = d.viewOf(keys[i], found)
		if views[i].Err == nil {
			unlisted[i] = inDoubt(found.vm, views[i], queries[i].Volumes)
		}
	}
	disks := s.readDisks(ctx, slices.Concat(unlisted...))
	for i, found := range sightings {
		s.addOwned(ctx, &views[i], found.vm, unlisted[i], disks)
	}
	return views, nil
}

// find reads the VMs behind keys, which are IDs or node names.
func (s session) find(ctx context.Context, keys []volumes.NodeKey) []sighting {
	var refs []vmRef
	var names []string
	for _, key := range keys {
		if ref, ok := parseVM(string(key)); ok {
			refs = append(refs, ref)
		} else {
			names = append(names, string(key))
		}
	}
	byID, byName := s.readVMs(ctx, refs), s.findNames(ctx, names)
	return convert(keys, func(key volumes.NodeKey) sighting {
		if result, ok := byID[key]; ok {
			return sighting{result.Value, result.Err}
		}
		return byName[string(key)]
	})
}

func (d *Driver) viewOf(key volumes.NodeKey, found sighting) volumes.NodeView {
	switch {
	case found.err != nil:
		return volumes.NodeView{Key: key, Err: found.err}
	case found.vm == nil:
		return volumes.NodeView{Key: key, State: volumes.NodeGone}
	}
	if err := d.doubt(found.vm); err != nil {
		return volumes.NodeView{Key: found.vm.key, Instance: volumes.Instance{ID: d.nodeID(found.vm)}, Err: err}
	}
	view := d.view(found.vm)
	if key != view.Key && !slices.Contains(view.Aliases, key) {
		view.Aliases = append(view.Aliases, key)
	}
	return view
}

// inDoubt returns the asked volumes that the view lacks and the VM may still own.
// A deleted VM lets go of its disks some time later, and an update that detaches
// a disk by leaving it out drops it from the goal at once.
func inDoubt(vm *machine, view volumes.NodeView, asked []volumes.VolumeKey) []volumes.VolumeKey {
	if vm != nil && vm.settled() {
		return nil
	}
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(asked))), func(key volumes.VolumeKey) bool {
		return slices.ContainsFunc(view.Disks, func(d volumes.Disk) bool { return d.Key == key })
	})
}

// addOwned completes a view with those volumes in doubt that still name the VM as
// a holder, or that could not be read.
func (s session) addOwned(ctx context.Context, view *volumes.NodeView, vm *machine, doubted []volumes.VolumeKey, disks diskResults) {
	holders := map[string]sighting{}
	for _, key := range doubted {
		d, err := disks[key].Value, disks[key].Err
		var owned bool
		switch {
		case err != nil:
		case vm != nil:
			_, owned = d.others(vm.ref)
		default:
			owned, err = s.mayBeHeldBy(ctx, string(view.Key), d, holders)
		}
		if err != nil {
			view.Disks = append(view.Disks, volumes.Disk{Key: key, Err: err})
		} else if owned {
			view.Disks = append(view.Disks, volumes.Disk{Key: key, ID: volumes.VolumeID(d.id), State: volumes.Detaching})
		}
	}
}

const (
	scaleSetMemory = 10 * time.Minute
	// locatedFor covers the gather window, so that a write to an idle VM needs no
	// second read.
	locatedFor = time.Second
)

// Locate implements [volumes.Driver]. A node name is checked against its VM
// every time, since another VM may have taken it.
func (d *Driver) Locate(ctx context.Context, gate *volumes.Gate, node volumes.NodeKey) (volumes.Location, error) {
	if ref, ok := parseVM(string(node)); ok && ref.uniform() {
		return volumes.Location{Group: ref.scaleSetKey()}, nil
	}
	if set, ok := d.scaleSets.get(node); ok {
		return volumes.Location{Group: set}, nil
	}
	found := session{Driver: d, gate: gate}.find(ctx, []volumes.NodeKey{node})[0]
	if found.err != nil || found.vm == nil {
		return volumes.Location{}, found.err
	}
	if vm := found.vm; !vm.gone {
		d.scaleSets.put(vm.key, vm.scaleSet, scaleSetMemory)
		d.located.put(vm.key, vm, locatedFor)
	}
	return volumes.Location{Key: found.vm.key, Group: found.vm.scaleSet}, nil
}

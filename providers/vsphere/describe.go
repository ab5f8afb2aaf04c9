package vsphere

import (
	"context"
	"slices"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// maxRelocations bounds how often one call looks again for a node that is not
// where it was found.
const maxRelocations = 2

var errElusive = problem(backoff.Transient, "the VM is not where vCenter's search says it is")

// Describe implements [volumes.Driver].
func (d *Driver) Describe(ctx context.Context, gate *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	views := make([]volumes.NodeView, len(queries))
	places := make([]*place, len(queries))
	pending := make([]int, len(queries))
	for i, query := range queries {
		places[i], pending[i] = d.nodes.find(query.Node), i
	}
	for round := 0; round <= maxRelocations && len(pending) > 0; round++ {
		var keys []volumes.NodeKey
		var unplaced []int
		for _, i := range pending {
			if places[i] == nil {
				keys, unplaced = append(keys, queries[i].Node), append(unplaced, i)
			}
		}
		for j, found := range d.lookupAmong(ctx, gate, keys, len(queries), round > 0) {
			if places[unplaced[j]] = found.place; found.place == nil {
				views[unplaced[j]] = absent(keys[j], found.err)
			}
		}
		pending = slices.DeleteFunc(pending, func(i int) bool { return places[i] == nil })

		moved := make([][]int, len(d.vcenters))
		d.eachVCenter(gate, func(n int, c conn) {
			here := slices.DeleteFunc(slices.Clone(pending), func(i int) bool { return places[i].vcenter != c.vcenter })
			moved[n] = d.describeOn(ctx, c, here, queries, places, views)
		})
		pending = slices.Concat(moved...)
		for _, i := range pending {
			d.nodes.forget(queries[i].Node, places[i])
			places[i], views[i] = nil, absent(queries[i].Node, errElusive)
		}
	}
	return views, nil
}

// lookupAmong looks up some of the nodes that were asked about, without letting a
// silent vCenter hold up the rest. A node that is not found has no shard, so the
// next call gives it all the time it needs.
func (d *Driver) lookupAmong(ctx context.Context, gate *volumes.Gate, keys []volumes.NodeKey, asked int, thorough bool) []found {
	if len(keys) == 0 {
		return nil
	}
	if len(d.vcenters) > 1 && len(keys) < asked {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, stragglerWait)
		defer cancel()
	}
	return d.lookup(ctx, gate, keys, thorough)
}

// absent is the view of a node that a lookup did not find.
func absent(key volumes.NodeKey, err error) volumes.NodeView {
	if err != nil {
		return volumes.NodeView{Key: key, Err: err}
	}
	return volumes.NodeView{Key: key, State: volumes.NodeGone}
}

// describeOn fills in the views at those indexes, and returns the indexes of the
// nodes that are no longer at their places.
func (d *Driver) describeOn(ctx context.Context, c conn, indexes []int, queries []volumes.NodeQuery, places []*place, views []volumes.NodeView) (moved []int) {
	vms := make([]ref, len(indexes))
	for j, i := range indexes {
		vms[j] = places[i].vm
	}
	machines, err := d.readMachines(ctx, c, vms)
	paths := c.newResolver()
	for _, i := range indexes {
		at := places[i]
		switch m, answered := machines[at.vm]; {
		case !answered && err != nil:
			views[i] = volumes.NodeView{Key: at.key, Err: err}
		case m == nil || !m.is(at.key):
			moved = append(moved, i)
		default:
			views[i] = paths.view(ctx, at.key, m, queries[i].Volumes)
		}
		if queries[i].Node != at.key {
			views[i].Aliases = []volumes.NodeKey{queries[i].Node}
		}
	}
	return moved
}

// readMachines reads VMs afresh. One that is nil is no longer there, and so is
// one that is left out, unless there is an error.
func (d *Driver) readMachines(ctx context.Context, c conn, vms []ref) (map[ref]*machine, error) {
	if len(vms) == 0 {
		return nil, nil
	}
	var machines map[ref]*machine
	if !d.opts.DisableIncremental {
		var err error
		if machines, err = c.watched(ctx, vms); err != nil {
			return nil, err
		}
	}
	if machines == nil {
		machines = make(map[ref]*machine, len(vms))
	}
	var rest []ref
	for _, vm := range vms {
		if _, answered := machines[vm]; !answered {
			rest = append(rest, vm)
		}
	}
	sentAt := c.clock.Add(1)
	contents, err := c.retrieve(ctx, objectSpecs(rest), machineProperties)
	for _, content := range contents {
		machines[content.Obj] = c.memory.remember(newMachine(content), sentAt)
	}
	if err == nil {
		_ = c.clearLitter(ctx) // What is left is tried again later.
	}
	return machines, err
}

// view shows a VM, with each of the asked volumes under the key it was asked by.
func (r *resolver) view(ctx context.Context, key volumes.NodeKey, m *machine, asked []volumes.VolumeKey) volumes.NodeView {
	view := volumes.NodeView{Key: key, Instance: volumes.Instance{ID: volumes.NodeID(key), Name: m.name}}
	if view.Err = m.err(); view.Err != nil {
		return view
	}
	view.State, view.Disks = m.state(), m.devices.listed
	shared := true // with every other view of these devices
	for _, volume := range asked {
		if _, named := m.devices.names[volume]; named {
			continue
		}
		i, _, err := r.find(ctx, m.devices, volume)
		if i < 0 && err == nil {
			continue
		}
		if shared {
			view.Disks, shared = slices.Clone(view.Disks), false
		}
		if err != nil {
			view.Disks = append(view.Disks, volumes.Disk{Key: volume, Err: err})
		} else {
			view.Disks[i].Aliases = append(slices.Clip(view.Disks[i].Aliases), volume)
		}
	}
	return view
}

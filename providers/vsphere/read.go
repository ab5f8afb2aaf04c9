package vsphere

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// maxRelocations bounds how often one call looks again for a node that is not
// where it was found. A VM that was registered again takes one more look.
const maxRelocations = 2

var errVMMoved = driverkit.Errorf(backoff.Transient, "the VM is not where vCenter's search says it is")

// Describe implements [volumes.Driver].
func (d *Driver) Describe(ctx context.Context, gate *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	sent := time.Now()
	views := make([]volumes.NodeView, len(queries))
	places := make([]*place, len(queries))
	pending := make([]int, len(queries))
	for i, query := range queries {
		places[i], pending[i] = d.nodes.find(query.Node), i
	}
	for round := 0; round <= maxRelocations && len(pending) > 0; round++ {
		var unplaced []volumes.NodeKey
		for _, i := range pending {
			if places[i] == nil {
				unplaced = append(unplaced, queries[i].Node)
			}
		}
		found := d.lookupAmong(ctx, gate, unplaced, len(queries))
		for _, i := range pending {
			node := queries[i].Node
			if places[i] = cmp.Or(places[i], found[node].Value); places[i] == nil {
				views[i] = absent(node, found[node].Err, sent)
			}
		}
		pending = slices.DeleteFunc(pending, func(i int) bool { return places[i] == nil })

		moved := make([][]int, len(d.vcenters))
		d.eachVCenter(ctx, gate, func(n int, c conn) {
			here := slices.DeleteFunc(slices.Clone(pending), func(i int) bool { return places[i].vcenter != c.vcenter })
			moved[n] = c.describe(ctx, here, queries, places, views)
		})
		pending = slices.Concat(moved...)
		for _, i := range pending {
			d.nodes.forget(queries[i].Node, places[i])
			places[i], views[i] = nil, absent(queries[i].Node, errVMMoved, sent)
		}
	}
	return views, nil
}

// lookupAmong looks up some of the nodes that were asked about, without letting a
// silent vCenter hold up the rest. A node that is not found has no shard, so the
// next call gives it all the time it needs.
func (d *Driver) lookupAmong(ctx context.Context, gate *volumes.Gate, keys []volumes.NodeKey, asked int) lookups {
	if len(keys) == 0 {
		return nil
	}
	if len(d.vcenters) > 1 && len(keys) < asked {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, slowVCenterWait)
		defer cancel()
	}
	return d.lookup(ctx, gate, keys)
}

// absent is the view of a node that a lookup did not find.
func absent(key volumes.NodeKey, err error, sent time.Time) volumes.NodeView {
	if err != nil {
		return volumes.NodeView{Key: key, Err: err}
	}
	return volumes.NodeView{Key: key, State: volumes.NodeGone, ReadAt: sent}
}

// describe fills in the views at those indexes, and returns the indexes of the
// nodes that are no longer at their places.
func (c conn) describe(ctx context.Context, indexes []int, queries []volumes.NodeQuery, places []*place, views []volumes.NodeView) (moved []int) {
	vms := make([]ref, len(indexes))
	for j, i := range indexes {
		vms[j] = places[i].vm
	}
	sent := time.Now()
	machines, err := c.readMachines(ctx, vms)
	paths := c.newResolver()
	var noted ref
	for _, i := range indexes {
		at, query := places[i], queries[i]
		switch m, answered := machines[at.vm]; {
		case !answered && err != nil: // A read that broke off says nothing of the VMs that it lacks.
			views[i] = volumes.NodeView{Key: at.key, Err: err}
		case m == nil || !m.is(at.key): // Only a new lookup can tell deleted from registered again.
			moved = append(moved, i)
			continue
		default:
			if views[i] = paths.view(ctx, at.key, m, query.Volumes, sent); views[i].Err == nil && len(query.CheckDeleteWithNode) > 0 {
				paths.readKeepFlags(ctx, &views[i], m.devices, query.CheckDeleteWithNode)
			}
			if m.parent != noted || noted == (ref{}) {
				noted = m.parent
				c.noteNode(m)
			}
		}
		if query.Node != at.key {
			views[i].Aliases = []volumes.NodeKey{query.Node}
		}
		query.Answer(views[i])
	}
	return moved
}

// readMachines reads VMs, through the collector where it can. One that is nil is no
// longer there, and so is one that is left out, unless there is an error.
func (c conn) readMachines(ctx context.Context, vms []ref) (map[ref]*machine, error) {
	if len(vms) == 0 {
		return nil, nil
	}
	machines, err := c.watched(ctx, vms)
	if err != nil {
		return nil, err
	}
	var rest []ref
	for _, vm := range vms {
		if _, answered := machines[vm]; !answered {
			rest = append(rest, vm)
		}
	}
	more, err := c.readDirectly(ctx, rest)
	maps.Copy(machines, more)
	c.markStarting(ctx, machines)
	if err == nil {
		_ = c.cleanUp(ctx) // What is left is tried again later.
	}
	return machines, err
}

// readDirectly reads VMs directly, and brings memory up to date with the answer.
func (c conn) readDirectly(ctx context.Context, vms []ref) (map[ref]*machine, error) {
	sentAt := c.clock.Add(1)
	contents, err := c.retrieveMachines(ctx, objectSpecs(vms), machineProperties())
	machines := make(map[ref]*machine, len(contents))
	for _, content := range contents {
		machines[content.Obj] = c.memory.put(newMachine(content), sentAt)
	}
	for _, vm := range vms {
		leftOutOfWholeRead := err == nil && machines[vm] == nil
		if leftOutOfWholeRead {
			c.memory.forget(vm, c.clock.Add(1))
		}
	}
	return machines, err
}

// markStarting finds the VMs that are off and may not stay so: a VM shows as off until
// its power-on task ends, or vSphere HA has restarted it.
// The API reference does not promise a collector any update of
// recentTask, so this takes a call whenever a VM is off. If that fails, they all count.
func (c conn) markStarting(ctx context.Context, machines map[ref]*machine) {
	var objects []types.ObjectSpec
	for vm, m := range machines {
		if m != nil && m.err() == nil && m.state() == volumes.NodeStopped {
			objects = append(objects, withTasks(vm))
		}
	}
	// The power state is read again, since a task that is over may have just ended.
	contents, err := c.retrieveMachines(ctx, objects, types.PropertySpec{Type: vmType, PathSet: []string{propPower, propTasks}}, taskActivity)
	byRef := contentsByRef(contents)
	for _, object := range objects {
		vm := byRef[object.Obj]
		// A failover would taint a VM that reads as stopped, so any doubt counts as starting.
		stillOff := err == nil && len(vm.MissingSet) == 0 && powerOf(vm) == types.VirtualMachinePowerStatePoweredOff
		starts := slices.ContainsFunc(references(vm, propTasks), func(task ref) bool { return mayLeaveStopped(byRef[task]) })
		machines[object.Obj] = machines[object.Obj].withStarting(starts || !stillOff || property[bool](vm, propFailover))
	}
}

func powerOf(content types.ObjectContent) types.VirtualMachinePowerState {
	return enum[types.VirtualMachinePowerState](property[types.AnyType](content, propPower))
}

// view shows a VM, with each of the asked volumes under the key it was asked by.
func (r *resolver) view(ctx context.Context, key volumes.NodeKey, m *machine, asked []volumes.VolumeKey, sent time.Time) volumes.NodeView {
	v := newViewer(key, m, sent)
	if v.view.Err != nil {
		return v.view
	}
	r.learnStems(ctx, m.devices, asked)
	for _, volume := range asked {
		i, _, err := r.locate(ctx, m.devices, volume)
		v.add(volume, i, err)
	}
	return v.view
}

// viewer builds a view. Its disks are shared with every other view of the same
// devices, until one has to differ.
type viewer struct {
	view    volumes.NodeView
	devices *devices
	copied  bool
}

func newViewer(key volumes.NodeKey, m *machine, sent time.Time) viewer {
	view := volumes.NodeView{Key: key, Instance: volumes.Instance{ID: volumes.NodeID(key), Name: m.name}, ReadAt: sent}
	if view.Err = m.err(); view.Err == nil {
		view.State, view.Disks = m.state(), m.devices.listed
	}
	return viewer{view: view, devices: m.devices}
}

// add shows what the search for a volume found: the disk at index i, an error, or neither.
func (v *viewer) add(volume volumes.VolumeKey, i int, err error) {
	_, named := v.devices.names[volume]
	// A volume that is left out of the view is detached, so a search that failed adds its error.
	detached := i < 0 && err == nil
	if named || detached {
		return
	}
	if !v.copied {
		v.view.Disks, v.copied = slices.Clone(v.view.Disks), true
	}
	if err != nil {
		v.view.Disks = append(v.view.Disks, volumes.Disk{Key: volume, Err: err})
	} else {
		v.view.Disks[i].Aliases = append(slices.Clip(v.view.Disks[i].Aliases), volume)
	}
}

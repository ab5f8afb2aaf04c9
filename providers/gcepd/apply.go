package gcepd

import (
	"context"
	"slices"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

// applier is one call of Apply.
type applier struct {
	*Driver
	gate   *volumes.Gate
	node   nodeRef
	ledger *nodeLedger
	// waited means that the batch began by waiting for others' operations.
	waited bool
}

// maxRechecks bounds the further searches for pending operations, so that another
// writer who keeps a node busy cannot starve a batch.
const maxRechecks = 3

// group is changes that are judged by the same reads, once some operations end.
type group struct {
	changes []*volumes.Change
	after   []string
}

// Apply makes a batch of changes to one VM, in parallel.
//
// It looks for the VM's pending operations before it reads the VM. In the other
// order, one could finish between the two and overturn the read unseen.
func (d *Driver) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	node, changes := splitNode(batch.Node()), batch.Open()
	if len(changes) == 0 {
		return nil
	}
	// A resumed change may need nothing but a read.
	if !slices.ContainsFunc(changes, func(c *volumes.Change) bool { return c.Resumed }) {
		if err := gate.Cooldown(writeCall(node, changes[0].Action).Call); err != nil {
			return err
		}
	}
	a := &applier{Driver: d, gate: gate, node: node, ledger: d.ledger.open(node)}
	defer d.ledger.close(node)

	pending, err := d.pending.read(ctx, d.api, gate, node)
	if err != nil {
		return err
	}
	unknown, others := a.ledger.recognise(pending)
	a.ledger.queue.share(others)
	a.waited = len(unknown) > 0
	if err := a.waitOut(ctx, changes, unknown); err != nil {
		return err
	}

	// A change that has to wait for an earlier operation holds up no other.
	groups := []group{{}}
	for _, change := range batch.Open() {
		switch after, err := a.ledger.inTheWay(node, change.Intent); {
		case err != nil:
			change.Fail(err)
		case len(after) > 0:
			groups = append(groups, group{[]*volumes.Change{change}, after})
		default:
			groups[0].changes = append(groups[0].changes, change)
		}
	}
	for _, result := range batching.Chunks(ctx, groups, 1, 0, func(ctx context.Context, g []group) (struct{}, error) {
		return struct{}{}, a.settle(ctx, g[0])
	}) {
		if result.Err != nil {
			fail(ctx, result.Items[0].changes, result.Err)
		}
	}
	return ctx.Err()
}

// fail closes changes with err, unless the batch itself has ended: the client
// knows best what to say of those.
func fail(ctx context.Context, changes []*volumes.Change, err error) {
	if ctx.Err() != nil {
		return
	}
	for _, change := range changes {
		change.Fail(err)
	}
}

// settle takes a group to its end. It returns an error only if it sent nothing.
func (a *applier) settle(ctx context.Context, g group) error {
	if len(g.changes) == 0 {
		return nil
	}
	if err := a.waitOut(ctx, g.changes, g.after); err != nil {
		return err
	}
	mark := a.ledger.queue.mark()
	view, instanceID, err := a.readAtRest(ctx, g)
	if err != nil {
		return err
	}
	var open []*volumes.Change
	for _, change := range g.changes {
		if !change.Observe(view) {
			open = append(open, change)
		} else if shows(&view, change.Intent) {
			a.ledger.fulfilled(a.node, change.Intent)
		}
	}
	a.perform(ctx, a.plan(ctx, &view, instanceID, open), mark)
	return nil
}

// readAtRest reads the node before any write. A read may show the effect of an
// operation that began after the search for pending ones and has not ended. That
// is likely enough after a wait or a lost request, so before such a read is let
// close a change, the search and the read are repeated.
func (a *applier) readAtRest(ctx context.Context, g group) (volumes.NodeView, uint64, error) {
	doubt := a.waited || len(g.after) > 0 ||
		slices.ContainsFunc(g.changes, func(c *volumes.Change) bool { return a.ledger.hasLost(a.node, c.Volume) })
	for rechecks := 0; ; rechecks++ {
		view, instanceID, err := a.read(ctx, a.gate.Read, g.changes)
		if err != nil || !doubt || rechecks == maxRechecks ||
			!slices.ContainsFunc(g.changes, func(c *volumes.Change) bool { return shows(&view, c.Intent) }) {
			return view, instanceID, err
		}
		pending, err := a.pending.read(ctx, a.api, a.gate, a.node)
		if err != nil {
			return view, instanceID, err
		}
		operations, _ := a.ledger.recognise(pending)
		for _, change := range g.changes {
			own, err := a.ledger.inTheWay(a.node, change.Intent)
			if err != nil {
				change.Fail(err)
			}
			operations = append(operations, own...)
		}
		if err := a.waitOut(ctx, g.changes, operations); err != nil {
			return view, instanceID, err
		}
		doubt = len(operations) > 0
	}
}

// shows reports whether the view has the volume on or off the node as wanted.
func shows(view *volumes.NodeView, intent volumes.Intent) bool {
	disk := findDisk(view, intent.Volume)
	if intent.Action == volumes.ActionDetach {
		return disk == nil
	}
	return disk != nil && disk.Err == nil
}

// read gets the node, and the ID of its incarnation.
func (a *applier) read(ctx context.Context, read readFunc, changes []*volumes.Change) (volumes.NodeView, uint64, error) {
	vm, err := a.api.getInstance(ctx, read, a.node)
	if err != nil {
		return volumes.NodeView{}, 0, err
	}
	keys := make([]volumes.VolumeKey, len(changes))
	for i, change := range changes {
		keys[i] = change.Volume
	}
	view := a.viewOf(a.node, vm)
	a.resolve(ctx, read, &view, keys)
	return view, vm.GetId(), view.Err
}

// plan turns changes into writes, and fails those that cannot be made. Changes
// that spell one disk in two ways share a write.
func (a *applier) plan(ctx context.Context, view *volumes.NodeView, instanceID uint64, changes []*volumes.Change) []*write {
	attaches := slices.DeleteFunc(slices.Clone(changes), func(c *volumes.Change) bool { return c.Action != volumes.ActionAttach })
	sources := a.findSources(ctx, attaches)

	var writes []*write
	for _, change := range changes {
		m := mutation{action: change.Action, instanceID: instanceID}
		var deviceTaken bool
		if change.Action == volumes.ActionDetach {
			// A detach names only the device, so a guess could hit another disk.
			disk := findDisk(view, change.Volume)
			m.disk, m.device = splitDisk(disk.Key), disk.Attachment.Device
		} else {
			source := sources[change]
			if source.err != nil {
				fail(ctx, []*volumes.Change{change}, source.err)
				continue
			}
			m.disk, m.device, m.readOnly, m.force = source.ref, source.ref.deviceName(), change.ReadOnly, change.Force
			deviceTaken = slices.ContainsFunc(view.Disks, func(disk volumes.Disk) bool {
				return disk.Attachment.Device == m.device && disk.Key != m.disk.key()
			})
		}
		if i := slices.IndexFunc(writes, func(w *write) bool { return w.mutation == m }); i >= 0 {
			writes[i].changes = append(writes[i].changes, change)
		} else {
			writes = append(writes, &write{mutation: m, changes: []*volumes.Change{change}, deviceTaken: deviceTaken})
		}
	}
	return writes
}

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

// renewHoldersAfter is well within forgetAfter, so memory never forgets a VM that the
// collector would not name again.
const renewHoldersAfter = forgetAfter / 2

// A VM that goes missing during a check may have been registered again, with its disks, under
// a reference that the check did not list. So the groups are then listed again, and
// errInventoryChanging is for when that keeps happening.
var errInventoryChanging = driverkit.Errorf(backoff.Transient, "VMs kept leaving the inventory during the search for the volume's holders")

// holderIndex keeps memory up to date for the VMs that could hold a volume.
// vSphere's own lock is not enough: a VM that is off takes none and meets none, and
// a lock that does refuse an attach does not name its holder.
//
// A collector reports which VMs' change versions have moved, so that a check costs
// the same among any number of VMs.
type holderIndex struct {
	lock chan struct{} // guards the rest

	collector collector
	since     time.Time
	// groups are datastores and folders, which stand for their VMs, and VMs that
	// are in no folder. One is true once the server has named it.
	groups map[ref]bool
	// changed has the versions of the VMs to read, empty if they show no configuration.
	changed map[ref]string
	// asOf is when, on the vCenter's clock, the last refresh that succeeded began.
	asOf uint64
}

var groupProperties = []types.PropertySpec{
	{Type: vmType, PathSet: []string{propVersion}},
	{Type: "Datastore", PathSet: []string{propName}},
	{Type: "Folder", PathSet: []string{propName}},
}

func groupSpecs(groups []ref) []types.ObjectSpec {
	specs := objectSpecs(groups)
	for i, group := range groups {
		if members, ok := map[string]string{"Datastore": "vm", "Folder": "childEntity"}[group.Type]; ok {
			specs[i].SelectSet = []types.BaseSelectionSpec{traverse(group.Type, members)}
		}
	}
	return specs
}

// refreshHolders makes memory as new as this call for the VMs of the groups. A
// refresh that another caller began in the meantime serves as well.
func (c conn) refreshHolders(ctx context.Context, groups []ref) error {
	x, asked := &c.holders, c.clock.Add(1)
	release, err := acquire(ctx, x.lock)
	if err != nil {
		return err
	}
	defer release()
	beganAfterCall := x.asOf > asked
	if beganAfterCall && x.covers(groups) {
		return nil
	}
	// Starting over drops the groups that are out of use, and renews memory.
	if time.Since(x.since) > renewHoldersAfter {
		c.drop(&x.collector)
		x.since, x.groups, x.changed = time.Now(), map[ref]bool{}, map[ref]string{}
	}
	began := c.clock.Add(1)
	x.asOf = 0
	for range maxRelocations + 1 {
		foundAll, err := c.readChanged(ctx, groups)
		if err != nil {
			return err
		}
		if foundAll {
			x.asOf = began
			return nil
		}
	}
	return errInventoryChanging
}

// readChanged lists the groups and reads the VMs that have changed. It reports whether
// they were all still there.
func (c conn) readChanged(ctx context.Context, groups []ref) (foundAll bool, err error) {
	x := &c.holders
	synced, err := c.syncCollector(ctx, &x.collector, func() error { return c.syncGroups(ctx, groups) })
	if err == nil && !synced {
		err = c.readGroups(ctx, groups)
	}
	if err != nil {
		return false, err
	}
	// A VM that shows no configuration still holds what it last did.
	maps.DeleteFunc(x.changed, func(vm ref, version string) bool {
		last := c.memory.get(vm)
		if last == nil {
			return false
		}
		return version == "" || version == last.version
	})
	changed := slices.Collect(maps.Keys(x.changed))
	machines, err := c.readDirectly(ctx, changed)
	if err != nil {
		return false, err
	}
	x.changed = map[ref]string{}
	return !slices.ContainsFunc(changed, func(vm ref) bool { return machines[vm] == nil }), nil
}

func (c conn) syncGroups(ctx context.Context, groups []ref) error {
	x := &c.holders
	if !x.collector.exists() {
		clear(x.groups)
	}
	added := slices.DeleteFunc(slices.Clone(groups), func(group ref) bool {
		_, known := x.groups[group]
		return known
	})
	deleted, err := c.addFilter(ctx, &x.collector, groupSpecs(added), groupProperties...)
	if err != nil {
		return err
	}
	for _, group := range added {
		x.groups[group] = slices.Contains(deleted, group)
	}
	err = c.applyUpdates(ctx, &x.collector, x.apply)
	if err == nil && !x.covers(groups) {
		return errUntrustedCollector
	}
	return err
}

// covers reports whether the server has named every group. Silence about one would
// otherwise pass for a group in which no VM holds anything.
func (x *holderIndex) covers(groups []ref) bool {
	return !slices.ContainsFunc(groups, func(group ref) bool { return !x.groups[group] })
}

func (x *holderIndex) apply(update types.PropertyFilterUpdate) bool {
	named := func(object ref) {
		if _, isGroup := x.groups[object]; isGroup {
			x.groups[object] = true
		}
	}
	for _, missing := range update.MissingSet {
		named(missing.Obj)
	}
	for _, change := range update.ObjectSet {
		named(change.Obj)
		if change.Obj.Type != vmType || change.Kind == types.ObjectUpdateKindLeave {
			continue
		}
		if slices.ContainsFunc(change.ChangeSet, func(p types.PropertyChange) bool { return p.Name != propVersion }) {
			return false
		}
		x.changed[change.Obj], _ = changedValue(change, propVersion).(string)
	}
	return true
}

// readGroups stands in for the collector, at a cost that grows with the groups.
func (c conn) readGroups(ctx context.Context, groups []ref) error {
	x := &c.holders
	contents, err := c.retrieve(ctx, groupSpecs(groups), groupProperties...)
	if err == nil && len(contents) == 0 {
		err = classify("reading the VMs that may hold the volume", errEmptyReply)
	}
	clear(x.groups)
	for _, group := range groups {
		x.groups[group] = true
	}
	for _, content := range contents {
		if content.Obj.Type == vmType {
			x.changed[content.Obj] = property[string](content, propVersion)
		}
	}
	return err
}

// noteNode adds a node's folder to those whose VMs may hold a First Class Disk.
func (vc *vcenter) noteNode(m *machine) {
	vc.nodeGroups.Put(cmp.Or(m.parent, m.ref), true, forgetAfter)
}

// groupsFor returns the paths' datastores and, since an ID tells no datastore, the
// folders of the nodes. It also returns all datastores, if there is a path.
func (r *resolver) groupsFor(ctx context.Context, attaches []volumes.Intent) (groups []ref, all []datastore, err error) {
	wanted := map[ref]bool{}
	needsFolders := false
	for _, attach := range attaches {
		var named []datastore
		if isPath(attach.Volume) {
			if named, all, err = r.datastoresNamed(ctx, splitPath(attach.Volume).datastore); err != nil {
				return nil, nil, err
			}
		}
		for _, ds := range named {
			wanted[ds.ref] = true
		}
		needsFolders = needsFolders || len(named) == 0
	}
	if needsFolders {
		maps.Copy(wanted, r.nodeGroups.Snapshot())
	}
	return slices.Collect(maps.Keys(wanted)), all, nil
}

// checkHolders returns, for each attach to target, nil or the error that names the
// other VMs in its way.
func (r *resolver) checkHolders(ctx context.Context, target *machine, attaches []volumes.Intent) ([]error, error) {
	r.noteNode(target)
	for range maxRelocations + 1 {
		began := r.clock.Add(1)
		all, err := r.learnHolders(ctx, attaches)
		if err != nil {
			return nil, err
		}
		refusals, err := r.knownHolders(ctx, target, attaches, all)
		lostHolder := func(attach volumes.Intent) bool { return r.memory.lostHolder(attach.Volume, began) }
		if err != nil || !slices.ContainsFunc(attaches, lostHolder) {
			return refusals, err
		}
	}
	return nil, errInventoryChanging
}

// learnHolders brings memory up to date for the VMs that could hold the volumes, and
// returns all datastores if there is a path.
func (r *resolver) learnHolders(ctx context.Context, attaches []volumes.Intent) ([]datastore, error) {
	groups, all, err := r.groupsFor(ctx, attaches)
	if err != nil {
		return nil, err
	}
	return all, r.refreshHolders(ctx, groups)
}

// knownHolders is checkHolders after learnHolders.
func (r *resolver) knownHolders(ctx context.Context, target *machine, attaches []volumes.Intent, all []datastore) ([]error, error) {
	refusals := make([]error, len(attaches))
	// Memory may have a VM that is in no group, so any holder that it names is read again.
	for reread := false; ; reread = true {
		suspects := map[ref]bool{}
		for i, attach := range attaches {
			refusals[i] = nil
			var holders []volumes.NodeID
			for _, other := range r.memory.mayHold(attach.Volume) {
				if other.ref == target.ref {
					continue
				}
				if held, err := r.conflicts(ctx, other, target, attach, all); err != nil {
					suspects[other.ref], refusals[i] = true, err
				} else if held {
					suspects[other.ref], holders = true, append(holders, volumes.NodeID(cmp.Or(other.uuid, other.name)))
				}
			}
			if len(holders) > 0 {
				slices.Sort(holders)
				refusals[i] = &volumes.HeldError{Holders: holders}
			}
		}
		if reread || len(suspects) == 0 {
			return refusals, nil
		}
		if _, err := r.readDirectly(ctx, slices.Collect(maps.Keys(suspects))); err != nil {
			return nil, err
		}
	}
}

func (r *resolver) conflicts(ctx context.Context, other, target *machine, attach volumes.Intent, all []datastore) (bool, error) {
	i, name, err := r.find(ctx, other.devices, attach.Volume)
	if i < 0 {
		return false, err
	}
	theirs := &other.devices.disks[i]
	// A former path no longer names the disk to anyone but its VM.
	now := func(f file) bool { return f.key == name && target.reaches(f, all) }
	same := theirs.id == name || slices.ContainsFunc(theirs.files, now)
	return same && theirs.excludes(attach), nil
}

// excludes is false only if both attachments are multi-writer.
func (d *disk) excludes(attach volumes.Intent) bool { return !attach.Shared || !d.multiWriter }

// checkOtherVCenters looks for a holder among the VMs that the driver has read on its other
// vCenters, which may mount the same datastore. Only a VM that had a disk of that name
// costs a call, so their outages do not touch other volumes.
func (a *attempt) checkOtherVCenters(ctx context.Context, attach volumes.Intent) error {
	for _, vc := range a.driver.vcenters {
		if vc == a.vcenter {
			continue
		}
		there := conn{vcenter: vc, gate: a.gate}.newResolver()
		for _, other := range vc.memory.mayHold(attach.Volume) {
			held, err := a.isHeldThere(ctx, there, other, attach)
			if held { // Memory may be old.
				var now *machine
				if now, err = there.readAgain(ctx, other); err == nil {
					held, err = a.isHeldThere(ctx, there, now, attach)
				}
			}
			if err != nil {
				return vc.named(err)
			}
			if held {
				return &volumes.HeldError{Holders: []volumes.NodeID{volumes.NodeID(cmp.Or(other.uuid, other.name))}}
			}
		}
	}
	return nil
}

// readAgain returns a remembered VM as it is now, even if it has been registered again, or nil.
func (c conn) readAgain(ctx context.Context, last *machine) (*machine, error) {
	vm := last.ref
	for range maxRelocations + 1 {
		machines, err := c.readDirectly(ctx, []ref{vm})
		if err != nil || machines[vm] != nil {
			// A VM that shows no configuration still holds what it last did.
			return cmp.Or(c.memory.get(vm), last), err
		}
		found, err := c.searchIndex(ctx, last.uuid, false)
		if err != nil || len(found) == 0 {
			return nil, err
		}
		vm = found[0].vm
	}
	return nil, errInventoryChanging
}

func (a *attempt) isHeldThere(ctx context.Context, there *resolver, other *machine, attach volumes.Intent) (bool, error) {
	if other == nil {
		return false, nil
	}
	i, _, err := there.find(ctx, other.devices, attach.Volume)
	if i < 0 || !other.devices.disks[i].excludes(attach) {
		return false, err
	}
	if !isPath(attach.Volume) {
		return true, nil
	}
	theirs, known, err := there.datastoreOf(ctx, &other.devices.disks[i])
	if !known {
		return false, err
	}
	ours, err := a.paths.datastoresFor(ctx, a.vm.devices, splitPath(attach.Volume).datastore)
	return slices.ContainsFunc(ours, func(ds datastore) bool { return ds.url == theirs.url }), err
}

// reaches reports whether f's path may mean the same file to this VM. A
// datastore's name is unique only within its datacenter.
func (m *machine) reaches(f file, all []datastore) bool {
	theirs, known := datastoreAt(all, f.datastore)
	home, homeKnown := datastoreAt(all, m.devices.datastore())
	// A datastore that this user cannot see may be the same one, so its VM counts as a holder.
	cannotTell := !known || !homeKnown
	return cannotTell || slices.ContainsFunc(all, func(ds datastore) bool {
		return ds.datacenter == home.datacenter && ds.name == f.path.datastore && ds.url == theirs.url
	})
}

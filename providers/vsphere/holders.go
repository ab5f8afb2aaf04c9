package vsphere

import (
	"cmp"
	"context"
	"slices"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/volumes"
)

// census is the other VMs that could hold a batch's volumes. vSphere's own lock
// is not enough: a VM that is off takes none and meets none, and a lock that does
// refuse an attach does not name its holder.
type census struct {
	vms []ref
	// changed are those that must be read, because memory does not have them as
	// they are now.
	changed    []ref
	datastores []datastore
}

// takeCensus finds the known nodes, the VMs that use the paths' datastores and,
// since an ID tells no datastore, the VMs in the target's folder. It reads only
// their change versions.
func (a *applier) takeCensus(ctx context.Context, attaches []*volumes.Change) (census, error) {
	var names []string
	objects := objectSpecs(slices.DeleteFunc(a.driver.nodes.on(a.vcenter), func(vm ref) bool { return vm == a.at.vm }))
	// The target is always read, so that an ended session shows.
	target := types.ObjectSpec{Obj: a.at.vm}
	for _, c := range attaches {
		if !isPath(c.Volume) {
			target.SelectSet = []types.BaseSelectionSpec{traverse(vmType, "parent", traverse("Folder", "childEntity"))}
		} else if name := splitPath(c.Volume).datastore; !slices.Contains(names, name) {
			names = append(names, name)
		}
	}

	var result census
	if len(names) > 0 {
		var err error
		result.datastores, err = a.newResolver().datastores(ctx, func(all []datastore) bool {
			return !slices.ContainsFunc(names, func(name string) bool {
				return !slices.ContainsFunc(all, func(ds datastore) bool { return ds.name == name })
			})
		})
		if err != nil {
			return census{}, err
		}
	}
	for _, ds := range result.datastores {
		if slices.Contains(names, ds.name) {
			objects = append(objects, types.ObjectSpec{Obj: ds.ref, Skip: new(true), SelectSet: []types.BaseSelectionSpec{traverse("Datastore", "vm")}})
		}
	}

	contents, err := a.retrieve(ctx, append(objects, target), types.PropertySpec{Type: vmType, PathSet: []string{propVersion}})
	if err != nil {
		return census{}, err
	}
	for _, content := range contents {
		if content.Obj == a.at.vm {
			continue
		}
		result.vms = append(result.vms, content.Obj)
		// A VM that shows no configuration still holds what it last did.
		version := property[string](content, propVersion)
		if last := a.memory.recall(content.Obj); last == nil || version != "" && version != last.version {
			result.changed = append(result.changed, content.Obj)
		}
	}
	return result, nil
}

// refuseHeld fails the attaches of volumes that other VMs hold.
func (a *applier) refuseHeld(ctx context.Context, others census, attaches []*volumes.Change) {
	var rivals []*machine
	for _, vm := range others.vms {
		if m := a.memory.recall(vm); m != nil {
			rivals = append(rivals, m)
		}
	}
	for _, c := range attaches {
		holders, err := a.holdersOf(ctx, c, rivals, others.datastores)
		if err != nil {
			c.Fail(err)
		} else if len(holders) > 0 {
			slices.Sort(holders)
			c.Fail(&volumes.HeldError{Holders: holders})
		}
	}
}

func (a *applier) holdersOf(ctx context.Context, c *volumes.Change, rivals []*machine, all []datastore) ([]volumes.NodeID, error) {
	var holders []volumes.NodeID
	for _, rival := range rivals {
		i, name, err := a.paths.find(ctx, rival.devices, c.Volume)
		if err != nil {
			return nil, err
		}
		if i < 0 {
			continue
		}
		held := &rival.devices.disks[i]
		// A former path no longer names the disk to anyone but its VM.
		now := func(f file) bool { return f.key == name && a.vm.reaches(f, all) }
		if (held.id == name || slices.ContainsFunc(held.files, now)) && (!c.Shared || !held.multiWriter) {
			holders = append(holders, volumes.NodeID(cmp.Or(rival.uuid, rival.name)))
		}
	}
	return holders, nil
}

// reaches reports whether f's path may mean the same file to this VM. A
// datastore's name is unique only within its datacenter.
func (m *machine) reaches(f file, all []datastore) bool {
	byRef := func(r ref) int { return slices.IndexFunc(all, func(ds datastore) bool { return ds.ref == r }) }
	theirs := byRef(f.datastore)
	if theirs < 0 || len(m.devices.disks) == 0 || len(m.devices.disks[0].files) == 0 {
		return true
	}
	home := byRef(m.devices.disks[0].files[0].datastore)
	return home < 0 || slices.ContainsFunc(all, func(ds datastore) bool {
		return ds.datacenter == all[home].datacenter && ds.name == f.path.datastore && ds.url == all[theirs].url
	})
}

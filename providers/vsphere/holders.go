package vsphere

import (
	"cmp"
	"context"
	"slices"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

// census is the other VMs that could hold a batch's volumes. vSphere's own lock
// is not enough: a VM that is off takes none and meets none, and a lock that does
// refuse an attach does not name its holder.
type census struct {
	vms []ref
	// versions are empty for VMs that show no configuration.
	versions   map[ref]string
	datastores []datastore
}

// changed returns the VMs that must be read, because memory does not have them
// as they are now. One that shows no configuration still holds what it last did.
func (others census) changed(mem *memory) []ref {
	return slices.DeleteFunc(slices.Clone(others.vms), func(vm ref) bool {
		last, version := mem.recall(vm), others.versions[vm]
		return last != nil && (version == "" || version == last.version)
	})
}

// versionsRequest is one batch's part of a read of change versions.
type versionsRequest struct {
	gate    *volumes.Gate
	objects []types.ObjectSpec
}

type versionsReader = batching.Coalescer[*versionsRequest, []types.ObjectContent]

// readVersions gives concurrent batches, which mostly ask about the same VMs, one
// answer for all their objects.
func (vc *vcenter) readVersions(ctx context.Context, requests []*versionsRequest) (map[*versionsRequest]batching.Result[[]types.ObjectContent], error) {
	var objects []types.ObjectSpec
	index := map[ref]int{}
	for _, request := range requests {
		for _, object := range request.objects {
			if i, seen := index[object.Obj]; !seen {
				index[object.Obj], objects = len(objects), append(objects, object)
			} else if object.SelectSet != nil {
				objects[i] = object
			}
		}
	}
	contents, err := conn{vcenter: vc, gate: requests[0].gate}.retrieve(ctx, objects, versionProperty)
	results := make(map[*versionsRequest]batching.Result[[]types.ObjectContent], len(requests))
	for _, request := range requests {
		results[request] = batching.Result[[]types.ObjectContent]{Value: contents}
	}
	return results, err
}

var versionProperty = types.PropertySpec{Type: vmType, PathSet: []string{propVersion}}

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
	var err error
	if len(names) > 0 {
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

	var contents []types.ObjectContent
	if objects = append(objects, target); a.following {
		contents, err = a.retrieve(ctx, objects, versionProperty)
	} else {
		contents, err = a.versions.Do(ctx, &versionsRequest{a.gate, objects})
	}
	if err != nil {
		return census{}, err
	}
	result.versions = make(map[ref]string, len(contents))
	for _, content := range contents {
		if content.Obj != a.at.vm {
			result.vms, result.versions[content.Obj] = append(result.vms, content.Obj), property[string](content, propVersion)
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

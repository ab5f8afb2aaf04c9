package inspect

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"github.com/vmware/govmomi/property"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/volumes"
)

// The kinds of object that privileges are asked about.
const (
	onVMs        = "VirtualMachine"
	onDatastores = "Datastore"
	onHosts      = "HostSystem"
	onRoot       = "Folder"
)

var vspherePrivileges = []struct {
	name, on, purpose string
	optional          bool
}{
	{"System.Read", onVMs, "verify and list", false},
	{"System.Read", onDatastores, "resolve paths", false},
	{"System.Read", onHosts, "check that a move's destination mounts the datastore", true},
	{"VirtualMachine.Config.AddExistingDisk", onVMs, "attach", false},
	{"VirtualMachine.Config.AddRemoveDevice", onVMs, "attach a First Class Disk, or add a controller", false},
	{"VirtualMachine.Config.RemoveDisk", onVMs, "detach", false},
	{"Cryptographer.AddDisk", onVMs, "attach an encrypted disk", true},
	{"Datastore.FileManagement", onDatastores, "attach and detach", false},
	{"Cns.Searchable", onRoot, "publish a file volume", true},
}

func (vsphereInspector) checks() (checks []check) {
	for _, p := range vspherePrivileges {
		checks = append(checks, permission(p.name+" on "+p.on, p.purpose, p.optional))
	}
	const needsFCD = "needs --scratch-node, and a First Class Disk's ID as --scratch-volume"
	return append(checks,
		check{id: "version", title: "vCenter is 6.7 U3 or later", remedy: "Upgrade it. CNS, which attaches First Class Disks, dates from that release."},
		check{id: "inaccessible-vm", row: "An inaccessible VM keeps", title: "An inaccessible VM keeps its UUID in its summary", needs: "needs an inaccessible VM",
			tolerated: true, remedy: "A listing returns an error beside the other nodes, until the VM is repaired or removed." + report},
		check{id: "unreadable-disk", row: "unreadable descriptor", title: "A disk with an unreadable descriptor shows no UUID and no size",
			needs: "needs a sampled VM with such a disk", remedy: "A volume under a snapshot's delta may read as detached." + report},
		check{id: "control-flags", row: "`SetVStorageObjectControlFlags`", title: "keepAfterDeleteVm cannot be set on an attached disk", needs: needsFCD,
			tolerated: true, remedy: copes},
		check{id: "cns-after-reconfigure", row: "that a reconfigure attached", title: "CNS detaches a First Class Disk that a reconfigure attached", needs: needsFCD,
			tolerated: true, remedy: copes},
		check{id: "cns-batch", row: "several attach specs", title: "CNS takes several attach specs from API 9.1", tolerated: true, remedy: copes,
			needs: "needs API 9.1, --scratch-node, and two First Class Disks as --scratch-volume"},
		check{id: "cns-queue", row: "CNS queues a VM", title: "CNS queues a VM's tasks", tolerated: true, remedy: copes,
			needs: "needs --scratch-node, and two First Class Disks as --scratch-volume"},
	)
}

func (vsphereInspector) madeUpNode(volumes.NodeKey) volumes.NodeID {
	return volumes.NodeID(uuid.NewString())
}

// read reads properties of one object.
func read[Object mo.VirtualMachine | mo.Task | mo.SessionManager](ctx context.Context, k *checker, v vsphereInspector, ref types.ManagedObjectReference, properties ...string) (object Object, err error) {
	err = property.DefaultCollector(v.client).RetrieveOne(ctx, ref, properties, &object)
	return object, k.vsphereResult("RetrievePropertiesEx", err)
}

func (v vsphereInspector) readVM(ctx context.Context, k *checker, ref types.ManagedObjectReference) (mo.VirtualMachine, error) {
	vm, err := read[mo.VirtualMachine](ctx, k, v, ref, "config.changeVersion", "config.hardware.device", "runtime.host")
	if err == nil && vm.Config == nil {
		err = errors.New("the VM shows no configuration")
	}
	return vm, err
}

// findVM takes a node as the client has read it, which is by BIOS UUID.
func (v vsphereInspector) findVM(ctx context.Context, k *checker, node volumes.NodeResult) (mo.VirtualMachine, error) {
	if node.Instance.ID == "" {
		return mo.VirtualMachine{}, cmp.Or(node.Err, volumes.ErrNodeNotFound)
	}
	reply, err := methods.FindAllByUuid(ctx, v.client, &types.FindAllByUuid{This: *v.client.ServiceContent.SearchIndex, Uuid: string(node.Instance.ID), VmSearch: true})
	if err := k.vsphereResult("FindAllByUuid", err); err != nil {
		return mo.VirtualMachine{}, err
	}
	if len(reply.Returnval) != 1 {
		return mo.VirtualMachine{}, errors.New("no VM, or more than one, has the BIOS UUID")
	}
	return v.readVM(ctx, k, reply.Returnval[0])
}

func disksOf(vm mo.VirtualMachine) (disks []*types.VirtualDisk) {
	for _, device := range vm.Config.Hardware.Device {
		if disk, ok := device.(*types.VirtualDisk); ok {
			disks = append(disks, disk)
		}
	}
	return disks
}

func backingOf(disk *types.VirtualDisk) types.VirtualDiskFlatVer2BackingInfo {
	backing, _ := disk.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
	return value(backing)
}

func (v vsphereInspector) probeReads(ctx context.Context, k *checker) {
	sessions, err := read[mo.SessionManager](ctx, k, v, *v.client.ServiceContent.SessionManager, "currentSession")
	k.recordCredentials(err)
	objects := map[string][]types.ManagedObjectReference{onRoot: {v.client.ServiceContent.RootFolder}}
	note := func(ref types.ManagedObjectReference) {
		if !slices.Contains(objects[ref.Type], ref) {
			objects[ref.Type] = append(objects[ref.Type], ref)
		}
	}
	for _, node := range k.sample {
		vm, err := v.findVM(ctx, k, k.listed.Nodes[node])
		if !k.answered(err, "unreadable-disk") {
			continue
		}
		note(vm.Self)
		note(value(vm.Runtime.Host))
		for _, disk := range disksOf(vm) {
			backing := backingOf(disk)
			note(value(backing.Datastore))
			if backing.FileName != "" && disk.CapacityInBytes == 0 && disk.CapacityInKB == 0 {
				k.passIf("unreadable-disk", backing.Uuid == "", "a disk with no size has a UUID")
			}
		}
	}
	for _, p := range vspherePrivileges {
		if id := permissionID(p.name + " on " + p.on); k.answered(err, id) && len(objects[p.on]) > 0 {
			v.probePrivilege(ctx, k, id, value(sessions.CurrentSession).Key, p.name, objects[p.on])
		}
	}
	k.passIf("version", v.isAtLeast(6, 7, 3), "its API version is "+v.client.ServiceContent.About.ApiVersion)

	vms, err := retrieve[mo.VirtualMachine](ctx, k.Cloud, v.client, "runtime.connectionState", "summary.config.uuid")
	k.answered(err, "inaccessible-vm")
	for _, vm := range vms {
		if vm.Runtime.ConnectionState == types.VirtualMachineConnectionStateInaccessible {
			k.passIf("inaccessible-vm", vm.Summary.Config.Uuid != "", "one has no UUID")
		}
	}
}

func (v vsphereInspector) probePrivilege(ctx context.Context, k *checker, id, session, privilege string, objects []types.ManagedObjectReference) {
	reply, err := methods.HasPrivilegeOnEntities(ctx, v.client, &types.HasPrivilegeOnEntities{
		This: value(v.client.ServiceContent.AuthorizationManager), Entity: objects, SessionId: session, PrivId: []string{privilege},
	})
	if !k.answered(k.vsphereResult("HasPrivilegeOnEntities", err), id) {
		return
	}
	granted := 0
	for _, entity := range reply.Returnval {
		if len(entity.PrivAvailability) == 1 && entity.PrivAvailability[0].IsGranted {
			granted++
		}
	}
	status := Pass
	if granted < len(objects) {
		status = Fail
	}
	k.record(id, status, nil, "granted on %d of %d", granted, len(objects))
}

// isAtLeast compares the server's API version.
func (v vsphereInspector) isAtLeast(version ...int) bool {
	var own []int
	for part := range strings.SplitSeq(v.client.ServiceContent.About.ApiVersion, ".") {
		number, _ := strconv.Atoi(part) // Anything else counts as old.
		own = append(own, number)
	}
	return slices.Compare(own, version) >= 0
}

// isFault reports whether vSphere itself refused, for another reason than a privilege.
func isFault(err error) bool { return apiErrorOf(err).Status == http.StatusInternalServerError }

package vsphere

import (
	"fmt"
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/volumes"
)

// maxFormerFiles bounds the old paths kept for a disk that moves again and again.
const maxFormerFiles = 8

// devices is a VM's disks and controllers. It is immutable.
type devices struct {
	disks       []disk
	controllers []controller
	taken       []slot

	// names maps every path and ID to its disk. A disk's own file beats another's
	// parent, which beats a former path.
	names map[volumes.VolumeKey]int
	// shared are the parents of several disks, as linked clones have.
	shared map[volumes.VolumeKey]bool
	// listed has an entry for each disk, in order.
	listed []volumes.Disk
}

type disk struct {
	device *types.VirtualDisk
	// files are the file in use and then its parents. A VM snapshot puts a delta
	// in front of the volume's own file.
	files []file
	// former are the files that it had before storage vMotion.
	former      []file
	id          volumes.VolumeKey // of a First Class Disk
	uuid        string            // as the guest sees it
	independent bool
	multiWriter bool
	boot        bool
}

type file struct {
	key       volumes.VolumeKey
	path      diskPath
	datastore ref
}

func newDevices(list []types.BaseVirtualDevice) *devices {
	d := &devices{}
	firstBuses := map[int32]bool{} // controllers of any kind that are on bus 0
	for _, device := range list {
		if device == nil {
			continue // A type that govmomi lacks.
		}
		if base := device.GetVirtualDevice(); base.UnitNumber != nil {
			d.taken = append(d.taken, slot{base.ControllerKey, *base.UnitNumber})
		}
		if c, ok := device.(types.BaseVirtualController); ok && c.GetVirtualController().BusNumber == 0 {
			firstBuses[c.GetVirtualController().Key] = true
		}
		switch device := device.(type) {
		case *types.VirtualDisk:
			d.disks = append(d.disks, newDisk(device))
		case types.BaseVirtualSCSIController:
			d.controllers = append(d.controllers, newController(device))
		}
	}
	slices.SortFunc(d.controllers, func(a, b controller) int { return int(a.bus - b.bus) })
	d.markBoot(firstBuses)
	d.index()
	return d
}

func newDisk(device *types.VirtualDisk) disk {
	d := disk{device: device}
	if device.VDiskId != nil {
		d.id = volumes.VolumeKey(strings.ToLower(device.VDiskId.Id))
	}
	var uuid, mode, sharing string
	switch backing := device.Backing.(type) {
	case *types.VirtualDiskFlatVer2BackingInfo:
		uuid, mode, sharing = backing.Uuid, backing.DiskMode, backing.Sharing
		for b := backing; b != nil; b = b.Parent {
			d.addFile(b)
		}
	case *types.VirtualDiskSeSparseBackingInfo:
		uuid, mode = backing.Uuid, backing.DiskMode
		for b := backing; b != nil; b = b.Parent {
			d.addFile(b)
		}
	case *types.VirtualDiskSparseVer2BackingInfo:
		uuid, mode = backing.Uuid, backing.DiskMode
		for b := backing; b != nil; b = b.Parent {
			d.addFile(b)
		}
	case *types.VirtualDiskRawDiskMappingVer1BackingInfo:
		uuid, mode, sharing = backing.Uuid, backing.DiskMode, backing.Sharing
		for b := backing; b != nil; b = b.Parent {
			d.addFile(b)
		}
	case types.BaseVirtualDeviceFileBackingInfo:
		d.addFile(backing)
	}
	d.uuid = strings.ToLower(separators.Replace(uuid))
	d.independent = strings.HasPrefix(mode, "independent")
	d.multiWriter = sharing == string(types.VirtualDiskSharingSharingMultiWriter)
	return d
}

var separators = strings.NewReplacer("-", "", " ", "")

func (d *disk) addFile(backing types.BaseVirtualDeviceFileBackingInfo) {
	info := backing.GetVirtualDeviceFileBackingInfo()
	key, err := parsePath(info.FileName)
	if err != nil {
		key = volumes.VolumeKey(info.FileName) // Nobody can ask for it, but it is listed.
	}
	f := file{key: key, path: splitPath(key)}
	if info.Datastore != nil {
		f.datastore = *info.Datastore
	}
	d.files = append(d.files, f)
}

// markBoot picks the boot disk, which vSphere does not mark. It is in the first
// slot of a first controller, and does not look like a volume; failing that, it
// meets one of the two conditions.
func (d *devices) markBoot(firstBuses map[int32]bool) {
	var boot *disk
	best := 0
	for i := range d.disks {
		candidate, score := &d.disks[i], 0
		if unit := candidate.device.UnitNumber; unit != nil && *unit == 0 && firstBuses[candidate.device.ControllerKey] {
			score += 2
		}
		if candidate.id == "" && !candidate.independent && !candidate.multiWriter {
			score++
		}
		if score > best || score == best && boot != nil && candidate.device.Key < boot.device.Key {
			boot, best = candidate, score
		}
	}
	if boot != nil {
		boot.boot = true
	}
}

func (d *devices) index() {
	d.names, d.shared = make(map[volumes.VolumeKey]int, len(d.disks)), nil
	for i, disk := range d.disks {
		if disk.id != "" {
			d.names[disk.id] = i
		}
		if len(disk.files) > 0 {
			d.names[disk.files[0].key] = i
		}
	}
	for i, disk := range d.disks {
		for _, parent := range disk.files[min(1, len(disk.files)):] {
			owner, named := d.names[parent.key]
			if !named {
				d.names[parent.key] = i
			} else if other := d.disks[owner].files; owner != i && other[0].key != parent.key {
				if d.shared == nil {
					d.shared = map[volumes.VolumeKey]bool{}
				}
				d.shared[parent.key] = true
			}
		}
	}
	d.listed = make([]volumes.Disk, len(d.disks))
	for i, disk := range d.disks {
		for _, old := range disk.former {
			if _, named := d.names[old.key]; !named {
				d.names[old.key] = i
			}
		}
		d.listed[i] = d.list(i)
	}
}

// list names a disk by its ID, or else by the oldest file that is its alone.
func (d *devices) list(i int) volumes.Disk {
	disk := &d.disks[i]
	listed := volumes.Disk{Key: disk.id, State: volumes.Attached, Boot: disk.boot, Attachment: volumes.Attachment{
		Device:    disk.uuid,
		SizeBytes: max(disk.device.CapacityInBytes, disk.device.CapacityInKB<<10),
		// CNS keeps its volumes when their VM is destroyed.
		DeleteWithNode: disk.id == "",
	}}
	for _, f := range slices.Backward(disk.files) {
		switch {
		case d.names[f.key] != i:
		case listed.Key == "" && !d.shared[f.key]:
			listed.Key = f.key
		default:
			listed.Aliases = append(listed.Aliases, f.key)
		}
	}
	for _, old := range disk.former {
		if d.names[old.key] == i {
			listed.Aliases = append(listed.Aliases, old.key)
		}
	}
	if listed.Key == "" { // A disk with no file, such as a raw device.
		listed.Key = volumes.VolumeKey(fmt.Sprintf("device-%d", disk.device.Key))
	}
	return listed
}

// after returns d with the paths that its disks had in an earlier read of the
// same VM. Copies of a disk share its UUID, so the device must be the same too.
func (d *devices) after(earlier *devices) *devices {
	var disks []disk
	for i, now := range d.disks {
		j := slices.IndexFunc(earlier.disks, func(was disk) bool { return was.device.Key == now.device.Key })
		if j < 0 || now.uuid == "" || now.uuid != earlier.disks[j].uuid {
			continue
		}
		was := earlier.disks[j]
		former := was.former
		if len(was.files) > 0 && !slices.Contains(now.files, was.files[len(was.files)-1]) {
			former = slices.Concat(former, was.files)
		}
		if former = slices.DeleteFunc(slices.Clone(former), func(f file) bool { return slices.Contains(now.files, f) }); len(former) == 0 {
			continue
		}
		if disks == nil {
			disks = slices.Clone(d.disks)
		}
		// The oldest paths are the ones that callers know.
		disks[i].former = former[:min(len(former), maxFormerFiles)]
	}
	if disks == nil {
		return d
	}
	moved := &devices{disks: disks, controllers: d.controllers, taken: d.taken}
	moved.index()
	return moved
}

package azuredisk

import (
	"context"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// lunSet has a bit for each LUN that is taken.
type lunSet uint64

func (s *lunSet) add(lun int32) {
	if 0 <= lun && lun < lunCount {
		*s |= 1 << lun
	}
}

// take claims the lowest free LUN.
func (s *lunSet) take() (lun int32, ok bool) {
	lun = int32(bits.TrailingZeros64(^uint64(*s)))
	s.add(lun)
	return lun, lun < lunCount
}

// write is one request, planned from one read.
type write struct {
	vm *machine
	// changes has the detaches first. Once sent, it has only those that were.
	changes []*volumes.Change
	// luns has the new disks.
	luns map[volumes.VolumeKey]int32
	// redrive asks the VM to reach the goal that it already has. The action cannot
	// say that, and would undo whatever another writer did since the read.
	redrive bool
	// update sends the whole list of disks under If-Match, instead of the action.
	update bool
}

// plan picks the changes for the next write, and fails those that cannot succeed.
// Any others wait for a later round.
func (a *attempt) plan(ctx context.Context, vm *machine) *write {
	w := &write{vm: vm, luns: map[volumes.VolumeKey]int32{}, redrive: a.finishDetaches}
	var added []*volumes.Change
	for _, c := range a.batch.Open() {
		switch entry := vm.entry(c.Volume); {
		case vm.updating() && !forced(c):
		case c.Action == volumes.ActionDetach:
			w.changes, w.redrive = append(w.changes, c), w.redrive || entry == nil
		case entry == nil:
			added = append(added, c)
		case !value(entry.ToBeDetached):
			w.changes, w.redrive = append(w.changes, c), true
		case a.finishedDetaches:
			c.Fail(conflict("an earlier detach of the disk has not finished"))
		default:
			w.redrive, a.finishDetaches = true, true
		}
	}
	if !w.redrive {
		a.place(w, a.vet(ctx, vm, added))
	}
	if a.window > 0 && len(w.changes) > a.window {
		w.changes = w.changes[:a.window]
	}
	w.update = w.redrive || a.useUpdate
	return w
}

// place gives slots to new disks, oldest request first. A leaving disk keeps its
// LUN and its slot until it has gone.
func (a *attempt) place(w *write, added []*volumes.Change) {
	taken := a.reserved
	for _, d := range w.vm.dataDisks {
		taken.add(value(d.Lun))
	}
	limit, known := a.diskLimits.get(w.vm.size)
	freesSlots := len(w.changes) > 0
	for _, c := range added {
		lun, ok := taken.take()
		switch fits := !known || len(w.vm.dataDisks)+len(w.luns) < limit; {
		case ok && fits:
			w.changes, w.luns[c.Volume] = append(w.changes, c), lun
		case freesSlots:
		case ok:
			c.Fail(volumes.NewError(volumes.ErrNodeFull, fmt.Sprintf("%s takes %d data disks", w.vm.size, limit), a.fullError))
		default:
			c.Fail(volumes.NewError(volumes.ErrNodeFull, "every LUN is in use or reserved", nil))
		}
	}
}

// vet reads the disks to attach, fails those that are unfit, and returns the rest.
// Azure cannot be left to refuse them: it would attach a shareable disk that
// another VM holds, whether or not the request asked to share.
func (a *attempt) vet(ctx context.Context, vm *machine, attaches []*volumes.Change) []*volumes.Change {
	var unread []volumes.VolumeKey
	for _, c := range attaches {
		if ref, _ := parseDisk(string(c.Volume)); ref.subscription == a.ref.subscription && a.vetted[c.Volume] == nil {
			unread = append(unread, c.Volume)
		}
	}
	disks, holders := a.shareDiskReads(ctx, unread), map[string]sighting{}
	return slices.DeleteFunc(attaches, func(c *volumes.Change) bool {
		if a.vetted[c.Volume] != nil {
			return false
		}
		read, ok := disks[c.Volume]
		err := read.Err
		switch {
		case !ok:
			err = incompatible("the disk and the VM are in different subscriptions")
		case err == nil:
			err = a.fitness(ctx, vm, c, read.Value, holders)
		}
		if err != nil {
			c.Fail(err)
			return true
		}
		a.vetted[c.Volume] = read.Value
		return false
	})
}

func incompatible(format string, args ...any) error {
	return volumes.NewError(volumes.ErrIncompatible, fmt.Sprintf(format, args...), nil)
}

// uncachedFromGB is the size from which a disk takes no host caching.
const uncachedFromGB = 4096

func (a *attempt) fitness(ctx context.Context, vm *machine, c *volumes.Change, d *disk, holders map[string]sighting) error {
	if d == nil {
		return backoff.Mark(volumes.NewError(volumes.ErrVolumeNotFound, "", a.lastRefusal), backoff.Permanent)
	}
	options, _ := attachOptions(c.Intent)
	uncached := d.shares > 1 || d.sizeGB >= uncachedFromGB || d.sku == "UltraSSD_LRS" || d.sku == "PremiumV2_LRS"
	switch others, holds := d.others(a.ref); {
	case len(others) > 0 && (!c.Shared || len(others) >= d.shares):
		names := convert(others, func(id string) volumes.NodeID { return a.holderID(ctx, id, holders) })
		return &volumes.HeldError{Holders: names, Cause: a.lastRefusal}
	case holds:
		return conflict("the disk names this VM as a holder, and the VM does not list it")
	case d.region != "" && vm.region != "" && !strings.EqualFold(d.region, vm.region):
		return incompatible("the disk is in %s and the VM in %s", d.region, vm.region)
	case len(d.zones) > 0 && vm.zone != "" && !slices.Contains(d.zones, vm.zone):
		return incompatible("the disk is in zone %s and the VM in zone %s", d.zones[0], vm.zone)
	case uncached && options.Caching != CachingNone:
		return incompatible("caching must be None for a shared, Ultra or Premium SSD v2 disk, or one of %d GiB or more", uncachedFromGB)
	case d.shares > 1 && options.WriteAccelerator:
		return incompatible("a shared disk cannot use Write Accelerator")
	}
	return nil
}

// holderID spells a holder as a listing would, or by its ID if it cannot be read.
func (a *attempt) holderID(ctx context.Context, id string, seen map[string]sighting) volumes.NodeID {
	ref, ok := parseVM(id)
	if !ok {
		return volumes.NodeID(id)
	}
	if a.nodeGroup.is(ref.groupRef) {
		if found := a.holder(ctx, id, seen); found.err == nil {
			return a.nodeID(found.vm)
		}
	}
	return volumes.NodeID(ref.id())
}

package vsphere

import (
	"path"
	"slices"
	"sync"
	"time"

	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// forgetAfter is how long the driver keeps what nobody has used. It outlasts any
// sidecar's backoff, and still frees a deleted node's memory the same day.
const forgetAfter = 6 * time.Hour

// sweepEvery makes sweeps rare, and keeps nothing much longer than forgetAfter.
const sweepEvery = 45 * time.Minute

// memory is the last good read of each VM. It answers no verify: it follows disks
// that move, and tells the holder check which VMs to read.
type memory struct {
	mu       sync.Mutex
	machines map[ref]*remembered
	// holders has the VMs of each disk, by the baseName of each of its names.
	holders map[string][]ref
	// holderLeft has, by the same names, when a holder was last found missing.
	holderLeft driverkit.Cache[string, uint64]
	swept      time.Time
}

type remembered struct {
	machine *machine
	sentAt  uint64 // on the vCenter's clock
	// read is when a read last showed it so, and used when anyone last wanted it.
	read, used time.Time
}

// baseName is what all the spellings of a path have in common. An ID is its own.
func baseName(key volumes.VolumeKey) string {
	if isPath(key) {
		return path.Base(splitPath(key).rest)
	}
	return string(key)
}

// put returns m with the names that its disks had before.
func (mem *memory) put(m *machine, sentAt uint64) *machine {
	if m.devices == nil || m.fault != nil {
		return m
	}
	mem.mu.Lock()
	defer mem.mu.Unlock()
	now := time.Now()
	mem.sweep(now)
	last := mem.machines[m.ref]
	if last != nil && last.machine.devices == m.devices {
		last.machine, last.sentAt, last.read, last.used = m, max(last.sentAt, sentAt), now, now
		return m
	}
	if last != nil {
		moved := *m
		moved.devices = m.devices.after(last.machine.devices)
		m = &moved
	}
	if last == nil || sentAt >= last.sentAt {
		mem.remove(m.ref)
		mem.machines[m.ref] = &remembered{m, sentAt, now, now}
		for key := range m.devices.names {
			mem.holders[baseName(key)] = append(mem.holders[baseName(key)], m.ref)
		}
	}
	return m
}

func (mem *memory) sweep(now time.Time) {
	if now.Sub(mem.swept) < sweepEvery {
		return
	}
	for vm, last := range mem.machines {
		if now.Sub(last.used) > forgetAfter {
			mem.remove(vm)
		}
	}
	mem.swept = now
}

func (mem *memory) remove(vm ref) {
	last := mem.machines[vm]
	if last == nil {
		return
	}
	for key := range last.machine.devices.names {
		name := baseName(key)
		if mem.holders[name] = slices.DeleteFunc(mem.holders[name], func(r ref) bool { return r == vm }); len(mem.holders[name]) == 0 {
			delete(mem.holders, name)
		}
	}
	delete(mem.machines, vm)
}

func (mem *memory) get(vm ref) *machine {
	mem.mu.Lock()
	defer mem.mu.Unlock()
	last := mem.machines[vm]
	if last == nil {
		return nil
	}
	last.used = time.Now()
	return last.machine
}

// mayHold returns the VMs that had a disk with a name like key.
func (mem *memory) mayHold(key volumes.VolumeKey) (machines []*machine) {
	mem.mu.Lock()
	defer mem.mu.Unlock()
	for _, vm := range slices.Compact(slices.Clone(mem.holders[baseName(key)])) {
		machines = append(machines, mem.machines[vm].machine)
	}
	return machines
}

// filesOf returns the files, present and former, that VMs have shown for a First Class Disk,
// in reads no older than maxAge.
func (mem *memory) filesOf(id volumes.VolumeKey, maxAge time.Duration) (files []file) {
	mem.mu.Lock()
	defer mem.mu.Unlock()
	for _, vm := range mem.holders[baseName(id)] {
		last := mem.machines[vm]
		if i, named := last.machine.devices.names[id]; named && time.Since(last.read) <= maxAge {
			disk := &last.machine.devices.disks[i]
			files = slices.Concat(files, disk.files, disk.former)
		}
	}
	return files
}

// forget drops a VM that was found missing. now is on the vCenter's clock.
func (mem *memory) forget(vm ref, now uint64) {
	mem.mu.Lock()
	defer mem.mu.Unlock()
	if last := mem.machines[vm]; last != nil {
		for key := range last.machine.devices.names {
			mem.holderLeft.Update(baseName(key), forgetAfter, func(at uint64) uint64 { return max(at, now) })
		}
	}
	mem.remove(vm)
}

// lostHolder reports whether a VM with a disk like key has been found missing since that moment.
func (mem *memory) lostHolder(key volumes.VolumeKey, since uint64) bool {
	at, _ := mem.holderLeft.Get(baseName(key))
	return at > since
}

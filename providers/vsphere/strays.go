package vsphere

import (
	"context"
	"slices"
	"sync"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

var errStray = problem(backoff.Conflict, "an earlier attach of the volume to another VM may still be running")

// strays are attaches by path whose task was not seen to end. Until it does, its
// VM does not show the disk, and if either VM is off, no lock stops a second attach.
type strays struct {
	mu  sync.Mutex
	vms expiring[volumes.VolumeKey, ref]
}

func (s *strays) record(vm ref, changes []*volumes.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range changes {
		if c.Action == volumes.ActionAttach && isPath(c.Volume) {
			s.vms.put(c.Volume, vm)
		}
	}
}

func (s *strays) vmOf(volume volumes.VolumeKey) ref {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.vms.get(volume)
}

func (s *strays) forget(volume volumes.VolumeKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.vms.entries, volume)
}

// refuseStrays fails the attaches whose volume may be on its way to another VM. It
// comes before the census, which then shows whatever a task that has ended did.
func (a *applier) refuseStrays(ctx context.Context, attaches []*volumes.Change) error {
	busy := map[ref]bool{}
	for _, c := range attaches {
		vm := a.strays.vmOf(c.Volume)
		if vm == (ref{}) || vm == a.at.vm {
			continue
		}
		if _, read := busy[vm]; !read {
			tasks, err := a.retrieve(ctx, []types.ObjectSpec{withTasks(vm)}, versionProperty, taskActivity)
			if err != nil {
				return err
			}
			busy[vm] = slices.ContainsFunc(tasks, mayChangeDisks)
		}
		if busy[vm] {
			c.Fail(errStray)
		} else {
			a.strays.forget(c.Volume)
		}
	}
	return nil
}

package vsphere

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// maxReplans bounds the tasks in a row that other writers may get ahead of.
	maxReplans = 5
	// vCenter may show a task's end before its effect. The VM is read again after
	// catchUpPause, doubling, at most catchUpReads times.
	catchUpPause = 250 * time.Millisecond
	catchUpReads = 5
	// Batches take turns to read more other VMs than this, so that only the first does.
	maxUnsharedRead = 16
)

var (
	errContended = problem(backoff.Conflict, "the VM keeps being changed by another writer")
	errNotShown  = volumes.NewError(volumes.ErrUnconfirmed, "the task succeeded, but the VM does not show the change", nil)
)

// applier is the state of one Apply. It runs one task at a time, and reads the
// VM after each.
type applier struct {
	conn   // to the node's vCenter, once it is placed
	driver *Driver
	batch  *volumes.Batch

	at    *place
	vm    *machine  // as last read
	paths *resolver // for that read

	// cohorts part the changes of a task that failed, until the bad one is alone.
	cohorts    map[*volumes.Change]int
	lastCohort int
	// withoutCNS are detaches by path of First Class Disks that CNS does not know.
	withoutCNS map[*volumes.Change]bool
	// controllerErr is why no controller can be added.
	controllerErr error
	replans       int
}

// step is one task.
type step struct {
	// changes are those in it; it has none if it adds controllers.
	changes []*volumes.Change
	viaCNS  bool
	// start sends it, with only those of its changes that are still wanted.
	start func(context.Context) (started, error)
}

type started struct {
	task   ref
	action string // see taskWaiter
	// sent has the change behind each entry of the task's spec.
	sent []*volumes.Change
}

// Apply implements [volumes.Driver].
func (d *Driver) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	a := &applier{
		conn: conn{gate: gate}, driver: d, batch: batch,
		cohorts: map[*volumes.Change]int{}, withoutCNS: map[*volumes.Change]bool{},
	}
	if err := a.look(ctx, attachesIn(batch.Open())); err != nil {
		return err
	}
	for open := batch.Open(); len(open) > 0; open = batch.Open() {
		if next := a.plan(ctx, open); next != nil {
			if err := a.run(ctx, next); err != nil {
				a.strays.record(a.vm.ref, next.changes)
				return err
			}
		}
	}
	return nil
}

// plan returns the task for the first open change and those that can go with it.
// If there can be none, it fails at least one change.
func (a *applier) plan(ctx context.Context, open []*volumes.Change) *step {
	first := open[0]
	group := slices.DeleteFunc(open, func(c *volumes.Change) bool {
		return c.Action != first.Action || a.cohorts[c] != a.cohorts[first]
	})
	if first.Action == volumes.ActionDetach {
		return a.planDetach(ctx, group)
	}
	group = slices.DeleteFunc(group, func(c *volumes.Change) bool { return isPath(c.Volume) != isPath(first.Volume) })
	if isPath(first.Volume) {
		return a.planAttach(group)
	}
	if !a.driver.opts.BatchCNSAttach {
		group = group[:1]
	}
	return a.cnsAttach(group)
}

// run carries out a step, reads the VM, and settles the changes that did not succeed.
func (a *applier) run(ctx context.Context, s *step) error {
	before := a.vm
	var info *types.TaskInfo
	var t started
	failure := a.withSession(ctx, func() (err error) {
		t, err = s.start(ctx)
		return err
	})
	switch class := backoff.ClassOf(failure); {
	case errors.Is(failure, volumes.ErrWithdrawn):
		return nil
	case failure == nil:
		a.following = true
		progress(s.changes, "waiting for its task")
		var err error
		if info, err = a.awaitTask(ctx, before.ref, t.task, t.action); errors.Is(err, errTaskLost) {
			failure = volumes.NewError(volumes.ErrUnconfirmed, err.Error(), nil)
		} else if err != nil {
			return err
		} else if info.State != types.TaskInfoStateSuccess {
			failure = classify("the task failed", faultError(info.Error))
		}
	case class == backoff.Throttled || class == backoff.Transient || errors.Is(failure, errLogin):
		return failure
	}

	faults := cnsFaults(info)
	failed := failure != nil || len(faults) > 0
	// CNS has no version check, so a task that is sent again on a stale read is refused
	// as if the first had not worked. Only the step's own changes show that reads have
	// caught up; the VM may differ because of an earlier one.
	resumed := slices.ContainsFunc(s.changes, func(c *volumes.Change) bool { return c.Resumed })
	mayBeDone := s.viaCNS && (!failed || resumed || errors.Is(failure, volumes.ErrUnconfirmed))
	expectChange := !failed || hasFault[*types.ConcurrentAccess](failure)
	lagging := func(open []*volumes.Change) bool {
		return expectChange && a.vm.sameAs(before) ||
			mayBeDone && slices.ContainsFunc(open, func(c *volumes.Change) bool { return slices.Contains(s.changes, c) })
	}
	if err := a.lookAfter(ctx, a.toCheckAfter(s, failure, faults), lagging); err != nil {
		return err
	}
	open := a.batch.Open()
	if len(open) == 0 {
		return nil
	}
	left := slices.DeleteFunc(open, func(c *volumes.Change) bool { return !slices.Contains(s.changes, c) })
	if !failed && len(left) == 0 && (len(s.changes) > 0 || len(a.vm.devices.controllers) > len(before.devices.controllers)) {
		a.replans = 0
		return nil
	}

	overtaken := a.vm.ref != before.ref || a.vm.version != before.version
	switch {
	case a.vm.ref != before.ref, hasFault[*types.ConcurrentAccess](failure),
		overtaken && (!failed || hasFault[types.BaseInvalidDeviceSpec](failure)):
		if a.replans++; a.replans > maxReplans {
			a.giveUp(s, left, errContended)
		}
	case !failed:
		a.giveUp(s, left, errNotShown)
	case len(s.changes) == 0:
		a.giveUp(s, left, attachError(failure))
	case s.viaCNS:
		a.settleCNS(left, failure, faults)
	default:
		a.blame(left, t.sent, failure)
	}
	return nil
}

func (a *applier) giveUp(s *step, left []*volumes.Change, err error) {
	switch {
	case len(s.changes) > 0:
		failAll(left, err)
	case errors.Is(err, volumes.ErrUnconfirmed): // No volume's outcome is in doubt.
		a.controllerErr = problem(backoff.Transient, "adding a controller: %v", err)
	default:
		a.controllerErr = volumes.NewError(nil, "adding a controller: "+err.Error(), err)
	}
}

// toCheckAfter returns the attaches whose holders to look for after a step, since
// some may have come since the last census.
func (a *applier) toCheckAfter(s *step, failure error, faults map[volumes.VolumeKey]error) []*volumes.Change {
	return slices.DeleteFunc(attachesIn(a.batch.Open()), func(c *volumes.Change) bool {
		if !slices.Contains(s.changes, c) {
			return !isPath(c.Volume) // CNS checks for itself.
		}
		// Unless it was refused, it may have worked, and a holder may be one that a
		// lagging read still shows.
		fault := faultOf(c, failure, faults)
		return fault == nil || errors.Is(fault, volumes.ErrUnconfirmed)
	})
}

// lookAfter reads the VM after a step, and again for as long as the read may be lagging.
func (a *applier) lookAfter(ctx context.Context, toCheck []*volumes.Change, lagging func(open []*volumes.Change) bool) error {
	for reads := 0; ; reads++ {
		if err := a.look(ctx, toCheck); err != nil {
			return err
		}
		if open := a.batch.Open(); len(open) == 0 || reads == catchUpReads || !lagging(open) {
			return nil
		}
		if err := backoff.Sleep(ctx, catchUpPause<<reads); err != nil {
			return err
		}
	}
}

func (m *machine) sameAs(other *machine) bool {
	return m.ref == other.ref && m.version == other.version && slices.Equal(m.devices.taken, other.devices.taken)
}

// look reads the VM at a moment when no attach or detach is under way on it,
// closes the changes that it shows done, and fails those of the attaches in
// toCheck that other VMs are in the way of.
func (a *applier) look(ctx context.Context, toCheck []*volumes.Change) error {
	node := a.batch.Node()
	stillToCheck := func() []*volumes.Change {
		return slices.DeleteFunc(a.batch.Open(), func(c *volumes.Change) bool { return !slices.Contains(toCheck, c) })
	}
	for relocations := 0; ; {
		if a.at = a.driver.nodes.find(node); a.at == nil {
			found := a.driver.lookup(ctx, a.gate, []volumes.NodeKey{node}, relocations > 0)[0]
			if a.at = found.place; a.at == nil {
				a.batch.Observe(absent(node, found.err))
				return found.err
			}
		}
		a.vcenter = a.at.vcenter

		if err := a.refuseStrays(ctx, stillToCheck()); err != nil {
			return err
		}
		var others census
		if attaches := stillToCheck(); len(attaches) > 0 {
			var err error
			if others, err = a.takeCensus(ctx, attaches); err != nil {
				return err
			}
		}
		vm, busy, err := a.readTarget(ctx, others)
		switch {
		case err != nil:
			return err
		case vm == nil || !vm.is(a.at.key):
			a.driver.nodes.forget(node, a.at)
			if relocations++; relocations > maxRelocations {
				return errElusive
			}
		case vm.err() != nil:
			return vm.err()
		case busy != ref{}:
			progress(a.batch.Open(), "waiting for an earlier task on the VM")
			if _, err := a.awaitTask(ctx, vm.ref, busy, ""); err != nil && !errors.Is(err, errTaskLost) {
				return err
			}
		default:
			a.vm, a.paths = vm, a.newResolver()
			var asked []volumes.VolumeKey
			for _, c := range a.batch.Open() {
				asked = append(asked, c.Volume)
			}
			a.batch.Observe(a.paths.view(ctx, node, vm, asked))
			a.refuseHeld(ctx, others, stillToCheck())
			return nil
		}
	}
}

// readTarget reads the node's VM, or nil if it is not there, along with the
// other VMs that have changed. busy is a task that may yet change its disks.
func (a *applier) readTarget(ctx context.Context, others census) (vm *machine, busy ref, err error) {
	changed := others.changed(&a.memory)
	if len(changed) > maxUnsharedRead {
		release, err := acquire(ctx, a.readingMany)
		if err != nil {
			return nil, ref{}, err
		}
		defer release()
		changed = others.changed(&a.memory)
	}
	objects := append(objectSpecs(changed), withTasks(a.at.vm))
	// A CNS task may not be among the VM's own.
	if task := a.tasks.abandonedOn(a.at.vm); task != (ref{}) {
		objects = append(objects, types.ObjectSpec{Obj: task})
	}
	sentAt := a.clock.Add(1)
	contents, err := a.retrieve(ctx, objects, machineProperties, taskActivity)
	for _, content := range contents {
		if content.Obj.Type != vmType {
			if mayChangeDisks(content) {
				busy = content.Obj
			}
		} else if m := a.memory.remember(newMachine(content), sentAt); m.ref == a.at.vm {
			vm = m
		}
	}
	return vm, busy, err
}

func attachesIn(changes []*volumes.Change) []*volumes.Change {
	return slices.DeleteFunc(changes, func(c *volumes.Change) bool { return c.Action != volumes.ActionAttach })
}

func progress(changes []*volumes.Change, note string) {
	for _, c := range changes {
		c.Progress(note)
	}
}

func failAll(changes []*volumes.Change, err error) {
	for _, c := range changes {
		c.Fail(err)
	}
}

// failWrite fails a change with the classified fault of a write that it was in.
func failWrite(c *volumes.Change, err error) {
	if c.Action == volumes.ActionAttach {
		c.Fail(attachError(err))
	} else {
		c.Fail(detachError(err))
	}
}

// write sends one request that starts a task. A VM that is not there is a plain
// refusal: what became of it is for the next read to say.
func (a *applier) write(ctx context.Context, op string, changes []*volumes.Change, request func(context.Context, []*volumes.Change) error) error {
	return a.gate.Write(ctx, a.call(op, a.batch.Node()), changes, func(ctx context.Context, open []*volumes.Change) error {
		err := classify(op, request(ctx, open))
		if isMissing(err, a.vm.ref) {
			return backoff.Mark(err, backoff.Conflict)
		}
		return err
	})
}

package vsphere

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// A VM runs one task at a time, and CNS mostly takes one disk in each, so a VM's disks queue.
// The next disk's holder check is made while a task runs. Its task is sent then too if vCenter
// will queue it (see queueing.go), or else on news of the first's end. The first is confirmed by
// a read that goes beside the second.
//
// That is safe for CNS, which picks slots itself and refuses a disk that is attached already,
// or not attached. A reconfigure is planned from the VM as it is, so it always follows a read.

const (
	// gatherWindow lets the calls for one pod's disks share a task. It is small beside the
	// second or more that a task takes.
	gatherWindow = 50 * time.Millisecond
	// admitFor is how long a batch takes in changes that come for its VM. It spans a pod's or a
	// drain's disks. A VM that is always busy then gives up its slot, and its next batch has
	// the whole of the client's OperationTimeout.
	admitFor = 30 * time.Second
)

// gather waits for other changes, if any could share a task with the batch's.
func (a *attempt) gather(ctx context.Context) error {
	at := a.driver.nodes.find(a.batch.Node())
	canShareTask := func(c *volumes.Change) bool {
		if c.Action == volumes.ActionDetach {
			return isPath(c.Volume)
		}
		return !at.vcenter.attachesViaCNS(c.Intent) || at.vcenter.batchesCNS(a.driver.opts.BatchCNSAttach)
	}
	if at == nil || !slices.ContainsFunc(a.batch.Open(), canShareTask) {
		return nil
	}
	if err := backoff.Sleep(ctx, gatherWindow); err != nil {
		return err
	}
	a.admit()
	// The client believes a read for the new changes only if the clock shows it to be later.
	return backoff.Sleep(ctx, time.Nanosecond)
}

// admit takes in the changes that have come for the VM, and reports whether there were any.
// Those that cannot follow a running task must wait for readNode.
func (a *attempt) admit() bool { return a.isAdmitting() && len(a.batch.Extend()) > 0 }

func (a *attempt) isAdmitting() bool { return time.Since(a.began) < admitFor }

// runOn waits for a step that was sent, and runs those that can follow it. It returns the last
// step, after the one before it if that could not be confirmed.
func (a *attempt) runOn(ctx context.Context, s *step) ([]*step, error) {
	for s.failure == nil {
		a.polling = true
		next, err := a.awaitBesideNext(ctx, s)
		if err != nil {
			return nil, err
		}
		if next == nil {
			break
		}
		if unconfirmed := len(stillOpen(s.changes)) > 0; unconfirmed {
			// Finding out why takes reads of an idle VM.
			if next.failure == nil {
				err = a.await(ctx, a.conn, next)
			}
			return []*step{s, next}, err
		}
		s = next
	}
	return []*step{s}, nil
}

// await waits for a step's task.
func (a *attempt) await(ctx context.Context, c conn, s *step) (err error) {
	for _, change := range s.changes {
		change.Progress("waiting for its task")
	}
	if s.end, err = c.awaitTask(ctx, s.task); err != nil {
		return err
	}
	a.heedQueue(s.end)
	a.admit()
	return nil
}

// awaitBesideNext waits for a step, and confirms it if other changes are waiting. Beside that
// it sends the next step, if there is one. Only that half may change the attempt.
func (a *attempt) awaitBesideNext(ctx context.Context, s *step) (next *step, err error) {
	reader, ended, nextTask := a.conn, make(chan struct{}), make(chan ref, 1)
	awaitEnd := func(ctx context.Context) error {
		defer close(ended)
		return a.await(ctx, reader, s)
	}
	var vm *machine
	err = together(ctx,
		func(ctx context.Context) error {
			err := awaitEnd(ctx)
			if s.succeeded() && s.canBeFollowed() && len(a.openBesides(s)) > 0 {
				vm = a.confirm(ctx, reader, s, nextTask)
			}
			return err
		},
		func(ctx context.Context) error {
			defer close(nextTask)
			if next = a.sendNext(ctx, s, ended); next != nil {
				nextTask <- next.task
			}
			return nil
		})
	if vm != nil {
		a.vm, a.paths = vm, a.newResolver()
		if next != nil {
			next.before = vm
		}
	}
	return next, err
}

// sendNext sends the step that follows a running one, as soon as it may. It returns nil if
// there is none by the time that one has ended.
func (a *attempt) sendNext(ctx context.Context, s *step, ended <-chan struct{}) *step {
	if !s.canBeFollowed() {
		return nil
	}
	a.admit()
	for {
		next := a.planFollower(ctx, a.followers(ctx, s))
		if isClosed(ended) || !a.mayQueueBehind(s) {
			break
		}
		if next != nil && next.kind() == s.kind() && a.queue(ctx, s, next) {
			return next
		}
		if !a.awaitNewcomer(ctx, ended) {
			break
		}
	}
	select {
	case <-ended:
	case <-ctx.Done():
		return nil
	}
	if !s.succeeded() {
		return nil
	}
	next := a.planFollower(ctx, a.followers(ctx, s))
	if next != nil {
		a.send(ctx, next)
	}
	return next
}

// awaitNewcomer reports whether a change joins the batch before a task has ended. Looking for
// one makes no request.
func (a *attempt) awaitNewcomer(ctx context.Context, ended <-chan struct{}) bool {
	for a.isAdmitting() {
		select {
		case <-ended:
			return false
		case <-ctx.Done():
			return false
		case <-time.After(gatherWindow):
			if !isClosed(ended) && a.admit() {
				return true
			}
		}
	}
	return false
}

func (s *step) succeeded() bool { return s.end.state == types.TaskInfoStateSuccess }

// canBeFollowed is false for a step with a path. That is confirmed only by readNode, which
// also protects its disk and notes its UUID.
func (s *step) canBeFollowed() bool {
	return s.viaCNS && !slices.ContainsFunc(s.changes, func(c *volumes.Change) bool { return isPath(c.Volume) })
}

func (a *attempt) openBesides(s *step) []*volumes.Change {
	return slices.DeleteFunc(a.batch.Open(), func(c *volumes.Change) bool { return slices.Contains(s.changes, c) })
}

// followers returns the changes that can be sent after a step with no read in between:
// the next detach, or else attaches.
func (a *attempt) followers(ctx context.Context, s *step) []*volumes.Change {
	open := a.openBesides(s)
	switch {
	case len(open) == 0 || !a.canFollow(ctx, open[0]):
		return nil
	case open[0].Action == volumes.ActionDetach:
		return open[:1]
	default:
		return slices.DeleteFunc(open, func(c *volumes.Change) bool { return !a.canFollow(ctx, c) })
	}
}

// canFollow reports a change that the last read shows to need a CNS task. That read may be
// older than the change's call, so it is no evidence that a change is done.
func (a *attempt) canFollow(ctx context.Context, c *volumes.Change) bool {
	// An earlier attempt's task may be running, and hidden from the VM's list of tasks.
	mayBeUnderWay := c.Resumed || len(c.UnconfirmedWrites()) > 0
	if mayBeUnderWay || isPath(c.Volume) {
		return false
	}
	if c.Action == volumes.ActionAttach {
		if !a.attachesViaCNS(c.Intent) {
			return false
		}
		i, _, err := a.paths.find(ctx, a.vm.devices, c.Volume)
		return i < 0 && err == nil
	}
	i, named := a.vm.devices.names[c.Volume]
	if !named || a.withoutCNS[c] {
		return false
	}
	disk := &a.vm.devices.disks[i]
	return !disk.boot && !disk.mayBoot
}

// planFollower returns the next task for some followers, or nil if none passes the holder check.
func (a *attempt) planFollower(ctx context.Context, followers []*volumes.Change) *step {
	if len(followers) > 0 && followers[0].Action == volumes.ActionDetach {
		return a.cnsDetach(followers[0], followers[0].Volume)
	}
	if len(a.unchecked(a.oneCNSTask(followers))) > 0 {
		if a.refuseHeld(ctx, a.unchecked(followers)) != nil {
			return nil // Apply makes the check again, and fails if that does.
		}
	}
	// Callers may leave at any moment, and so bring an unchecked attach to the front.
	followers = slices.DeleteFunc(stillOpen(followers), func(c *volumes.Change) bool { return !a.checked[c] })
	if len(followers) == 0 {
		return nil
	}
	return a.cnsAttach(a.oneCNSTask(followers))
}

// confirm reads the VM, closes those of a step's changes that it shows done, and returns it.
// In any doubt it does nothing and returns nil, and readNode sees to them later.
func (a *attempt) confirm(ctx context.Context, c conn, s *step, nextTask <-chan ref) *machine {
	sent := time.Now()
	vm, busy, err := c.readWithTasks(ctx, a.at.vm, nil)
	if err != nil || vm == nil || !vm.is(a.at.key) || vm.err() != nil {
		return nil
	}
	if len(busy) > 0 {
		// The next task is for other disks. Anyone else's may undo what this read shows.
		select {
		case own := <-nextTask:
			if !slices.Equal(busy, []ref{own}) {
				return nil
			}
		case <-ctx.Done():
			return nil
		}
	}
	for _, change := range a.batch.Open() {
		if i, named := vm.devices.names[change.Volume]; named && !isPath(change.Volume) {
			a.driver.identities.learn(change.Volume, keysOf(vm.devices.disks[i].files))
		}
	}
	ids := make([]volumes.VolumeKey, len(s.changes))
	for i, change := range s.changes {
		ids[i] = change.Volume
	}
	view := c.newResolver().view(ctx, a.batch.Node(), vm, ids, sent)
	view.Aliases = a.at.aliases
	for _, change := range s.changes {
		change.Observe(view)
	}
	return vm
}

// together runs functions at once. A panic reaches the caller, where it would otherwise pass
// for a transient error.
func together(ctx context.Context, fns ...func(context.Context) error) error {
	err := driverkit.Parallel(ctx, fns...)
	if _, panicked := errors.AsType[*batching.PanicError](err); panicked {
		panic(err)
	}
	return err
}

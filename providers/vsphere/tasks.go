package vsphere

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
)

const (
	// Until a task has been timed, the first poll looks for a quick one, and the
	// rest are maxPollInterval apart.
	firstPoll       = 250 * time.Millisecond
	minPollInterval = 50 * time.Millisecond
	maxPollInterval = 2 * time.Second
	// A task that has run for minutes is polled more slowly still.
	stuckPollInterval = 10 * time.Second
	maxTypicalTask    = 10 * time.Second

	propTaskState = "info.state"
	propTaskKind  = "info.descriptionId"
)

var errTaskLost = problem(backoff.Transient, "vCenter no longer knows the task")

// taskPoller waits for a vCenter's tasks together. Whichever waiter is due first
// reads them all, so it needs no goroutine and nothing on the server.
type taskPoller struct {
	polling chan struct{} // held by the waiter that is reading

	mu      sync.Mutex
	waiters map[*taskWaiter]bool
	// typical is how long tasks take. It falls at once and rises slowly, since
	// a poll too early costs less than a wait too long.
	typical time.Duration
	timed   bool
	// abandoned is, by VM, the task whose waiter gave up.
	abandoned expiring[ref, ref]
}

type taskWaiter struct {
	task ref
	// action is the SOAP action under which the task's result can be read, if it
	// is not the client's own.
	action string
	start  time.Time
	done   chan struct{}
	info   *types.TaskInfo // readable once done is closed; nil if the task is lost

	// The rest is guarded by taskPoller.mu.
	polled time.Time
	failed bool // the last poll did
}

// awaitTask returns a finished task's info. Failed polls do not end the wait.
func (c conn) awaitTask(ctx context.Context, vm, task ref, action string) (*types.TaskInfo, error) {
	p := &c.tasks
	w := &taskWaiter{task: task, action: action, start: time.Now(), done: make(chan struct{})}
	p.mu.Lock()
	if p.waiters == nil {
		p.waiters = map[*taskWaiter]bool{}
	}
	p.waiters[w] = true
	p.mu.Unlock()
	defer p.leave(w, vm)

	c.following = true
	for {
		var due <-chan time.Time
		var turn chan<- struct{}
		if wait := p.untilDue(w); wait > 0 {
			due = time.After(wait)
		} else {
			turn = p.polling
		}
		select {
		case <-w.done:
			if w.info == nil {
				return nil, errTaskLost
			}
			return w.info, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-due:
		case turn <- struct{}{}:
			c.pollTasks(ctx, w)
		}
	}
}

func (p *taskPoller) leave(w *taskWaiter, vm ref) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.waiters[w] {
		delete(p.waiters, w)
		p.abandoned.put(vm, w.task)
	} else if p.abandoned.get(vm) == w.task {
		delete(p.abandoned.entries, vm)
	}
}

func (p *taskPoller) abandonedOn(vm ref) ref {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.abandoned.get(vm)
}

// untilDue aims the first poll just after the task's likely end. The gaps
// after that double with the time by which it is overdue.
func (p *taskPoller) untilDue(w *taskWaiter) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	first, shortest := firstPoll, maxPollInterval
	if p.timed {
		first = p.typical + p.typical/50 + minPollInterval/5
		if !w.failed {
			shortest = max(p.typical/8, minPollInterval)
		}
	}
	switch age := w.polled.Sub(w.start); {
	case !p.waiters[w]:
		return maxPollInterval // It is done.
	case age < first:
		return time.Until(w.start.Add(first))
	default:
		longest := min(max(age/30, maxPollInterval), stuckPollInterval)
		return time.Until(w.polled.Add(min(max(age-first, shortest), longest)))
	}
}

// pollTasks reads every task, unless the poll before has served leader. It is
// called with the polling lock, and releases it.
func (c conn) pollTasks(ctx context.Context, leader *taskWaiter) {
	p := &c.tasks
	defer func() { <-p.polling }()
	if p.untilDue(leader) > 0 {
		return
	}
	p.mu.Lock()
	waiters := slices.Collect(maps.Keys(p.waiters))
	p.mu.Unlock()

	tasks, action := make([]ref, len(waiters)), ""
	for i, w := range waiters {
		tasks[i], action = w.task, cmp.Or(action, w.action)
	}
	if action != "" {
		ctx = c.client.WithHeader(ctx, soap.Header{Action: action})
	}
	sent := time.Now()
	contents, err := c.retrieve(ctx, objectSpecs(tasks), types.PropertySpec{Type: "Task", PathSet: []string{"info"}})
	infos := make(map[ref]types.TaskInfo, len(contents))
	for _, content := range contents {
		infos[content.Obj] = property[types.TaskInfo](content, "info")
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range waiters {
		w.polled, w.failed = sent, err != nil
		switch info, listed := infos[w.task]; {
		case !p.waiters[w]:
			continue
		case isOver(info.State):
			w.info = &info
			p.learn(&info)
		case listed || err != nil:
			continue
		}
		delete(p.waiters, w)
		close(w.done)
	}
}

func isOver(state types.TaskInfoState) bool {
	return state == types.TaskInfoStateSuccess || state == types.TaskInfoStateError
}

func (p *taskPoller) learn(info *types.TaskInfo) {
	if info.State != types.TaskInfoStateSuccess || info.CompleteTime == nil {
		return
	}
	took := min(max(info.CompleteTime.Sub(info.QueueTime), 0), maxTypicalTask)
	if !p.timed {
		p.typical, p.timed = took, true
	}
	p.typical = min(took, p.typical+(took-p.typical)/4)
}

var taskActivity = types.PropertySpec{Type: "Task", PathSet: []string{propTaskState, propTaskKind}}

// withTasks selects a VM and its recent tasks.
func withTasks(vm ref) types.ObjectSpec {
	return types.ObjectSpec{Obj: vm, SelectSet: []types.BaseSelectionSpec{traverse(vmType, "recentTask")}}
}

// mayChangeDisks reports whether a task, read with taskActivity, is an attach or
// a detach that has not ended.
func mayChangeDisks(content types.ObjectContent) bool {
	state := enum[types.TaskInfoState](property[types.AnyType](content, propTaskState))
	kind := strings.ToLower(property[string](content, propTaskKind))
	return state != "" && !isOver(state) &&
		(strings.Contains(kind, "reconfig") || strings.Contains(kind, "attach") || strings.Contains(kind, "detach"))
}

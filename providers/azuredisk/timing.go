package azuredisk

import (
	"slices"
	"sync"
	"time"

	"github.com/attachkit/attachkit/volumes"
)

// operationKind separates operations that take different times.
type operationKind int

const (
	attaching operationKind = iota
	detaching
	forcing
	operationKinds
)

func kindOf(changes []*volumes.Change) operationKind {
	switch {
	case slices.ContainsFunc(changes, func(c *volumes.Change) bool { return c.Action == volumes.ActionAttach }):
		return attaching
	case slices.ContainsFunc(changes, forced):
		return forcing
	default:
		return detaching
	}
}

// firstGuess rounds up the times in the Azure CLI's recorded tests: 8.6 s for an
// attach and 0.6 s for a forced detach.
var firstGuess = [operationKinds]time.Duration{attaching: 9 * time.Second, detaching: 9 * time.Second, forcing: time.Second}

const (
	timingSamples = 15
	timingMargin  = 100 * time.Millisecond
	// An overdue operation is polled at an eighth of its age, within these bounds.
	// That is about 25 polls in the first minute and 6 in each later one, of a
	// budget of 45 and 15.
	minPollInterval = time.Second
	maxPollInterval = 10 * time.Second
)

// timing remembers how long recent operations took.
type timing struct {
	mu     sync.Mutex
	recent [operationKinds][]time.Duration
}

// learn takes the duration of a successful operation from Azure's own times. When
// it gave none, the estimate shrinks, or else it could only ever grow.
func (t *timing) learn(op *operation, vm *machine) {
	if op.link == "" || op.failure != nil || !vm.settled() {
		return
	}
	start, end := op.started, op.ended
	if start.IsZero() {
		start = op.accepted
	}
	if end.IsZero() {
		end = value(vm.status).provisioned
	}
	took, seen := end.Sub(start), time.Since(op.accepted)
	if took <= 0 || took > seen+time.Second {
		took = seen * 9 / 10
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	recent := t.recent[op.kind]
	t.recent[op.kind] = append(recent[max(len(recent)+1-timingSamples, 0):], took)
}

// pace is when to ask after one operation, as times since it was accepted.
type pace struct {
	// early is a poll that catches an operation that is quick, or fails at once.
	// due is when one usually ends. Each is zero once used.
	early, due time.Duration
}

func (t *timing) pace(kind operationKind) *pace {
	t.mu.Lock()
	defer t.mu.Unlock()
	recent := slices.Sorted(slices.Values(t.recent[kind]))
	if len(recent) == 0 {
		return &pace{firstGuess[kind] / 4, firstGuess[kind]}
	}
	fastest, usual := recent[0]+timingMargin, recent[len(recent)/2]+timingMargin
	if fastest < usual*3/4 {
		return &pace{fastest, usual}
	}
	return &pace{usual / 4, usual}
}

// next returns the wait before the next request, and whether the operation will
// then be due.
func (p *pace) next(age time.Duration) (wait time.Duration, due bool) {
	switch {
	case p.early-age > maxPollInterval:
		return maxPollInterval, false
	case p.early > 0:
		wait, p.early = p.early-age, 0
		return wait, false
	case p.due-age > maxPollInterval:
		return maxPollInterval, false
	case p.due > 0:
		wait, p.due = p.due-age, 0
		return wait, true
	default:
		return min(max(age/8, minPollInterval), maxPollInterval), false
	}
}

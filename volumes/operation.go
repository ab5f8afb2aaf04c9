package volumes

import (
	"context"
	"reflect"
	"slices"
	"time"

	"github.com/attachkit/attachkit/internal/lanes"
)

// phase is where an operation stands. It moves down this list, except that a
// failed attempt or recheck goes back to the top.
type phase int

const (
	locating   phase = iota // waiting for the driver to locate its node
	ordering                // behind earlier operations on its volume
	queued                  // in its node's lane
	running                 // in a batch
	backingOff              // between attempts, holding no slot
	rechecking              // done, and being read again for callers who joined late
	lingering               // over, but a lost request may still take effect
	finished
)

// operation is one intent on one node, from the first caller's request to its
// outcome, over all attempts. It is guarded by writer.mu.
type operation struct {
	intent   Intent
	node     *nodeEntry
	place    Location // Key is empty until located
	nodeID   NodeID   // as the first caller spelled them
	volumeID VolumeID
	rank     uint64
	start    time.Time

	phase   phase
	waiters []*waiter
	item    *lanes.Item[*operation] // while queued
	change  *Change                 // while running
	retryAt time.Time               // while backingOff
	linger  *time.Timer             // while lingering

	// committed means that a write may be taking effect, so the operation runs
	// on without waiters. Without it, an operation that has none is withdrawn.
	committed bool
	// unclear means that some attempt's outcome was never learnt.
	unclear bool
	// lateUntil is when the last lost request can no longer take effect. Not even
	// success ends that doubt, since it does not show whose request acted.
	lateUntil time.Time

	attempts int           // batches that it was part of
	failures int           // failed attempts, throttles and push-backs aside
	backoffs int           // failed attempts of any kind
	waited   time.Duration // spent backing off
	lastErr  error
	note     string
}

// nodeEntry is shared by the operations on one node key, and lives as long as
// they do.
type nodeEntry struct {
	key   NodeKey
	users int
	// place is remembered only for a canonical key. What an alias stands for can
	// change, as when a VM is recreated under its old name.
	place   Location
	waiting []*operation       // for the Locate under way
	cancel  context.CancelFunc // of the Locate under way
}

// mustFollow reports whether op has to wait for an earlier operation on the same
// volume. op is located.
func (op *operation) mustFollow(earlier *operation) bool {
	if earlier.place.Key == "" {
		return true
	}
	// One key can be located in two places, if the node comes or goes in between.
	sameNode := op.node == earlier.node || op.place.Key == earlier.place.Key
	this, that := op.intent, earlier.intent
	if earlier.phase == lingering {
		// Wait only if the late effect would undo op, or put the volume on two nodes.
		if sameNode {
			return this.Action != that.Action
		}
		return this.Action == ActionAttach && that.Action == ActionAttach
	}
	switch {
	case that.Action == ActionAttach:
		// A detach from another node cannot undo it, and need not wait if it is
		// forced or the volume is meant to be on both.
		return sameNode || this.Action == ActionAttach || !this.Force && !that.Shared
	case this.Action == ActionDetach:
		// Detaches commute. Force exists to get past one that is stuck.
		return sameNode && (!this.Force || that.Force)
	default:
		return sameNode || !this.Force
	}
}

// joinable returns the operation in a volume's queue that already stands for the
// request, if nothing after it could undo its work.
func joinable(queue []*operation, node NodeKey, intent Intent) *operation {
	for _, op := range slices.Backward(queue) {
		switch {
		case op.phase == lingering:
		case (op.node.key == node || op.place.Key == node) && op.intent.equal(intent):
			return op
		case op.intent.Action != intent.Action, op.intent.Action == ActionAttach && op.intent.Force:
			return nil
		}
	}
	return nil
}

func (i Intent) equal(other Intent) bool {
	options, otherOptions := i.Options, other.Options
	i.Options, other.Options = nil, nil
	return i == other && reflect.DeepEqual(options, otherOptions)
}

// wanted reports whether a caller is still waiting. It asks their contexts,
// since a cancelled caller may not have woken yet.
func (op *operation) wanted() bool {
	return slices.ContainsFunc(op.waiters, func(wt *waiter) bool { return wt.call.ctx.Err() == nil })
}

// transition is the state of a volume that the action is under way on.
func (a Action) transition() State {
	if a == ActionAttach {
		return Attaching
	}
	return Detaching
}

// goal is the state of a volume once the action is done.
func (a Action) goal() State {
	if a == ActionAttach {
		return Attached
	}
	return Detached
}

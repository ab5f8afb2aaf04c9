package vsphere

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/types"
)

const (
	// A member is idle once it is deleted, or nobody has asked about it for this
	// long. The collector is replaced when most members are, and at least minIdle:
	// a new one reads every VM again, which a few idle members are not worth. Half an hour
	// is many listings.
	memberIdle = 30 * time.Minute
	minIdle    = 16
	// idleSweep spaces the looks at every member, so that a burst of small reads pays for one.
	idleSweep = time.Minute
)

// watch mirrors VMs through a property collector of its own. The mirror is used
// only straight after a call that brought it up to date.
type watch struct {
	lock chan struct{} // guards the rest

	collector collector
	members   map[ref]*member
	departed  int // former members that the collector's filters still name
	swept     time.Time
}

type member struct {
	asked   time.Time
	machine *machine // nil until it enters, and after it leaves
	gone    bool
	// withheld are the properties that came as faults. Such a VM is read directly.
	withheld []string
}

// watched returns those of the VMs that the collector has whole; a nil
// machine is one that is gone. With no error, the rest need a bulk read.
func (c conn) watched(ctx context.Context, vms []ref) (map[ref]*machine, error) {
	w := &c.watch
	release, err := acquire(ctx, w.lock)
	if err != nil {
		return nil, err
	}
	defer release()
	sentAt := c.clock.Add(1)
	machines := make(map[ref]*machine, len(vms))
	if synced, err := c.syncCollector(ctx, &w.collector, func() error { return c.syncMembers(ctx, vms) }); !synced {
		return machines, err
	}
	for _, vm := range vms {
		switch m := w.members[vm]; {
		case m == nil: // A repeat of one that is gone.
		case m.gone:
			// Should it be asked about again, it gets a new filter and a new answer.
			machines[vm] = nil
			delete(w.members, vm)
			w.departed++
		case m.machine != nil && len(m.withheld) == 0:
			m.machine = c.memory.put(m.machine, sentAt)
			machines[vm] = m.machine
		}
	}
	return machines, nil
}

// syncMembers makes the VMs members, and brings the mirror up to date.
func (c conn) syncMembers(ctx context.Context, vms []ref) error {
	w, now := &c.watch, time.Now()
	if w.isMostlyIdle(vms, now) {
		c.drop(&w.collector)
	}
	if !w.collector.exists() {
		w.members, w.departed = map[ref]*member{}, 0
	}
	var newcomers []ref
	for _, vm := range vms {
		if m := w.members[vm]; m != nil {
			m.asked = now
		} else {
			newcomers = append(newcomers, vm)
		}
	}
	// Two keys may name one VM.
	slices.SortFunc(newcomers, func(a, b ref) int { return strings.Compare(a.Value, b.Value) })
	deleted, err := c.addFilter(ctx, &w.collector, objectSpecs(slices.Compact(slices.Clone(newcomers))), machineProperties())
	if err != nil {
		return err
	}
	for _, vm := range newcomers {
		w.members[vm] = &member{asked: now, gone: slices.Contains(deleted, vm)}
	}
	return c.applyUpdates(ctx, &w.collector, w.apply)
}

// isMostlyIdle looks at every member, and so does it only now and then.
func (w *watch) isMostlyIdle(vms []ref, now time.Time) bool {
	if now.Sub(w.swept) < idleSweep {
		return false
	}
	w.swept = now
	for _, vm := range vms {
		if m := w.members[vm]; m != nil {
			m.asked = now
		}
	}
	idle := w.departed
	for _, m := range w.members {
		if m.gone || now.Sub(m.asked) > memberIdle {
			idle++
		}
	}
	return idle >= minIdle && 2*idle > len(w.members)+w.departed
}

// apply reports false for an update that it cannot make sense of.
func (w *watch) apply(update types.PropertyFilterUpdate) bool {
	for _, missing := range update.MissingSet {
		if m := w.members[missing.Obj]; m != nil {
			m.machine, m.gone = nil, true
		}
	}
	for _, change := range update.ObjectSet {
		if m := w.members[change.Obj]; m != nil && !m.apply(change) {
			return false
		}
	}
	return true
}

func (m *member) apply(update types.ObjectUpdate) bool {
	next := machine{ref: update.Obj}
	switch {
	case update.Kind == types.ObjectUpdateKindLeave:
		m.machine, m.gone = nil, true
		return true
	case update.Kind == types.ObjectUpdateKindEnter:
		m.withheld = nil
	case m.machine == nil:
		return m.gone
	default:
		next = *m.machine
	}
	for _, change := range update.ChangeSet {
		value := change.Val
		if change.Op == types.PropertyChangeOpRemove || change.Op == types.PropertyChangeOpIndirectRemove {
			value = nil
		}
		if !next.set(change.Name, value) {
			return false
		}
		m.withheld = slices.DeleteFunc(m.withheld, func(name string) bool { return name == change.Name })
	}
	for _, missing := range update.MissingSet {
		if !slices.Contains(m.withheld, missing.Path) {
			m.withheld = append(m.withheld, missing.Path)
		}
	}
	next.finish()
	m.machine, m.gone = &next, false
	return true
}

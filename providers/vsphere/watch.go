package vsphere

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
)

const (
	// A member is idle once it is deleted, or nobody has asked about it for this
	// long. The collector is replaced when most members are, and at least minIdle.
	memberIdle = 30 * time.Minute
	minIdle    = 16
	// watchRest is how long bulk reads stand in for a collector that failed.
	watchRest = time.Minute
	// spareUpdateSets is how many more truncated sets than members to put up with.
	spareUpdateSets = 32
)

var errUnsure = errors.New("the collector's updates cannot be trusted")

// watch mirrors VMs through a property collector of its own. The mirror is used
// only straight after a call that brought it up to date.
type watch struct {
	// lock guards the rest: a collector takes one waiter at a time.
	lock chan struct{}

	collector ref // zero if there is none
	version   string
	members   map[ref]*member
	departed  int // former members that the collector's filters still name
	restUntil time.Time
}

type member struct {
	asked    time.Time
	filtered bool     // one of the collector's filters has it
	machine  *machine // nil until it enters, and after it leaves
	gone     bool
	// withheld are the properties that came as faults. Such a VM is read directly.
	withheld []string
}

// watched returns those of the VMs that the collector can vouch for; a nil
// machine is one that is gone. With no error, the rest need a bulk read.
func (c conn) watched(ctx context.Context, vms []ref) (map[ref]*machine, error) {
	w := &c.watch
	release, err := acquire(ctx, w.lock)
	if err != nil {
		return nil, err
	}
	defer release()
	if time.Now().Before(w.restUntil) {
		return nil, nil
	}
	sentAt := c.clock.Add(1)
	c.enrol(vms)

	err = c.withSession(ctx, func() error {
		isNew := w.collector == ref{}
		err := c.sync(ctx)
		if !isNew && (isDoubt(err) || err == nil && w.isDeafTo(vms)) {
			c.dropCollector()
			err = c.sync(ctx)
		}
		return err
	})
	if isDoubt(err) {
		w.restUntil = time.Now().Add(watchRest)
		return nil, nil
	}
	if err != nil {
		return nil, err
	}

	machines := make(map[ref]*machine, len(vms))
	for _, vm := range vms {
		switch m := w.members[vm]; {
		case m == nil: // A repeat of one that is gone.
		case m.gone:
			// Should it be asked about again, it gets a new filter and a new answer.
			machines[vm] = nil
			delete(w.members, vm)
			w.departed++
		case m.machine != nil && len(m.withheld) == 0:
			m.machine = c.memory.remember(m.machine, sentAt)
			machines[vm] = m.machine
		}
	}
	return machines, nil
}

// isDoubt tells a failure of the collector from one that a bulk read would share.
func isDoubt(err error) bool {
	return errors.Is(err, errUnsure) || isFault(err) && !errors.Is(err, errNoSession) && !errors.Is(err, errLogin)
}

// isDeafTo reports whether the collector has said nothing of a VM that it was
// given, and a new one would cost little more than reading these VMs directly.
func (w *watch) isDeafTo(vms []ref) bool {
	return 2*len(vms) >= len(w.members) && slices.ContainsFunc(vms, func(vm ref) bool {
		return w.members[vm].machine == nil && !w.members[vm].gone
	})
}

// enrol makes the VMs members, and starts over if most members are idle.
func (c conn) enrol(vms []ref) {
	w, now := &c.watch, time.Now()
	if w.members == nil {
		w.members = map[ref]*member{}
	}
	for _, vm := range vms {
		if w.members[vm] == nil {
			w.members[vm] = &member{}
		}
		w.members[vm].asked = now
	}
	isIdle := func(m *member) bool { return !m.asked.Equal(now) && (m.gone || now.Sub(m.asked) > memberIdle) }
	idle := w.departed
	for _, m := range w.members {
		if isIdle(m) {
			idle++
		}
	}
	if w.collector == (ref{}) || idle >= minIdle && 2*idle > len(w.members)+w.departed {
		maps.DeleteFunc(w.members, func(_ ref, m *member) bool { return isIdle(m) })
		c.dropCollector()
	}
}

// dropCollector forgets all that the collector has said.
func (c conn) dropCollector() {
	w := &c.watch
	if w.collector != (ref{}) {
		c.discard(litter{object: w.collector})
	}
	w.collector, w.version, w.departed = ref{}, "", 0
	for _, m := range w.members {
		*m = member{asked: m.asked}
	}
}

func (c conn) stopWatching(ctx context.Context) error {
	release, err := acquire(ctx, c.watch.lock)
	if err != nil {
		return err
	}
	defer release()
	c.dropCollector()
	c.watch.members = nil
	return nil
}

// sync brings the mirror up to date, or else leaves it in a state that the next
// sync can trust.
func (c conn) sync(ctx context.Context) error {
	w := &c.watch
	if w.collector == (ref{}) {
		request := &types.CreatePropertyCollector{This: c.client.ServiceContent.PropertyCollector}
		response, err := invoke(ctx, c, "CreatePropertyCollector", methods.CreatePropertyCollector, request)
		if err != nil {
			if backoff.ClassOf(err) == backoff.Transient && ctx.Err() == nil {
				// Each lost reply may strand a collector until the session ends.
				w.restUntil = time.Now().Add(watchRest)
			}
			return err
		}
		w.collector = response.Returnval
	}
	err := c.addFilter(ctx)
	midway := false
	if err == nil {
		midway, err = c.takeUpdates(ctx)
	}
	// A throttled request was not acted on. Any other may have been.
	if err != nil && (midway || backoff.ClassOf(err) != backoff.Throttled) {
		c.dropCollector()
	}
	return err
}

// addFilter gives the members that are new a filter of their own, so that the
// rest are not sent again.
func (c conn) addFilter(ctx context.Context) error {
	var newcomers []ref
	for vm, m := range c.watch.members {
		if !m.filtered {
			newcomers = append(newcomers, vm)
		}
	}
	for len(newcomers) > 0 {
		request := &types.CreateFilter{This: c.watch.collector, Spec: tolerantFilter(objectSpecs(newcomers), machineProperties)}
		_, err := invoke(ctx, c, "CreateFilter", methods.CreateFilter, request)
		if err == nil {
			break
		}
		deleted := slices.IndexFunc(newcomers, func(vm ref) bool { return isMissing(err, vm) })
		if deleted < 0 {
			return err
		}
		m := c.watch.members[newcomers[deleted]]
		m.filtered, m.gone = true, true
		newcomers = slices.Delete(newcomers, deleted, deleted+1)
	}
	for _, vm := range newcomers {
		c.watch.members[vm].filtered = true
	}
	return nil
}

// takeUpdates applies what has changed up to now, without waiting for more. It
// reports whether it failed in the middle of a truncated series.
func (c conn) takeUpdates(ctx context.Context) (midway bool, err error) {
	w := &c.watch
	for range len(w.members) + spareUpdateSets {
		request := &types.WaitForUpdatesEx{This: w.collector, Version: w.version, Options: &types.WaitOptions{MaxWaitSeconds: new(int32(0))}}
		response, err := invoke(ctx, c, "WaitForUpdatesEx", methods.WaitForUpdatesEx, request)
		if err != nil || response.Returnval == nil {
			return midway, err
		}
		set := response.Returnval
		for _, update := range set.FilterSet {
			if !w.apply(update) {
				return true, errUnsure
			}
		}
		w.version = set.Version
		if midway = set.Truncated != nil && *set.Truncated; !midway {
			return false, nil
		}
	}
	return true, errUnsure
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
	m.machine, m.gone = &next, false
	return true
}

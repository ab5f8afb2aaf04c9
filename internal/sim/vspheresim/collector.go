package vspheresim

import (
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
)

const maxObjectUpdates = 100

type collector struct {
	filters []filter
	// latest is the version last given out. previous is the complete version
	// before it, which a client that lost a reply may use again.
	latest, previous *checkpoint
	versions         int
	waiting          bool
	cancelled        bool
}

type filter struct {
	ref  ref
	spec types.PropertyFilterSpec
}

// checkpoint is what a client that holds a version has been told.
type checkpoint struct {
	version   string
	truncated bool
	revision  uint64 // at which nothing was left to tell
	told      map[filtered]told
}

type filtered struct{ filter, object ref }

// told has no object for one that was reported missing, or that left.
type told struct {
	object  mo.Reference
	content types.ObjectContent
}

func (a *api) CreatePropertyCollector(ctx *simulator.Context, _ *types.CreatePropertyCollector) soap.HasFault {
	session := a.sim.enter(ctx)
	defer a.sim.mu.Unlock()
	r := a.sim.newRef("PropertyCollector", "session")
	session.collectors[r] = &collector{}
	return &methods.CreatePropertyCollectorBody{Res: &types.CreatePropertyCollectorResponse{Returnval: r}}
}

func (a *api) DestroyPropertyCollector(ctx *simulator.Context, req *types.DestroyPropertyCollector) soap.HasFault {
	session := a.sim.enter(ctx)
	defer a.sim.mu.Unlock()
	c := session.collectors[req.This]
	if c == nil || req.This == a.sim.content.PropertyCollector {
		return notFound(req.This)
	}
	c.cancelled = true
	delete(session.collectors, req.This)
	a.sim.notify()
	return &methods.DestroyPropertyCollectorBody{Res: &types.DestroyPropertyCollectorResponse{}}
}

func (a *api) CreateFilter(ctx *simulator.Context, req *types.CreateFilter) soap.HasFault {
	s := a.sim
	c := s.enter(ctx).collectors[req.This]
	defer s.mu.Unlock()
	if c == nil {
		return notFound(req.This)
	}
	if fault := checkSpec(req.Spec); fault != nil {
		return failed{fault}
	}
	_, missing := s.selection(req.Spec, true)
	if len(missing) > 0 && (!isSet(req.Spec.ReportMissingObjectsInResults) || s.opts.FaultOnMissing) {
		return notFound(missing[0])
	}
	r := s.newRef("PropertyFilter", "session")
	c.filters = append(c.filters, filter{r, req.Spec})
	s.notify()
	return &methods.CreateFilterBody{Res: &types.CreateFilterResponse{Returnval: r}}
}

func (a *api) DestroyPropertyFilter(ctx *simulator.Context, req *types.DestroyPropertyFilter) soap.HasFault {
	session := a.sim.enter(ctx)
	defer a.sim.mu.Unlock()
	for _, c := range session.collectors {
		if i := slices.IndexFunc(c.filters, func(f filter) bool { return f.ref == req.This }); i >= 0 {
			c.filters = slices.Delete(c.filters, i, i+1)
			return &methods.DestroyPropertyFilterBody{Res: &types.DestroyPropertyFilterResponse{}}
		}
	}
	return notFound(req.This)
}

func (a *api) CancelWaitForUpdates(ctx *simulator.Context, req *types.CancelWaitForUpdates) soap.HasFault {
	c := a.sim.enter(ctx).collectors[req.This]
	defer a.sim.mu.Unlock()
	if c == nil {
		return notFound(req.This)
	}
	c.cancelled = c.waiting
	a.sim.notify()
	return &methods.CancelWaitForUpdatesBody{Res: &types.CancelWaitForUpdatesResponse{}}
}

func (a *api) WaitForUpdatesEx(ctx *simulator.Context, req *types.WaitForUpdatesEx) soap.HasFault {
	s := a.sim
	c := s.enter(ctx).collectors[req.This]
	defer s.mu.Unlock()
	if c == nil {
		return notFound(req.This)
	}
	from := s.checkpointOf(c, req.Version)
	if from == nil {
		return failed{&types.InvalidCollectorVersion{}}
	}
	if c.waiting {
		return failed{&types.InvalidState{}}
	}
	var opts types.WaitOptions
	if req.Options != nil {
		opts = *req.Options
	}
	limit := smallestLimit(maxObjectUpdates, smallestLimit(s.opts.PageSize, int(opts.MaxObjectUpdates)))
	blocks := opts.MaxWaitSeconds == nil || *opts.MaxWaitSeconds > 0
	var timeout <-chan time.Time
	if blocks && opts.MaxWaitSeconds != nil {
		timeout = time.After(time.Duration(*opts.MaxWaitSeconds) * time.Second)
	}

	c.waiting = true
	defer func() { c.waiting, c.cancelled = false, false }()
	for {
		set := s.updates(c, from, limit)
		if set != nil || !blocks || !s.awaitChange(timeout) {
			return &methods.WaitForUpdatesExBody{Res: &types.WaitForUpdatesExResponse{Returnval: set}}
		}
		if c.cancelled {
			return failed{&types.RequestCanceled{}}
		}
	}
}

// awaitChange releases mu while it waits.
func (s *Sim) awaitChange(timeout <-chan time.Time) bool {
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	changed := s.changed
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-changed:
		return true
	case <-timeout:
	case <-s.closed:
	}
	return false
}

func (s *Sim) checkpointOf(c *collector, version string) *checkpoint {
	switch {
	case version == "":
		return &checkpoint{}
	case c.latest != nil && c.latest.version == version:
		return c.latest
	case c.previous != nil && c.previous.version == version && !s.opts.NoReplay:
		return c.previous
	}
	return nil
}

// updates returns what has changed since a checkpoint, or nil.
func (s *Sim) updates(c *collector, from *checkpoint, limit int) *types.UpdateSet {
	if from.revision == s.revision {
		return nil
	}
	next := &checkpoint{told: map[filtered]told{}}
	maps.Copy(next.told, from.told)
	set := &types.UpdateSet{}
	for _, f := range c.filters {
		update := s.filterUpdate(f, next, &limit)
		if len(update.ObjectSet)+len(update.MissingSet) > 0 {
			set.FilterSet = append(set.FilterSet, update)
		}
	}
	if len(set.FilterSet) == 0 && !from.truncated {
		from.revision = s.revision
		return nil
	}
	c.versions++
	next.version = strconv.Itoa(c.versions)
	if next.truncated {
		set.Truncated = new(true)
	} else {
		next.revision = s.revision
	}
	if !from.truncated {
		c.previous = from
	}
	c.latest, set.Version = next, next.version
	return set
}

func (s *Sim) filterUpdate(f filter, next *checkpoint, room *int) types.PropertyFilterUpdate {
	update := types.PropertyFilterUpdate{Filter: f.ref}
	tell := func(change types.ObjectUpdate, now told) {
		if *room == 0 {
			next.truncated = true
			return
		}
		*room--
		update.ObjectSet = append(update.ObjectSet, change)
		next.told[filtered{f.ref, change.Obj}] = now
	}

	selected, missing := s.selection(f.spec, true)
	present := make(map[ref]bool, len(selected))
	for _, object := range selected {
		r := object.Reference()
		present[r] = true
		was := next.told[filtered{f.ref, r}]
		if was.object == object {
			continue
		}
		now := told{object, s.contentOf(object, f.spec.PropSet)}
		change := types.ObjectUpdate{
			Kind: types.ObjectUpdateKindModify, Obj: r,
			ChangeSet: difference(was.content, now.content), MissingSet: now.content.MissingSet,
		}
		if was.object == nil {
			change.Kind = types.ObjectUpdateKindEnter
		} else if len(change.ChangeSet) == 0 && len(was.content.MissingSet) == len(change.MissingSet) {
			continue
		}
		tell(change, now)
	}

	var left []ref
	for key, was := range next.told {
		if key.filter == f.ref && was.object != nil && !present[key.object] {
			left = append(left, key.object)
		}
	}
	slices.SortFunc(left, func(a, b ref) int { return strings.Compare(a.Value, b.Value) })
	for _, r := range left {
		tell(types.ObjectUpdate{Kind: types.ObjectUpdateKindLeave, Obj: r}, told{})
	}
	for _, r := range missing {
		if _, known := next.told[filtered{f.ref, r}]; !known {
			next.told[filtered{f.ref, r}] = told{}
			fault := types.LocalizedMethodFault{Fault: &types.ManagedObjectNotFound{Obj: r}}
			update.MissingSet = append(update.MissingSet, types.MissingObject{Obj: r, Fault: fault})
		}
	}
	return update
}

// difference assigns each property that differs; one that was unset gets no value.
func difference(was, now types.ObjectContent) []types.PropertyChange {
	find := func(content types.ObjectContent, name string) types.AnyType {
		for _, p := range content.PropSet {
			if p.Name == name {
				return p.Val
			}
		}
		return nil
	}
	var changes []types.PropertyChange
	for _, p := range now.PropSet {
		if !reflect.DeepEqual(find(was, p.Name), p.Val) {
			changes = append(changes, types.PropertyChange{Name: p.Name, Op: types.PropertyChangeOpAssign, Val: p.Val})
		}
	}
	for _, p := range was.PropSet {
		if find(now, p.Name) == nil && len(now.MissingSet) == 0 {
			changes = append(changes, types.PropertyChange{Name: p.Name, Op: types.PropertyChangeOpAssign})
		}
	}
	return changes
}

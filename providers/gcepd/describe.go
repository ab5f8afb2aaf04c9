package gcepd

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

// Describe reads nodes of one zone: by listing the zone while that is cheaper
// than getting the nodes not yet seen, and then by getting those. Only a get can
// show that a node is gone.
func (d *Driver) Describe(ctx context.Context, gate *volumes.Gate, queries []volumes.NodeQuery) ([]volumes.NodeView, error) {
	if len(queries) == 0 {
		return nil, nil
	}
	views := make([]volumes.NodeView, len(queries))
	unseen := make(map[string]int, len(queries))
	for i, query := range queries {
		unseen[splitNode(query.Node).name] = i
	}
	zone := splitNode(queries[0].Node).zoneRef

	listErr := d.scanZone(ctx, gate, zone, unseen, views)
	gets := batching.Chunks(ctx, slices.Sorted(maps.Values(unseen)), 1, fanOut, func(ctx context.Context, index []int) (volumes.NodeView, error) {
		if listErr != nil {
			return volumes.NodeView{}, listErr
		}
		node := splitNode(queries[index[0]].Node)
		vm, err := d.api.getInstance(ctx, gate.Read, node)
		return d.viewOf(node, vm), err
	})
	for _, get := range gets {
		i := get.Items[0]
		if views[i] = get.Value; get.Err != nil {
			views[i] = volumes.NodeView{Key: queries[i].Node, Err: get.Err}
		}
	}
	for i := range views {
		d.resolve(ctx, gate.Read, &views[i], queries[i].Volumes)
	}
	return views, nil
}

// scanZone fills in the views of the nodes that a listing shows, and takes them
// out of unseen.
func (d *Driver) scanZone(ctx context.Context, gate *volumes.Gate, zone zoneRef, unseen map[string]int, views []volumes.NodeView) error {
	known, _ := d.zonePages.get(zone)
	read, lastFound := 0, 0
	// A page that saved calls earns the next one. Otherwise the pages left are
	// weighed against the gets; beyond the known pages, expect as many again as
	// have been read, which keeps the cost within about twice the best.
	worthListing := func() bool {
		left := known - read
		if left <= 0 {
			left = max(read, 1)
		}
		return len(unseen) > left || len(unseen) > 1 && lastFound > 1
	}
	if !worthListing() {
		return nil
	}
	mask := listMask(instanceFields...)
	return batching.Pages(ctx, func(ctx context.Context, token string) (string, error) {
		page, err := d.api.instancePage(ctx, gate.Read, zone, mask, token)
		if err != nil {
			return "", err
		}
		lastFound = 0
		for _, vm := range page.GetItems() {
			if i, ok := unseen[vm.GetName()]; ok {
				views[i] = d.viewOf(nodeRef{zone, vm.GetName()}, vm)
				delete(unseen, vm.GetName())
				lastFound++
			}
		}
		if read++; page.GetNextPageToken() == "" {
			d.zonePages.put(zone, read)
		} else if read >= known {
			d.zonePages.put(zone, read+1)
		}
		if !worthListing() {
			return "", nil
		}
		return page.GetNextPageToken(), nil
	})
}

var errNoScope = backoff.Mark(errors.New("gcepd: listing needs Options.Scope.Project"), backoff.Permanent)

// List reads the instances in Options.Scope. Labels are matched here, since GCE
// charges a small, fixed quota for filters that discard much.
func (d *Driver) List(ctx context.Context, gate *volumes.Gate) ([]volumes.NodeView, error) {
	if d.scope.Project == "" {
		return nil, errNoScope
	}
	if len(d.scope.Zones) == 0 {
		return d.listProject(ctx, gate)
	}
	var views []volumes.NodeView
	var errs []error
	for _, zone := range batching.Chunks(ctx, d.scope.Zones, 1, fanOut, func(ctx context.Context, zone []string) ([]volumes.NodeView, error) {
		return d.listZone(ctx, gate, zoneRef{d.scope.Project, zone[0]})
	}) {
		views = append(views, zone.Value...)
		if zone.Err != nil {
			errs = append(errs, volumes.NewError(nil, "zone "+zone.Items[0]+": "+zone.Err.Error(), zone.Err))
		}
	}
	if len(errs) > 1 {
		all := errors.Join(errs...)
		return views, volumes.NewError(nil, strings.ReplaceAll(all.Error(), "\n", "; "), all)
	}
	return views, errors.Join(errs...)
}

func (d *Driver) listZone(ctx context.Context, gate *volumes.Gate, zone zoneRef) ([]volumes.NodeView, error) {
	fields := instanceFields
	if len(d.scope.Labels) > 0 {
		fields = append(slices.Clip(fields), "labels")
	}
	found := listing{}
	err := batching.Pages(ctx, func(ctx context.Context, token string) (string, error) {
		page, err := d.api.instancePage(ctx, gate.Read, zone, listMask(fields...), token)
		d.collect(found, zone, page.GetItems())
		if isPartial(page.GetWarning()) {
			return "", errPartial(nil)
		}
		return page.GetNextPageToken(), err
	})
	return found.views(), err
}

// listProject reads every zone at once. A zone that is down does not fail the
// call; it is only named in the reply.
func (d *Driver) listProject(ctx context.Context, gate *volumes.Gate) ([]volumes.NodeView, error) {
	found, unreachable, partial := listing{}, map[string]bool{}, false
	err := batching.Pages(ctx, func(ctx context.Context, token string) (string, error) {
		page, err := d.api.aggregatedPage(ctx, gate.Read, d.scope.Project, token)
		partial = partial || isPartial(page.GetWarning())
		for _, scope := range page.GetUnreachables() {
			unreachable[lastSegment(scope)] = true
		}
		for scope, list := range page.GetItems() {
			if isPartial(list.GetWarning()) {
				unreachable[lastSegment(scope)] = true
			}
			d.collect(found, zoneRef{d.scope.Project, lastSegment(scope)}, list.GetInstances())
		}
		return page.GetNextPageToken(), err
	})
	if err == nil && (partial || len(unreachable) > 0) {
		err = errPartial(slices.Sorted(maps.Keys(unreachable)))
	}
	return found.views(), err
}

func errPartial(zones []string) error {
	message := "the listing is incomplete"
	if len(zones) > 0 {
		message += ": could not reach " + strings.Join(zones, ", ")
	}
	return backoff.Mark(volumes.NewError(nil, message, nil), backoff.Transient)
}

// listing has each node once, however often the pages repeat it.
type listing map[volumes.NodeKey]volumes.NodeView

func (l listing) views() []volumes.NodeView { return slices.Collect(maps.Values(l)) }

func (d *Driver) collect(into listing, zone zoneRef, vms []*computepb.Instance) {
	for _, vm := range vms {
		if hasLabels(vm, d.scope.Labels) {
			view := d.viewOf(nodeRef{zone, vm.GetName()}, vm)
			into[view.Key] = view
		}
	}
}

func hasLabels(vm *computepb.Instance, labels map[string]string) bool {
	for key, want := range labels {
		if got, ok := vm.GetLabels()[key]; !ok || got != want {
			return false
		}
	}
	return true
}

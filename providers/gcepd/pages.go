package gcepd

import (
	"context"
	"net/http"
	"strings"

	compute "cloud.google.com/go/compute/apiv1"
	"cloud.google.com/go/compute/apiv1/computepb"
	"google.golang.org/api/option"
)

// pageSize is the most that a list call returns.
const pageSize = 500

// bound returns the options for an SDK client whose requests end with ctx. The
// SDK's list calls never pass their context to the HTTP request, so each page is
// fetched by a throwaway client, which shares the connections and credentials.
func (a *api) bound(ctx context.Context) []option.ClientOption {
	client := &http.Client{
		Transport: boundTransport{ctx, a.http},
		// The inner client has already followed any redirect that it should.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return []option.ClientOption{option.WithHTTPClient(client), option.WithEndpoint(a.endpoint)}
}

type boundTransport struct {
	ctx    context.Context
	client *http.Client
}

func (t boundTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.client.Do(r.Clone(t.ctx))
}

func (a *api) instancePage(ctx context.Context, read readFunc, zone zoneRef, mask, token string) (*computepb.InstanceList, error) {
	call := newCall("instances.list", readQuota, zone.project, zone.region())
	return fetch(ctx, read, call, func(ctx context.Context) (*computepb.InstanceList, error) {
		client, err := compute.NewInstancesRESTClient(ctx, a.bound(ctx)...)
		if err != nil {
			return nil, err
		}
		it := client.List(withMask(ctx, mask), &computepb.ListInstancesRequest{Project: zone.project, Zone: zone.zone}, noRetry)
		_, _, err = it.InternalFetch(pageSize, token)
		page, _ := it.Response.(*computepb.InstanceList)
		return page, err
	})
}

// aggregatedPage has no mask: how one reaches into a map is not documented for
// Compute, and a wrong one would silently drop every instance.
func (a *api) aggregatedPage(ctx context.Context, read readFunc, project, token string) (*computepb.InstanceAggregatedList, error) {
	call := newCall("instances.aggregatedList", readQuota, project, "global")
	return fetch(ctx, read, call, func(ctx context.Context) (*computepb.InstanceAggregatedList, error) {
		client, err := compute.NewInstancesRESTClient(ctx, a.bound(ctx)...)
		if err != nil {
			return nil, err
		}
		it := client.AggregatedList(ctx, &computepb.AggregatedListInstancesRequest{Project: project}, noRetry)
		_, _, err = it.InternalFetch(pageSize, token)
		page, _ := it.Response.(*computepb.InstanceAggregatedList)
		return page, err
	})
}

// operationPage lists a zone's pending operations or, unfiltered, all of them,
// newest first.
func (a *api) operationPage(ctx context.Context, read readFunc, zone zoneRef, filtered bool, token string) (*computepb.OperationList, error) {
	call := newCall("zoneOperations.list", readQuota, zone.project, zone.region())
	request := &computepb.ListZoneOperationsRequest{Project: zone.project, Zone: zone.zone}
	if filtered {
		call, request.Filter = call.drawing(call.perMinute(filterQuota)), new("status != DONE")
	} else {
		request.OrderBy = new("creationTimestamp desc")
	}
	return fetch(ctx, read, call, func(ctx context.Context) (*computepb.OperationList, error) {
		client, err := compute.NewZoneOperationsRESTClient(ctx, a.bound(ctx)...)
		if err != nil {
			return nil, err
		}
		it := client.List(withMask(ctx, listMask(operationFields...)), request, noRetry)
		_, _, err = it.InternalFetch(pageSize, token)
		page, _ := it.Response.(*computepb.OperationList)
		return page, err
	})
}

// diskPage lists disks that share a project and a place, by name.
func (a *api) diskPage(ctx context.Context, read readFunc, disks []diskRef) ([]*computepb.Disk, error) {
	names := make([]string, len(disks))
	for i, disk := range disks {
		names[i] = disk.name
	}
	filter, first := new(`name eq "(`+strings.Join(names, "|")+`)"`), disks[0]
	call := diskCall(first, "list")
	return fetch(ctx, read, call.drawing(call.perMinute(filterQuota)), func(ctx context.Context) ([]*computepb.Disk, error) {
		var it *compute.DiskIterator
		if ctx = withMask(ctx, listMask(diskFields...)); first.regional {
			client, err := compute.NewRegionDisksRESTClient(ctx, a.bound(ctx)...)
			if err != nil {
				return nil, err
			}
			it = client.List(ctx, &computepb.ListRegionDisksRequest{Project: first.project, Region: first.place, Filter: filter}, noRetry)
		} else {
			client, err := compute.NewDisksRESTClient(ctx, a.bound(ctx)...)
			if err != nil {
				return nil, err
			}
			it = client.List(ctx, &computepb.ListDisksRequest{Project: first.project, Zone: first.place, Filter: filter}, noRetry)
		}
		page, _, err := it.InternalFetch(pageSize, "")
		return page, err
	})
}

// isPartial reports whether a list's warning means that items may be missing.
func isPartial(warning *computepb.Warning) bool {
	switch warning.GetCode() {
	case "UNREACHABLE", "PARTIAL_SUCCESS":
		return true
	}
	return false
}

package gcepd

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	compute "cloud.google.com/go/compute/apiv1"
	"cloud.google.com/go/compute/apiv1/computepb"
	"github.com/googleapis/gax-go/v2"
	"github.com/googleapis/gax-go/v2/callctx"
	"google.golang.org/api/option"
	"google.golang.org/api/option/internaloption"
	httptransport "google.golang.org/api/transport/http"

	"github.com/attachkit/attachkit/volumes"
)

// waitTimeout is above the two minutes for which zoneOperations.wait holds.
const waitTimeout = 150 * time.Second

// noRetry turns off the SDK's retries, which for a get are unbounded and hide
// the server's error.
var noRetry = gax.WithRetry(func() gax.Retryer { return nil })

// Field masks. The code works the same if the server ignores them.
var (
	instanceFields = []string{
		"name", "id", "status", "selfLink", "machineType",
		"disks.source", "disks.deviceName", "disks.mode", "disks.boot", "disks.type", "disks.autoDelete", "disks.diskSizeGb",
	}
	diskFields      = []string{"name", "selfLink", "users", "replicaZones"}
	operationFields = []string{"name", "status", "operationType", "targetLink", "clientOperationId", "insertTime"}

	instanceMask = strings.Join(instanceFields, ",")
	diskMask     = strings.Join(diskFields, ",")
)

// listMask keeps nextPageToken, without which a listing ends silently at its
// first page.
func listMask(fields ...string) string {
	return "nextPageToken,warning,items." + strings.Join(fields, ",items.")
}

func withMask(ctx context.Context, mask string) context.Context {
	return callctx.SetHeaders(ctx, callctx.XGoogFieldMaskHeader, mask)
}

// readFunc is a Gate's Read or Poll.
type readFunc func(context.Context, volumes.Call, func(context.Context) error) error

// api is the SDK with its traps closed. Each method makes one wire request,
// through the gate, and returns a classified error.
type api struct {
	http     *http.Client
	endpoint string

	instances   *compute.InstancesClient
	operations  *compute.ZoneOperationsClient
	disks       *compute.DisksClient
	regionDisks *compute.RegionDisksClient
}

// newAPI builds the HTTP client as the SDK would, since listings need to wrap it.
func newAPI(ctx context.Context, opts []option.ClientOption) (*api, error) {
	if slices.Contains(opts, nil) {
		return nil, errors.New("a client option is nil")
	}
	client, endpoint, err := httptransport.NewClient(ctx, append([]option.ClientOption{
		internaloption.WithDefaultEndpointTemplate("https://compute.UNIVERSE_DOMAIN"),
		internaloption.WithDefaultMTLSEndpoint("https://compute.mtls.googleapis.com"),
		internaloption.WithDefaultUniverseDomain("googleapis.com"),
		internaloption.WithDefaultAudience("https://compute.googleapis.com/"),
		internaloption.WithDefaultScopes(compute.DefaultAuthScopes()...),
		internaloption.EnableNewAuthLibrary(),
	}, opts...)...)
	if err != nil {
		return nil, err
	}
	// The older Go client wants the version in the endpoint; this one adds it.
	endpoint = strings.TrimSuffix(strings.TrimSuffix(endpoint, "/"), "/compute/v1")
	a := &api{http: client, endpoint: endpoint}
	shared := []option.ClientOption{option.WithHTTPClient(client), option.WithEndpoint(endpoint)}
	var errs [4]error
	a.instances, errs[0] = compute.NewInstancesRESTClient(ctx, shared...)
	a.operations, errs[1] = compute.NewZoneOperationsRESTClient(ctx, shared...)
	a.disks, errs[2] = compute.NewDisksRESTClient(ctx, shared...)
	a.regionDisks, errs[3] = compute.NewRegionDisksRESTClient(ctx, shared...)
	return a, errors.Join(errs[:]...)
}

// fetch sends one read and classifies its error.
func fetch[T any](ctx context.Context, read readFunc, call call, send func(context.Context) (T, error)) (reply T, err error) {
	err = read(ctx, call.Call, func(ctx context.Context) (err error) {
		reply, err = send(ctx)
		return call.classify(err)
	})
	return reply, err
}

// getInstance returns nil, and no error, for an instance that does not exist.
func (a *api) getInstance(ctx context.Context, read readFunc, node nodeRef) (*computepb.Instance, error) {
	call := newCall("instances.get", readQuota, node.project, node.region()).on(node)
	return fetch(ctx, read, call, func(ctx context.Context) (*computepb.Instance, error) {
		request := &computepb.GetInstanceRequest{Project: node.project, Zone: node.zone, Instance: node.name}
		vm, err := a.instances.Get(withMask(ctx, instanceMask), request, noRetry)
		switch {
		case isAbsent(err, "instances"):
			return nil, nil
		case err == nil && vm.GetName() != node.name:
			return nil, errors.New("instances.get did not return the instance asked for")
		}
		return vm, err
	})
}

// getDisk returns nil, and no error, for a disk that does not exist.
func (a *api) getDisk(ctx context.Context, read readFunc, ref diskRef) (*computepb.Disk, error) {
	return fetch(ctx, read, diskCall(ref, "get"), func(ctx context.Context) (disk *computepb.Disk, err error) {
		if ctx = withMask(ctx, diskMask); ref.regional {
			disk, err = a.regionDisks.Get(ctx, &computepb.GetRegionDiskRequest{Project: ref.project, Region: ref.place, Disk: ref.name}, noRetry)
		} else {
			disk, err = a.disks.Get(ctx, &computepb.GetDiskRequest{Project: ref.project, Zone: ref.place, Disk: ref.name}, noRetry)
		}
		switch {
		case isAbsent(err, "disks"):
			return nil, nil
		case err == nil && disk.GetName() != ref.name:
			return nil, errors.New("disks.get did not return the disk asked for")
		}
		return disk, err
	})
}

func diskCall(ref diskRef, verb string) call {
	if ref.regional {
		return newCall("regionDisks."+verb, readQuota, ref.project, ref.place)
	}
	return newCall("disks."+verb, readQuota, ref.project, regionOf(ref.place))
}

func waitCall(node nodeRef) call {
	call := newCall("zoneOperations.wait", waitQuota, node.project, node.region()).on(node)
	call.Timeout = waitTimeout
	return call
}

// waitOperation may return early with the operation not done. A failed operation
// is no error here.
func (a *api) waitOperation(ctx context.Context, read readFunc, node nodeRef, name string) (*computepb.Operation, error) {
	return fetch(ctx, read, waitCall(node), func(ctx context.Context) (*computepb.Operation, error) {
		return a.operations.Wait(ctx, &computepb.WaitZoneOperationRequest{Project: node.project, Zone: node.zone, Operation: name}, noRetry)
	})
}

func (a *api) getOperation(ctx context.Context, read readFunc, node nodeRef, name string) (*computepb.Operation, error) {
	call := newCall("zoneOperations.get", readQuota, node.project, node.region()).on(node)
	return fetch(ctx, read, call, func(ctx context.Context) (*computepb.Operation, error) {
		return a.operations.Get(ctx, &computepb.GetZoneOperationRequest{Project: node.project, Zone: node.zone, Operation: name}, noRetry)
	})
}

func writeCall(node nodeRef, action volumes.Action) call {
	call := newCall("instances."+string(action)+"Disk", writeQuota, node.project, node.region())
	return call.on(node).drawing(call.scope(operationsQuota), resourceScope(node.key()))
}

// mutate sends an attach or a detach. Its caller is inside the gate.
func (a *api) mutate(ctx context.Context, node nodeRef, m mutation, requestID string) (*computepb.Operation, error) {
	var op *compute.Operation
	var err error
	if m.action == volumes.ActionDetach {
		op, err = a.instances.DetachDisk(ctx, &computepb.DetachDiskInstanceRequest{
			Project: node.project, Zone: node.zone, Instance: node.name, DeviceName: m.device, RequestId: &requestID,
		}, noRetry)
	} else {
		mode := computepb.AttachedDisk_READ_WRITE
		if m.readOnly {
			mode = computepb.AttachedDisk_READ_ONLY
		}
		request := &computepb.AttachDiskInstanceRequest{
			Project: node.project, Zone: node.zone, Instance: node.name, RequestId: &requestID,
			AttachedDiskResource: &computepb.AttachedDisk{Source: new(string(m.disk.key())), DeviceName: &m.device, Mode: new(mode.String())},
		}
		if m.force {
			request.ForceAttach = new(true) // The field of this name in the body is ignored.
		}
		op, err = a.instances.AttachDisk(ctx, request, noRetry)
	}
	if err != nil {
		return nil, err
	}
	if !isLabel(op.Proto().GetName()) && !isDone(op.Proto()) {
		return nil, errors.New("the reply names no operation")
	}
	return op.Proto(), nil
}

func isDone(op *computepb.Operation) bool { return op.GetStatus() == computepb.Operation_DONE }

package main

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	compute "cloud.google.com/go/compute/apiv1"
	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/internal/sim/gcesim"
	"github.com/attachkit/attachkit/volumes"
)

const (
	gceRoundTrip = 100 * time.Millisecond
	gceOperation = 10 * time.Second
	// The quotas are for one region, and the first three for one minute.
	gceReads, gceWrites, gceWaits = 1500, 1500, 750
	gceConcurrentOperations       = 500
	gcePageSize                   = 500
)

var gceCloud = cloud{
	name: "GCE",
	lacks: func(b baseline, v verb) string {
		switch {
		case b == perNode && v != verify:
			return noBulkWrite
		case b == sdkDefaults && v == verify:
			return noWaiterInVerify
		}
		return ""
	},
	open: func(scenario) world {
		return gceWorld{gcesim.New(&gcesim.Options{
			RoundTrip: gceRoundTrip, OperationTime: gceOperation, PageSize: gcePageSize,
			ReadQuota: gceReads, WriteQuota: gceWrites, WaitQuota: gceWaits, ConcurrentOperations: gceConcurrentOperations,
		})}
	},
}

type gceWorld struct{ *gcesim.Cloud }

func gceZone(n int) string { return gcesim.Zones()[n%len(gcesim.Zones())] }

func (w gceWorld) addNode(n int) volumes.NodeID {
	return w.CreateNode(gcesim.NodeSpec{Name: fmt.Sprint("node-", n), Zone: gceZone(n)})
}

func (w gceWorld) addVolume(n int, name string) volumes.VolumeID {
	return w.CreateDisk(gcesim.DiskSpec{Name: name, Zone: gceZone(n)})
}

func (w gceWorld) driver() (volumes.Driver, error) { return w.NewDriver() }

func (w gceWorld) startNeighbour(ctx context.Context) {
	everyPeriod(ctx, time.Minute, func() {
		for quota, size := range map[gcesim.Quota]int{gcesim.Reads: gceReads, gcesim.Writes: gceWrites, gcesim.Waits: gceWaits} {
			w.UseQuota(gcesim.Project, gcesim.Region, quota, size/2)
		}
	})
}

// floor has one list for each page of each zone, and one write for each disk,
// which arrives the moment that the minute's quota and the region have room.
func (gceWorld) floor(j job, _ int) cost {
	inZone := map[string]int{}
	for n := range j.nodes {
		inZone[gceZone(n)]++
	}
	reads, longest := 0, 0
	for _, nodes := range inZone {
		reads, longest = reads+ceilDiv(nodes, gcePageSize), max(longest, ceilDiv(nodes, gcePageSize))
	}
	if j.verb == verify {
		return cost{calls: reads, time: time.Duration(longest) * gceRoundTrip}
	}
	perMinute := gceWrites
	if j.storm {
		perMinute /= 2
	}
	ends := make([]time.Duration, j.nodes*j.perNode)
	for i := range ends {
		arrives := max(gceRoundTrip/2, time.Duration(i/perMinute)*time.Minute-startOffset)
		if i >= gceConcurrentOperations {
			arrives = max(arrives, ends[i-gceConcurrentOperations])
		}
		ends[i] = arrives + gceOperation
	}
	return cost{calls: len(ends) + reads, time: ends[len(ends)-1] + gceRoundTrip/2}
}

func (w gceWorld) connect(ctx context.Context, b baseline, _ []volumes.Query) (sdk, error) {
	s := &computeSDK{baseline: b}
	var errs [3]error
	s.instances, errs[0] = compute.NewInstancesRESTClient(ctx, w.ClientOptions()...)
	s.disks, errs[1] = compute.NewDisksRESTClient(ctx, w.ClientOptions()...)
	s.operations, errs[2] = compute.NewZoneOperationsRESTClient(ctx, w.ClientOptions()...)
	return s, errors.Join(errs[:]...)
}

type computeSDK struct {
	baseline   baseline
	instances  *compute.InstancesClient
	disks      *compute.DisksClient
	operations *compute.ZoneOperationsClient
}

// zoneAndName splits "projects/P/zones/Z/instances/N".
func zoneAndName(node volumes.NodeID) (zone, name string) {
	parts := strings.Split(string(node), "/")
	return parts[3], parts[5]
}

func (s *computeSDK) holds(ctx context.Context, q volumes.Query) (bool, error) {
	zone, name := zoneAndName(q.Node)
	if s.baseline == perVolume {
		disk, err := s.disks.Get(ctx, &computepb.GetDiskRequest{Project: gcesim.Project, Zone: zone, Disk: path.Base(string(q.Volumes[0]))})
		return len(disk.GetUsers()) == 1 && strings.HasSuffix(disk.GetUsers()[0], string(q.Node)), err
	}
	vm, err := s.instances.Get(ctx, &computepb.GetInstanceRequest{Project: gcesim.Project, Zone: zone, Instance: name})
	var sources []volumes.VolumeID
	for _, disk := range vm.GetDisks() {
		_, source, _ := strings.Cut(disk.GetSource(), "/compute/v1/")
		sources = append(sources, volumes.VolumeID(source))
	}
	return containsAll(sources, q.Volumes), err
}

// start takes a disk's name for its device's, with no read.
func (s *computeSDK) start(ctx context.Context, v verb, q volumes.Query) (wait func(context.Context) error, err error) {
	zone, name := zoneAndName(q.Node)
	source := string(q.Volumes[0])
	var op *compute.Operation
	if v == detach {
		op, err = s.instances.DetachDisk(ctx, &computepb.DetachDiskInstanceRequest{
			Project: gcesim.Project, Zone: zone, Instance: name, DeviceName: path.Base(source),
		})
	} else {
		op, err = s.instances.AttachDisk(ctx, &computepb.AttachDiskInstanceRequest{
			Project: gcesim.Project, Zone: zone, Instance: name,
			AttachedDiskResource: &computepb.AttachedDisk{Source: &source, DeviceName: new(path.Base(source))},
		})
	}
	if s.baseline == sdkDefaults {
		return func(ctx context.Context) error { return op.Wait(ctx) }, err
	}
	return func(ctx context.Context) error {
		ended, err := s.operations.Wait(ctx, &computepb.WaitZoneOperationRequest{Project: gcesim.Project, Zone: zone, Operation: op.Name()})
		if err == nil && ended.GetStatus() != computepb.Operation_DONE {
			return errors.New("the operation is still running")
		}
		return err
	}, err
}

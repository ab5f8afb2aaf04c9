package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/internal/sim/gcesim"
	"github.com/attachkit/attachkit/internal/sim/vspheresim"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// cloud is one provider and the model of its API.
type cloud struct {
	// id is the name that flags and published figures use.
	id, title string
	roundTrip time.Duration
	usual     span
	// timeout and workers are the sidecar's, from the production driver's manifest.
	timeout time.Duration
	workers int
	peer    *peer
	limits  limits
	// open makes a simulator. It is called inside a synctest bubble.
	open func(w workload, roundTrip time.Duration, times volumestest.Durations) world
}

func (c *cloud) roundTripIn(w workload) time.Duration { return cmp.Or(w.roundTrip, c.roundTrip) }

func (c *cloud) workersIn(w workload) int { return cmp.Or(w.workers, c.workers) }

// world is one simulator, laid out as a cluster.
type world struct {
	volumestest.Simulator
	// addNode creates the cluster's nth node, and addVolume a volume that fits it.
	// If they are nil, the simulator's own layout serves.
	addNode   func(n int) volumes.NodeID
	addVolume func(n int, name string) volumes.VolumeID
	// startNeighbour takes half of each rate quota's refill until ctx ends.
	startNeighbour func(ctx context.Context)
	// zones is how many zones the nodes take turns in, if there are several.
	zones int
}

var clouds = []*cloud{aws, azure, gce, vsphere, vsphereBatch, vspherePaths}

const (
	ebsReadBurst, ebsReadRefill   = 100, 20.0
	ebsWriteBurst, ebsWriteRefill = 50, 5.0
)

var aws = &cloud{
	id: "aws", title: "AWS", peer: ebsDriver,
	roundTrip: 100 * time.Millisecond, usual: span{time.Second, 4 * time.Second}, timeout: 6 * time.Minute, workers: 100,
	limits: limits{
		writeBurst: ebsWriteBurst, writeRefill: ebsWriteRefill,
		reads: func(nodes int) (calls, inARow int) { return ceilDiv(nodes, 1000), 1 },
		release: func(n int, share float64) time.Duration {
			return time.Duration(float64(max(0, n+1-ebsWriteBurst)) / (ebsWriteRefill * share) * float64(time.Second))
		},
	},
	open: func(_ workload, roundTrip time.Duration, times volumestest.Durations) world {
		sim := ebssim.New(ebssim.Options{
			RoundTrip: roundTrip,
			Reads:     ebssim.Bucket{Size: ebsReadBurst, Refill: ebsReadRefill},
			Writes:    ebssim.Bucket{Size: ebsWriteBurst, Refill: ebsWriteRefill},
			Outcome:   func(ebssim.Operation) ebssim.Outcome { return ebssim.Outcome{Takes: times.Next()} },
		})
		return world{Simulator: sim, startNeighbour: func(context.Context) {
			sim.Configure(func(opts *ebssim.Options) {
				opts.Reads.Neighbour, opts.Writes.Neighbour = ebsReadRefill/2, ebsWriteRefill/2
			})
		}}
	},
}

const (
	azureSetSize, azurePageSize = 100, 50
	// Resource Manager's buckets gain this much each second.
	azureReadRefill, azureWriteRefill = 25, 10
)

var azure = &cloud{
	id: "azure", title: "Azure", peer: azureDiskDriver,
	roundTrip: 100 * time.Millisecond, usual: span{4 * time.Second, 13 * time.Second}, timeout: 20 * time.Minute, workers: 1000,
	limits: limits{
		bulkWrites: true,
		reads: func(nodes int) (calls, inARow int) {
			inARow = ceilDiv(min(nodes, azureSetSize), azurePageSize)
			return nodes/azureSetSize*inARow + ceilDiv(nodes%azureSetSize, azurePageSize), inARow
		},
	},
	open: func(w workload, roundTrip time.Duration, times volumestest.Durations) world {
		// The node plugin reports names. A program that calls the client has resource IDs.
		sim := azuresim.New(azuresim.Options{RoundTrip: roundTrip, OperationTimes: times, PageSize: azurePageSize, NodeNames: !w.bulk})
		return world{
			Simulator: sim,
			addNode: func(n int) volumes.NodeID {
				return sim.AddVM(azuresim.VMSpec{Kind: azuresim.Uniform, ScaleSet: fmt.Sprint("pool", n/azureSetSize)})
			},
			startNeighbour: func(ctx context.Context) {
				odd := 0
				everyPeriod(ctx, time.Second, func() {
					odd = 1 - odd
					sim.Spend((azureReadRefill+odd)/2, azureWriteRefill/2)
				})
			},
		}
	},
}

const (
	// The quotas are for one region, and the first three for one minute.
	gceReads, gceWrites, gceWaits = 1500, 1500, 750
	gceConcurrentOperations       = 500
	gcePageSize                   = 500
)

var gce = &cloud{
	id: "gce", title: "GCE", peer: gcePDDriver,
	roundTrip: 100 * time.Millisecond, usual: span{5 * time.Second, 15 * time.Second}, timeout: 250 * time.Second, workers: 100,
	limits: limits{
		concurrent: gceConcurrentOperations,
		reads: func(nodes int) (calls, inARow int) {
			zones := len(gcesim.Zones())
			for zone := range zones {
				calls += ceilDiv(ceilDiv(nodes-zone, zones), gcePageSize)
			}
			return calls, ceilDiv(ceilDiv(nodes, zones), gcePageSize)
		},
		release: func(n int, share float64) time.Duration {
			return max(0, time.Duration(n/int(gceWrites*share))*time.Minute-startOffset)
		},
	},
	open: func(w workload, roundTrip time.Duration, times volumestest.Durations) world {
		sim := gcesim.New(&gcesim.Options{
			RoundTrip: roundTrip, OperationTimes: times, PageSize: gcePageSize,
			ReadQuota: gceReads, WriteQuota: gceWrites, WaitQuota: gceWaits, ConcurrentOperations: gceConcurrentOperations,
		})
		zones := gcesim.Zones()
		if w.story != nil {
			zones = zones[:1] // A pod's volumes can then follow it to any node.
		}
		return world{
			Simulator: sim, zones: len(zones),
			addNode: func(n int) volumes.NodeID {
				return sim.CreateNode(gcesim.NodeSpec{Name: fmt.Sprint("node-", n), Zone: zones[n%len(zones)]})
			},
			addVolume: func(n int, name string) volumes.VolumeID {
				return sim.CreateDisk(gcesim.DiskSpec{Name: name, Zone: zones[n%len(zones)]})
			},
			startNeighbour: func(ctx context.Context) {
				everyPeriod(ctx, time.Minute, func() {
					for quota, size := range map[gcesim.Quota]int{gcesim.Reads: gceReads, gcesim.Writes: gceWrites, gcesim.Waits: gceWaits} {
						sim.UseQuota(gcesim.Project, gcesim.Region, quota, size/2)
					}
				})
			},
		}
	},
}

var (
	vsphere      = vCenter("vsphere", "vSphere 8, CNS", vsphereDriver, vspheresim.Options{CNS: true})
	vsphereBatch = vCenter("vsphere-batch", "vSphere 9.1, CNS", nil, vspheresim.Options{CNS: true, APIVersion: batchVersion})
	vspherePaths = vCenter("vsphere-paths", "vSphere, paths", nil, vspheresim.Options{})
)

// batchVersion is the first whose CNS attaches several volumes in one task.
const batchVersion = "9.1.0.0"

// vCenter documents no rate limit. This one is the model's own, and applies only
// with a neighbour, so that it has something to take.
const vsphereCallsPerSecond = 400

func vCenter(id, title string, recorded *peer, base vspheresim.Options) *cloud {
	return &cloud{
		id: id, title: title, peer: recorded,
		roundTrip: 20 * time.Millisecond, usual: span{time.Second, 3 * time.Second}, timeout: 5 * time.Minute, workers: 100,
		limits: limits{
			bulkWrites: !base.CNS || base.APIVersion == batchVersion, singleDetaches: base.CNS, oneAtATime: true,
			reads: func(int) (calls, inARow int) { return 1, 1 },
		},
		open: func(w workload, roundTrip time.Duration, times volumestest.Durations) world {
			opts := base
			opts.RoundTrip, opts.OperationTimes, opts.FewDevices = roundTrip, times, true
			opts.QueueCNSTasks = true // As for the peer.
			if w.neighbour {
				opts.CallsPerSecond = vsphereCallsPerSecond
			}
			sim := vspheresim.New(opts)
			return world{
				Simulator: sim,
				addNode: func(n int) volumes.NodeID {
					controllers := []vspheresim.ControllerKind{vspheresim.PVSCSI, vspheresim.PVSCSI}
					return sim.AddNodeWith(vspheresim.NodeSpec{Name: fmt.Sprint("node-", n), Controllers: controllers})
				},
				addVolume: func(_ int, name string) volumes.VolumeID {
					if base.CNS || w.bulk {
						return sim.AddVolume(name)
					}
					// A path that has been published before is a First Class Disk that CNS does not know.
					id := sim.AddVolumeWith(vspheresim.VolumeSpec{Name: name, Migrated: true, Protected: true})
					_ = sim.SetTracked(id, false) // It exists.
					return id
				},
				startNeighbour: func(ctx context.Context) {
					everyPeriod(ctx, time.Second, func() { sim.UseQuota(vsphereCallsPerSecond / 2) })
				},
			}
		},
	}
}

// everyPeriod calls fn now, and then at the start of each period of the clock.
func everyPeriod(ctx context.Context, period time.Duration, fn func()) {
	fn()
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(time.Until(time.Now().Truncate(period).Add(period))):
				fn()
			}
		}
	}()
}

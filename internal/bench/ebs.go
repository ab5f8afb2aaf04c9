package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/providers/ebs"
	"github.com/attachkit/attachkit/volumes"
)

const (
	ebsRoundTrip                  = 100 * time.Millisecond
	ebsShortest, ebsLongest       = time.Second, 4 * time.Second
	ebsReadBurst, ebsReadRefill   = 100, 20.0
	ebsWriteBurst, ebsWriteRefill = 50, 5.0
	ebsInstancesPerCall           = 1000
)

var ebsCloud = cloud{
	name: "AWS",
	lacks: func(b baseline, v verb) string {
		if b == perNode && v != verify {
			return noBulkWrite
		}
		return ""
	},
	open: func(scenario) world {
		return ebsWorld{ebssim.New(ebssim.Options{
			RoundTrip: ebsRoundTrip,
			Reads:     ebssim.Bucket{Size: ebsReadBurst, Refill: ebsReadRefill},
			Writes:    ebssim.Bucket{Size: ebsWriteBurst, Refill: ebsWriteRefill},
			Outcome:   func(op ebssim.Operation) ebssim.Outcome { return ebssim.Outcome{Takes: ebsOperation(op.Volume)} },
		})}
	},
}

// ebsOperation spreads operation times evenly, and gives each volume the same one
// whoever writes it.
func ebsOperation(volume string) time.Duration {
	sum := sha256.Sum256([]byte(volume))
	return ebsShortest + time.Duration(binary.BigEndian.Uint64(sum[:])%uint64(ebsLongest-ebsShortest))
}

type ebsWorld struct{ *ebssim.Cloud }

func (w ebsWorld) addNode(n int) volumes.NodeID { return w.AddNode(fmt.Sprint("node-", n)) }

func (w ebsWorld) addVolume(_ int, name string) volumes.VolumeID { return w.AddVolume(name) }

func (w ebsWorld) driver() (volumes.Driver, error) { return ebs.New(w.Client(), nil) }

func (w ebsWorld) startNeighbour(context.Context) {
	w.Configure(func(opts *ebssim.Options) {
		opts.Reads.Neighbour, opts.Writes.Neighbour = ebsReadRefill/2, ebsWriteRefill/2
	})
}

// floor has one write for each volume, each sent the moment that the bucket has
// a token, the slowest operations first.
func (ebsWorld) floor(j job, _ int) cost {
	reads := ceilDiv(j.nodes, ebsInstancesPerCall)
	if j.verb == verify {
		return cost{calls: reads, time: ebsRoundTrip}
	}
	var operations []time.Duration
	for _, q := range j.work {
		for _, id := range q.Volumes {
			operations = append(operations, ebsOperation(string(id)))
		}
	}
	slices.Sort(operations)
	slices.Reverse(operations)
	perToken := time.Duration(float64(time.Second) / ebsWriteRefill)
	if j.storm {
		perToken *= 2
	}
	var last time.Duration
	for i, takes := range operations {
		last = max(last, time.Duration(max(0, i+1-ebsWriteBurst))*perToken+takes)
	}
	return cost{calls: len(operations) + reads, time: last + ebsRoundTrip}
}

// connect gives each action a client, and so a retryer, of its own, since each
// has its own bucket.
func (w ebsWorld) connect(_ context.Context, b baseline, _ []volumes.Query) (sdk, error) {
	client := func() *ec2.Client {
		return w.Client(func(o *ec2.Options) {
			if b == sdkDefaults {
				o.Retryer = adaptive{retry.NewAdaptiveMode()}
			}
		})
	}
	return &ec2SDK{reads: client(), writes: client(), baseline: b, devices: map[volumes.VolumeID]string{}, used: map[volumes.NodeID]int{}}, nil
}

// adaptive is the SDK's adaptive mode with a microsecond added to each wait for a
// token. Without it a wait can round down to nothing, and virtual time stops.
type adaptive struct{ *retry.AdaptiveMode }

func (a adaptive) GetAttemptToken(ctx context.Context) (func(error) error, error) {
	return a.AdaptiveMode.GetAttemptToken(tickingContext{ctx})
}

// tickingContext lets time pass in Done, which the SDK calls once for each wait.
type tickingContext struct{ context.Context }

func (c tickingContext) Done() <-chan struct{} {
	time.Sleep(time.Microsecond)
	return c.Context.Done()
}

type ec2SDK struct {
	reads, writes *ec2.Client
	baseline      baseline

	mu      sync.Mutex
	devices map[volumes.VolumeID]string
	used    map[volumes.NodeID]int
}

func (s *ec2SDK) holds(ctx context.Context, q volumes.Query) (bool, error) {
	if s.baseline == perVolume {
		out, err := s.reads.DescribeVolumes(ctx, &ec2.DescribeVolumesInput{VolumeIds: []string{string(q.Volumes[0])}})
		if err != nil {
			return false, err
		}
		attachments := out.Volumes[0].Attachments
		return len(attachments) == 1 && aws.ToString(attachments[0].InstanceId) == string(q.Node), nil
	}
	out, err := s.reads.DescribeInstances(ctx, &ec2.DescribeInstancesInput{InstanceIds: []string{string(q.Node)}})
	if err != nil {
		return false, err
	}
	var mapped []volumes.VolumeID
	for _, mapping := range out.Reservations[0].Instances[0].BlockDeviceMappings {
		mapped = append(mapped, volumes.VolumeID(aws.ToString(mapping.Ebs.VolumeId)))
	}
	return containsAll(mapped, q.Volumes), nil
}

// device hands out names from memory, with no read.
func (s *ec2SDK) device(node volumes.NodeID, volume volumes.VolumeID) *string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.devices[volume] == "" {
		s.devices[volume] = fmt.Sprintf("/dev/xvdb%c", 'a'+s.used[node])
		s.used[node]++
	}
	return new(s.devices[volume])
}

func (s *ec2SDK) start(ctx context.Context, v verb, q volumes.Query) (wait func(context.Context) error, err error) {
	node, volume := string(q.Node), string(q.Volumes[0])
	describe := &ec2.DescribeVolumesInput{VolumeIds: []string{volume}}
	if v == detach {
		_, err = s.writes.DetachVolume(ctx, &ec2.DetachVolumeInput{InstanceId: &node, VolumeId: &volume})
		waiter := ec2.NewVolumeAvailableWaiter(s.reads, func(o *ec2.VolumeAvailableWaiterOptions) {
			if s.baseline != sdkDefaults {
				o.MinDelay, o.MaxDelay = quickPoll, quickPoll
			}
		})
		return func(ctx context.Context) error { return waiter.Wait(ctx, describe, patience) }, err
	}
	_, err = s.writes.AttachVolume(ctx, &ec2.AttachVolumeInput{InstanceId: &node, VolumeId: &volume, Device: s.device(q.Node, q.Volumes[0])})
	waiter := ec2.NewVolumeInUseWaiter(s.reads, func(o *ec2.VolumeInUseWaiterOptions) {
		if s.baseline != sdkDefaults {
			o.MinDelay, o.MaxDelay = quickPoll, quickPoll
		}
		// The waiter's own test is "in-use", which a volume is while still attaching.
		o.Retryable = func(_ context.Context, _ *ec2.DescribeVolumesInput, out *ec2.DescribeVolumesOutput, err error) (bool, error) {
			if err != nil {
				return false, err
			}
			attachments := out.Volumes[0].Attachments
			return len(attachments) == 0 || attachments[0].State != "attached", nil
		}
	})
	return func(ctx context.Context) error { return waiter.Wait(ctx, describe, patience) }, err
}

// Package ebs is the [volumes.Driver] for Amazon EBS volumes on EC2 instances.
//
// A verify reads 1,000 instances in one DescribeInstances call. Each attach or
// detach is one write, paced to EC2's token buckets, and all that are pending
// share one DescribeVolumes poll.
//
// EC2's reads are eventually consistent and can go back in time. A volume is
// therefore never called detached, nor a node gone, on the word of one read.
package ebs

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

const providerName = "ebs"

// Driver reaches the instances and volumes of one account in one region. Pass
// it to [volumes.New]; its methods are for the client to call.
type Driver struct {
	client    *ec2.Client
	region    string
	settings  settings
	directory directory
	ledger    ledger

	mu      sync.Mutex
	pollers map[*volumes.Gate]*poller // one for each client with an Apply running
}

var _ volumes.Driver = (*Driver)(nil)

// New returns a driver for the client's account and region. It does no I/O. The
// client's retry settings are ignored, since [volumes.Client] does the retrying.
func New(client *ec2.Client, opts *Options) (*Driver, error) {
	if client == nil {
		return nil, errors.New("ebs: the EC2 client is nil")
	}
	region := client.Options().Region
	if region == "" {
		return nil, errors.New("ebs: the EC2 client has no region; set AWS_REGION or use config.WithRegion")
	}
	resolved, err := resolve(opts, region)
	if err != nil {
		return nil, fmt.Errorf("ebs: %w", err)
	}
	return &Driver{client: client, region: region, settings: resolved, pollers: map[*volumes.Gate]*poller{}}, nil
}

// Info implements [volumes.Driver]. EC2 takes any number of writes to a node at
// once, so there are no caps. The publish context is the EBS CSI driver's.
func (d *Driver) Info() volumes.DriverInfo {
	return volumes.DriverInfo{
		Name:       providerName,
		LateEffect: lateEffect,
		PublishContext: func(a volumes.Attachment) map[string]string {
			return map[string]string{"devicePath": a.Device}
		},
	}
}

// Check implements [volumes.Driver]. EC2 has no read-only attach and no forced
// attach.
func (d *Driver) Check(intent volumes.Intent) error {
	switch {
	case intent.ReadOnly:
		return volumes.NewError(volumes.ErrUnsupported, "EBS has no read-only attachments; mount the volume read-only", nil)
	case intent.Force && intent.Action == volumes.ActionAttach:
		return volumes.NewError(volumes.ErrUnsupported, "EBS has no forced attach; force a detach from the holder first", nil)
	}
	_, err := attachOptions(intent)
	return err
}

// Locate implements [volumes.Driver]. An instance has only one key.
func (d *Driver) Locate(context.Context, *volumes.Gate, volumes.NodeKey) (volumes.Location, error) {
	return volumes.Location{}, nil
}

// Apply implements [volumes.Driver]. EC2 has no bulk write, so the changes run
// side by side, each to its own end.
func (d *Driver) Apply(ctx context.Context, gate *volumes.Gate, batch *volumes.Batch) error {
	p := d.joinPoller(gate)
	defer d.leavePoller(p)
	run := func(ctx context.Context, changes []*volumes.Change) (struct{}, error) {
		newJob(d, p, string(batch.Node()), changes[0]).run(ctx)
		return struct{}{}, nil
	}
	var errs []error
	for _, chunk := range batching.Chunks(ctx, batch.Open(), 1, 0, run) {
		errs = append(errs, chunk.Err)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return errors.Join(errs...)
}

// Release implements [volumes.Driver]. The driver holds nothing on the server,
// and no goroutine outlives the last Apply.
func (d *Driver) Release(context.Context, *volumes.Gate) error { return nil }

package ebs

import (
	"context"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/aws-sdk-go-v2/service/ec2/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

// action is one of the EC2 calls that the driver makes.
type action string

const (
	describeInstances action = "DescribeInstances"
	describeVolumes   action = "DescribeVolumes"
	attachVolume      action = "AttachVolume"
	detachVolume      action = "DetachVolume"
)

// EC2's limits on one call.
const (
	maxIDs          = 1000
	maxPageSize     = 1000
	maxFilterValues = 200
	maxFilterLength = 255
)

const (
	parallelChunks = 8
	readTimeout    = 30 * time.Second
)

// noRetries must be given to each call: on the client, the SDK would wrap
// RetryMaxAttempts around it again.
func noRetries(o *ec2.Options) { o.Retryer = aws.NopRetryer{} }

func filter(name string, values ...string) types.Filter {
	return types.Filter{Name: &name, Values: values}
}

// call describes a request that concerns the given nodes.
func (d *Driver) call(a action, nodes ...string) volumes.Call {
	call := volumes.Call{Op: string(a), Scopes: d.settings.scopes[a]}
	if len(nodes) == 1 {
		call.Node = volumes.NodeKey(nodes[0])
	}
	if a == describeInstances || a == describeVolumes {
		call.Timeout = readTimeout
	}
	return call
}

// errNoResultSet is for a 200 that is not EC2's answer, such as a proxy's empty
// body. The SDK decodes that as "nothing matched", which would mean "detached".
var errNoResultSet = problem(backoff.Transient, "the reply to a describe has no result set")

// readPages sends each page's request through the gate, and starts again once if
// EC2 refuses a token. fetch gets a nil token for a first page.
func readPages(ctx context.Context, gate *volumes.Gate, call volumes.Call, fetch func(ctx context.Context, token *string) (*string, error)) error {
	page := func(ctx context.Context, token string) (next string, err error) {
		err = gate.Read(ctx, call, func(ctx context.Context) error {
			var current *string
			if token != "" {
				current = &token
			}
			following, err := fetch(ctx, current)
			next = aws.ToString(following)
			return err
		})
		return next, err
	}
	err := batching.Pages(ctx, page)
	if codeOf(err) == codeBadPageToken {
		err = batching.Pages(ctx, page)
	}
	return err
}

// fetchInstances returns what it has read so far along with any error.
func (d *Driver) fetchInstances(ctx context.Context, gate *volumes.Gate, input ec2.DescribeInstancesInput, nodes ...string) (map[string]*instance, error) {
	found := make(map[string]*instance, len(nodes))
	input.IncludeManagedResources = aws.Bool(true) // A hidden instance would read as gone.
	err := readPages(ctx, gate, d.call(describeInstances, nodes...), func(ctx context.Context, token *string) (*string, error) {
		input.NextToken = token
		out, err := d.client.DescribeInstances(ctx, &input, noRetries)
		switch {
		case err != nil:
			return nil, classify(describeInstances, err)
		case out.Reservations == nil && aws.ToString(out.NextToken) == "":
			return nil, errNoResultSet
		}
		for _, reservation := range out.Reservations {
			for i := range reservation.Instances {
				read := newInstance(&reservation.Instances[i])
				found[read.id] = read
			}
		}
		return out.NextToken, nil
	})
	return found, err
}

// The filters that volumes are read by. A filter, unlike a list of IDs, is not
// failed by one that has been deleted.
const (
	byVolume   = "volume-id"
	byInstance = "attachment.instance-id"
)

// readVolumes reads the volumes that match any of the values. A value has an
// error unless its listing was complete.
func (d *Driver) readVolumes(ctx context.Context, gate *volumes.Gate, by string, values []string) (found map[string]*volume, failed map[string]error) {
	found, failed = map[string]*volume{}, map[string]error{}
	fetch := func(ctx context.Context, values []string) (map[string]*volume, error) {
		return d.fetchVolumes(ctx, gate, by, values)
	}
	for _, chunk := range batching.Chunks(ctx, values, maxFilterValues, parallelChunks, fetch) {
		if chunk.Err != nil {
			for _, value := range chunk.Items {
				failed[value] = chunk.Err
			}
			continue
		}
		for id, v := range chunk.Value {
			if earlier := found[id]; earlier != nil {
				// A shared volume can be in several chunks, read at different moments.
				v.attachments = append(v.attachments, earlier.attachments...)
			}
			found[id] = v
		}
	}
	return found, failed
}

func (d *Driver) fetchVolumes(ctx context.Context, gate *volumes.Gate, by string, values []string) (map[string]*volume, error) {
	call := d.call(describeVolumes)
	if by == byInstance {
		call = d.call(describeVolumes, values...)
	}
	found := map[string]*volume{}
	err := readPages(ctx, gate, call, func(ctx context.Context, token *string) (*string, error) {
		out, err := d.client.DescribeVolumes(ctx, &ec2.DescribeVolumesInput{
			Filters: []types.Filter{filter(by, values...)}, NextToken: token, IncludeManagedResources: aws.Bool(true),
		}, noRetries)
		switch {
		case err != nil:
			return nil, classify(describeVolumes, err)
		case out.Volumes == nil && aws.ToString(out.NextToken) == "":
			return nil, errNoResultSet
		}
		for i := range out.Volumes {
			read := newVolume(&out.Volumes[i])
			found[read.id] = read
		}
		return out.NextToken, nil
	})
	return found, err
}

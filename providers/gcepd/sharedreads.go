package gcepd

import (
	"context"
	"slices"
	"strconv"
	"time"

	"cloud.google.com/go/compute/apiv1/computepb"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// readKey is a resource for a shared read. A poll follows a write that was sent, so
// it sits out a cool-down that would fail another read.
type readKey[R comparable] struct {
	ref  R
	poll bool
}

func (k readKey[R]) group(name string) string { return name + " " + strconv.FormatBool(k.poll) }

func (k readKey[R]) through(gate *volumes.Gate) readFunc {
	if k.poll {
		return gate.Poll
	}
	return gate.Read
}

type readOptions struct {
	poll bool
	// listed lets the node be read in a list with others, when the region is busy.
	listed bool
}

// evenSpacing makes the default quota last a minute in a busy region, which has six
// series of shared reads: of instances and of disks, in each of its usual three zones.
const evenSpacing = 6 * time.Minute / defaultReads

// spacing returns the least time between the reads that a zone's writes share. It is
// zero while few nodes are changing.
func (d *Driver) spacing(node nodeRef) time.Duration {
	if d.attempts.nodesNear(node) <= fanOut {
		return 0
	}
	return evenSpacing
}

// readNode reads a node for a change to one volume, and returns the ID of its
// incarnation too. Concurrent callers share requests.
func (d *Driver) readNode(ctx context.Context, gate *volumes.Gate, node nodeRef, volume volumes.VolumeKey, opts readOptions) (volumes.NodeView, uint64, error) {
	var reading driverkit.Reading[*computepb.Instance]
	if spacing := d.spacing(node); opts.listed && spacing > 0 && d.refused.allowsByName(instancesCall(node.zoneRef)) {
		reading = d.zoneNodes.Read(ctx, gate, node, spacing)
		if !opts.poll && backoff.ClassOf(reading.Err) == backoff.Throttled {
			return volumes.NodeView{}, 0, reading.Err
		}
	}
	key := readKey[nodeRef]{node, opts.poll}
	if reading.Value == nil {
		if reading = d.nodes.Read(ctx, gate, key, 0); reading.Err != nil {
			return volumes.NodeView{}, 0, reading.Err
		}
	}
	view := d.viewOf(node, reading.Value)
	view.ReadAt = reading.Sent
	d.resolve(ctx, key.through(gate), &view, []volumes.VolumeKey{volume})
	return view, reading.Value.GetId(), view.Err
}

// getNode is the Fetch of Driver.nodes, whose groups have one key.
func (d *Driver) getNode(ctx context.Context, gate *volumes.Gate, keys []readKey[nodeRef]) map[readKey[nodeRef]]batching.Result[*computepb.Instance] {
	vm, err := d.conn.getInstance(ctx, keys[0].through(gate), keys[0].ref)
	return map[readKey[nodeRef]]batching.Result[*computepb.Instance]{keys[0]: {Value: vm, Err: err}}
}

// listNodes is the Fetch of Driver.zoneNodes. It never gets a node, so that one
// whose requests hang cannot hold up the others.
func (d *Driver) listNodes(ctx context.Context, gate *volumes.Gate, nodes []nodeRef) map[nodeRef]batching.Result[*computepb.Instance] {
	return driverkit.ReadParts(ctx, slices.Chunk(nodes, namesPerFilter), fanOut, func(ctx context.Context, nodes []nodeRef) (map[nodeRef]batching.Result[*computepb.Instance], error) {
		zone, names := nodes[0].zoneRef, make([]string, len(nodes))
		for i, node := range nodes {
			names[i] = node.name
		}
		results := map[nodeRef]batching.Result[*computepb.Instance]{}
		_, _, err := d.pager(gate, zone, nameFilter(names), names, func(name string, vm *computepb.Instance) {
			results[nodeRef{zone, name}] = batching.Result[*computepb.Instance]{Value: vm}
		})(ctx, "")
		return results, err
	})
}

package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	corelisters "k8s.io/client-go/listers/core/v1"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

var (
	errNilClient    = errors.New("kube: the client is nil")
	errNoPowerState = backoff.Mark(errors.New("the cloud gave no power state"), backoff.Transient)
)

// InstancesOptions tune [Instances]. The zero value of each field means its default.
type InstancesOptions struct {
	_ struct{}
	// MaxAge is how long after a bulk read its answers, failures included, are
	// reused. The default grows with the read: a minute per 500 nodes, which is
	// Azure's quota for listing a scale set, between 10 s and 2 minutes.
	MaxAge time.Duration
	// GracePeriod is how long after a Node's creation a missing instance is an
	// error rather than an answer, since clouds list new instances late. The
	// default is 5 minutes.
	GracePeriod time.Duration
	// Timeout bounds each read, since the node controllers set no deadline. The
	// default is one minute.
	Timeout time.Duration
}

// Instances has the InstanceExists and InstanceShutdown of k8s.io/cloud-provider's
// InstancesV2. The node controllers ask about one node at a time; Instances
// answers them all from one bulk read. It is safe for concurrent use.
type Instances struct {
	client *volumes.Client
	nodes  corelisters.NodeLister
	opts   InstancesOptions

	reading chan struct{} // holds a token during a bulk read

	mu sync.Mutex
	// snapshot differs from the client's MaxAge cache in two ways that keep a pass
	// at one read when the cloud is unwell: it holds failures, and ages from the
	// end of a read, however slow.
	snapshot map[volumes.NodeID]sighting
}

type sighting struct {
	state    volumes.NodeState
	instance volumes.Instance
	err      error
	expires  time.Time
}

// NewInstances returns an Instances. The lister tells it which nodes to read
// together. opts may be nil.
func NewInstances(client *volumes.Client, nodes corelisters.NodeLister, opts *InstancesOptions) (*Instances, error) {
	var o InstancesOptions
	if opts != nil {
		o = *opts
	}
	if client == nil {
		return nil, errNilClient
	}
	if nodes == nil {
		return nil, errors.New("kube: the node lister is nil")
	}
	err := errors.Join(notNegative("MaxAge", o.MaxAge), notNegative("GracePeriod", o.GracePeriod), notNegative("Timeout", o.Timeout))
	if err != nil {
		return nil, err
	}
	o.GracePeriod = cmp.Or(o.GracePeriod, 5*time.Minute)
	o.Timeout = cmp.Or(o.Timeout, time.Minute)
	return &Instances{
		client: client, nodes: nodes, opts: o,
		reading: make(chan struct{}, 1), snapshot: map[volumes.NodeID]sighting{},
	}, nil
}

func notNegative(name string, d time.Duration) error {
	if d < 0 {
		return fmt.Errorf("kube: %s is negative (%v)", name, d)
	}
	return nil
}

// InstanceExists reports whether the node's VM exists, in any power state.
// (false, nil) gets the Node deleted, so it comes only from a successful lookup
// of that one VM, made for this call, for a Node past its grace period. Every
// doubt is an error, an empty or foreign providerID included.
func (i *Instances) InstanceExists(ctx context.Context, node *corev1.Node) (bool, error) {
	seen := i.find(ctx, node)
	return seen.err == nil && seen.state != volumes.NodeGone, seen.err
}

// InstanceShutdown reports whether the node's VM is powered off. One that is
// stopping or suspended is not. One that is gone is [volumes.ErrNodeNotFound].
func (i *Instances) InstanceShutdown(ctx context.Context, node *corev1.Node) (bool, error) {
	seen := i.findExisting(ctx, node)
	if seen.err == nil && seen.state == volumes.NodeUnknown {
		return false, errNoPowerState
	}
	return seen.state == volumes.NodeStopped, seen.err
}

// Instance returns the VM's zone, region and type, for InstanceMetadata. One that
// is gone is [volumes.ErrNodeNotFound].
func (i *Instances) Instance(ctx context.Context, node *corev1.Node) (volumes.Instance, error) {
	seen := i.findExisting(ctx, node)
	return seen.instance, seen.err
}

func (i *Instances) findExisting(ctx context.Context, node *corev1.Node) sighting {
	seen := i.find(ctx, node)
	if seen.state == volumes.NodeGone {
		return sighting{err: volumes.NewError(volumes.ErrNodeNotFound, node.Spec.ProviderID, nil)}
	}
	return seen
}

// find answers from the snapshot, except that NodeGone is looked up again.
func (i *Instances) find(ctx context.Context, node *corev1.Node) sighting {
	id, err := NodeID(node)
	if err != nil {
		return sighting{err: err}
	}
	seen, ok := i.recall(id)
	if !ok {
		seen = i.refresh(ctx, id, isReady(node))
	}
	if seen.state != volumes.NodeGone {
		return seen
	}
	if time.Since(node.CreationTimestamp.Time) < i.opts.GracePeriod {
		err := fmt.Errorf("the cloud does not show the instance, but Node %s is less than %v old", node.Name, i.opts.GracePeriod)
		return sighting{err: backoff.Mark(err, backoff.Transient)}
	}
	return i.read(ctx, []volumes.Query{{Node: id}})
}

func (i *Instances) recall(id volumes.NodeID) (sighting, bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	seen := i.snapshot[id]
	return seen, time.Now().Before(seen.expires)
}

// refresh reads a node along with those that will be asked about next. A node
// that is not ready brings in only its like: the lifecycle controller, which
// runs every few seconds, skips the ready ones.
func (i *Instances) refresh(ctx context.Context, id volumes.NodeID, ready bool) sighting {
	select {
	case i.reading <- struct{}{}:
		defer func() { <-i.reading }()
	case <-ctx.Done():
		return sighting{err: backoff.Mark(ctx.Err(), backoff.Transient)}
	}
	if seen, ok := i.recall(id); ok {
		return seen
	}
	nodes, err := i.nodes.List(labels.Everything())
	if err != nil {
		return sighting{err: backoff.Mark(fmt.Errorf("listing Nodes: %w", err), backoff.Transient)}
	}

	queries := []volumes.Query{{Node: id}}
	now := time.Now()
	i.mu.Lock()
	maps.DeleteFunc(i.snapshot, func(_ volumes.NodeID, seen sighting) bool { return !now.Before(seen.expires) })
	for _, node := range nodes {
		other := volumes.NodeID(node.Spec.ProviderID)
		if _, known := i.snapshot[other]; !known && other != "" && (ready || !isReady(node)) {
			queries = append(queries, volumes.Query{Node: other})
		}
	}
	i.mu.Unlock()
	return i.read(ctx, queries)
}

// read asks the cloud, keeps the answers, and returns the first query's.
func (i *Instances) read(ctx context.Context, queries []volumes.Query) sighting {
	bounded, cancel := context.WithTimeout(ctx, i.opts.Timeout)
	defer cancel()
	report, _ := i.client.Verify(bounded, queries) // Each node has its own error.
	bySize := min(max(time.Duration(len(report.Nodes))*time.Minute/500, 10*time.Second), 2*time.Minute)
	expires := time.Now().Add(cmp.Or(i.opts.MaxAge, bySize))

	i.mu.Lock()
	defer i.mu.Unlock()
	for id, node := range report.Nodes {
		// One caller's cancellation is not an answer for the others.
		if node.Err == nil || ctx.Err() == nil {
			i.snapshot[id] = sighting{node.State, node.Instance, node.Err, expires}
		}
	}
	first := report.Nodes[queries[0].Node]
	return sighting{first.State, first.Instance, first.Err, expires}
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

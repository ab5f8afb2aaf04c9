package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// clusterPoll spaces looks at the informers' objects, which cost no request.
	clusterPoll = 200 * time.Millisecond
	// syncPatience is how long a check waits for informers that have just started.
	syncPatience = 5 * time.Second
)

var errNotSynced = backoff.Mark(errors.New("kube: the informers have not synced; were they started?"), backoff.Transient)

// DrainOptions tune a [Drainer].
type DrainOptions struct {
	_ struct{}
	// Drivers are the CSI drivers whose volumes are this cloud's disks. The
	// default is the provider's [CSIDrivers], or all drivers if it has none. For
	// another driver's volume, only the VolumeAttachment is waited for.
	Drivers []string
	// Ignore names disks, in any spelling, that may stay on a node even if they
	// are deleted with it. Boot disks need not be named.
	Ignore []volumes.VolumeID
	// IgnoreIf is Ignore as a rule, as for the scratch disk that each VM is made
	// with. It is called often, concurrently, and also before the volume's Cloud
	// is known. It must not block or change the node.
	IgnoreIf func(node *corev1.Node, volume Volume) bool
	// MaxAge is how old a cloud read may be while the cluster alone shows that a
	// node is not drained. "Drained" always rests on a fresh read. The default is 10 s.
	MaxAge time.Duration
}

// Drainer tells when a node's volumes are off it: no pod there uses them, their
// VolumeAttachments are gone, and the cloud shows them detached. It never looks
// at node.status.volumesAttached, which drops a volume before its detach begins.
//
// It evicts nothing and detaches nothing. Cordon the node first, or a new pod can
// overturn the answer. It is safe for concurrent use.
type Drainer struct {
	client  *volumes.Client
	cluster *cluster
	drivers driverSet
	opts    DrainOptions
}

// NewDrainer returns a Drainer that follows Nodes, Pods, PersistentVolumes and
// VolumeAttachments for as long as their informers run. opts may be nil.
func NewDrainer(client *volumes.Client, informers Informers, opts *DrainOptions) (*Drainer, error) {
	var o DrainOptions
	if opts != nil {
		o = *opts
	}
	if client == nil {
		return nil, errNilClient
	}
	if informers == nil {
		return nil, errors.New("kube: the informers are nil")
	}
	if err := notNegative("MaxAge", o.MaxAge); err != nil {
		return nil, err
	}
	o.MaxAge, o.Ignore = cmp.Or(o.MaxAge, 10*time.Second), slices.Clone(o.Ignore)
	cluster, err := watchCluster(informers)
	if err != nil {
		return nil, err
	}
	return &Drainer{client: client, cluster: cluster, drivers: driversFor(client, o.Drivers), opts: o}, nil
}

// Check answers "is this VM safe to delete, and if not, why" without waiting for
// anything to change. It makes one or two cloud reads, shared with other callers.
// Every data disk on the VM counts, whether or not the cluster knows of it.
//
// After an error the status is not drained, and has what could be learned.
func (d *Drainer) Check(ctx context.Context, node *corev1.Node) (DrainStatus, error) {
	id, err := NodeID(node)
	if err == nil {
		err = d.awaitSyncBriefly(ctx)
	}
	if err != nil {
		return DrainStatus{}, err
	}
	l := d.ledgerOf(target{node: node, id: id})
	if l.clusterHolds(volumes.NodeResult{}) {
		// An old answer will do unless it decides some volume's fate.
		result := l.read(ctx, d.opts.MaxAge)
		status := l.judge(result)
		cloudAlone := func(v Volume) bool { return !v.clusterHolds() }
		if result.Err != nil || !status.Drained() && !slices.ContainsFunc(status.Remaining, cloudAlone) {
			return status, result.Err
		}
	}
	result := l.read(ctx, 0)
	return l.judge(result), result.Err
}

// clusterHolds reports whether a pod or an attachment is in the way.
func (l *ledger) clusterHolds(node volumes.NodeResult) bool {
	return slices.ContainsFunc(l.judge(node).Remaining, Volume.clusterHolds)
}

// read asks the cloud about the ledger's node. If that fails, only Err is set.
func (l *ledger) read(ctx context.Context, maxAge time.Duration) volumes.NodeResult {
	query := l.query()
	query.MaxAge = maxAge
	report, _ := l.client.Verify(ctx, []volumes.Query{query}) // The node has the error too.
	result := report.Nodes[l.id]
	if result.Err != nil {
		return volumes.NodeResult{Err: result.Err}
	}
	for _, id := range l.opts.Ignore {
		if err := result.Volumes[id].Err; errors.Is(err, volumes.ErrInvalidID) {
			return volumes.NodeResult{Err: fmt.Errorf("kube: ignore list: %q: %w", id, err)}
		}
	}
	return result
}

func (d *Drainer) awaitSyncBriefly(ctx context.Context) error {
	brief, cancel := context.WithTimeout(ctx, syncPatience)
	defer cancel()
	if poll(brief, d.cluster.synced) == nil {
		return nil
	}
	if ctx.Err() != nil {
		return fmt.Errorf("%w: %w", errNotSynced, ctx.Err())
	}
	return errNotSynced
}

// poll returns nil as soon as done is true, or ctx's error.
func poll(ctx context.Context, done func() bool) error {
	for !done() {
		if err := backoff.Sleep(ctx, clusterPoll); err != nil {
			return err
		}
	}
	return nil
}

package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// syncPollInterval is how often to check whether the informers have synced.
	syncPollInterval = 100 * time.Millisecond
	// syncTimeout is how long a check waits for informers that have just started.
	syncTimeout = 5 * time.Second
)

var errNotSynced = backoff.Mark(errors.New("kube: the informers have not synced; were they started?"), backoff.Transient)

// DrainOptions tune a [Drainer].
type DrainOptions struct {
	_ struct{}
	// NodeSelector picks the Nodes whose VMs the client's credentials are for. It is also the
	// scope of [Failover] and the gates. Nil picks all. See [Drainer.Covers].
	NodeSelector labels.Selector
	// Drivers are the CSI drivers whose volumes are this cloud's disks. The
	// default is the provider's [CSIDrivers], or all drivers if it has none. For
	// another driver's volume, only the VolumeAttachment is waited for.
	Drivers []string
	// Ignore names disks, in any spelling, that may stay on a node even if they
	// are deleted with it. Boot disks need not be named.
	Ignore []volumes.VolumeID
	// IgnoreIf reports whether to ignore a disk, such as the scratch disk that each VM
	// is created with. It is called often, concurrently, and also before the volume's
	// Cloud is known. It must not block or change the node. See [IgnoreRules].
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
// make the answer wrong. It is safe for concurrent use.
type Drainer struct {
	client  *volumes.Client
	cluster *cluster
	drivers driverSet
	opts    DrainOptions
	scope   scope
	// evidence and writes are shared with the Failover and the gates that use this Drainer.
	evidence *evidence
	writes   writeTurns
	// ignored has the entries of opts.Ignore, and verify reads a node along with those
	// of them that may be on it.
	ignored map[volumes.VolumeID]bool
	verify  func(context.Context, volumes.Query) volumes.NodeResult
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
	o.MaxAge = cmp.Or(o.MaxAge, 10*time.Second)
	cluster, err := watchCluster(informers)
	if err != nil {
		return nil, err
	}
	d := &Drainer{
		client: client, cluster: cluster, drivers: driversFor(client, o.Drivers), opts: o,
		ignored: make(map[volumes.VolumeID]bool, len(o.Ignore)), verify: private.VerifyWithIgnored(client, o.Ignore),
	}
	d.scope = scope{client, o.NodeSelector}
	d.evidence = newEvidence(d.scope, func() ([]*corev1.Node, error) { return cluster.nodes.all(), nil }, d.disksOf)
	for _, id := range o.Ignore {
		d.ignored[id] = true
	}
	return d, nil
}

// Covers reports whether a Node is in scope: it matches the NodeSelector, has not opted out
// with [OptOutKey], and is a VM of the client's cloud. It does no I/O.
func (d *Drainer) Covers(node *corev1.Node) bool { return d.scope.covers(node) }

// Check answers "is this VM safe to delete, and if not, why" without waiting for
// anything to change. It makes a few cloud reads at most, shared with other callers.
// Every data disk on the VM counts, whether or not the cluster knows of it.
//
// After an error the status is not drained, and has what could be learned. A VM that the
// cloud does not know is read again 2 s later, and is an error unless there is evidence
// that the credentials would show it. A Node that is left out is [ErrOutOfScope].
func (d *Drainer) Check(ctx context.Context, node *corev1.Node) (DrainStatus, error) {
	scopeErr := d.scope.check(node)
	if node == nil {
		return DrainStatus{}, scopeErr
	}
	if err := d.awaitSyncBriefly(ctx); err != nil {
		return DrainStatus{}, cmp.Or(scopeErr, err)
	}
	if scopeErr != nil {
		return d.volumesOf(d.targetOf(node)).status(volumes.NodeResult{Err: scopeErr}), scopeErr
	}
	return d.check(ctx, d.targetOf(node))
}

func (d *Drainer) check(ctx context.Context, t target) (DrainStatus, error) {
	nv := d.volumesOf(t)
	if !t.deletedAsItIs && nv.status(volumes.NodeResult{}).heldInCluster() {
		// A cached read is enough, as long as the cluster holds every remaining volume.
		result := nv.read(ctx, d.opts.MaxAge)
		status := nv.status(result)
		cloudAlone := func(v Volume) bool { return !v.heldInCluster() }
		clusterHoldsAll := !status.Drained() && !slices.ContainsFunc(status.Remaining, cloudAlone)
		if result.Err != nil || clusterHoldsAll {
			return status, result.Err
		}
	}
	result := nv.read(ctx, 0)
	return d.volumesOf(t).status(result), result.Err // A pod may have arrived during the read.
}

// read asks the cloud about the node. If that fails, or the answer is "gone" and that is
// in doubt, only Err is set.
func (nv *nodeVolumes) read(ctx context.Context, maxAge time.Duration) volumes.NodeResult {
	vm := nv.evidence.judge(ctx, nv.currentNode, defaultGoneLimits, maxAge, func(maxAge time.Duration) volumes.NodeResult {
		return nv.readWithIgnoreList(ctx, maxAge)
	})
	if vm.Err != nil {
		return volumes.NodeResult{Err: vm.Err}
	}
	if vm.State == volumes.NodeGone && nv.hasLocalVolume() && !nv.evidence.sightingOf(nv.currentNode()).isVouchedFor() {
		return volumes.NodeResult{Err: errNoDiskToLookUp}
	}
	nv.recheckDeleteWithNode(ctx, vm)
	return vm
}

// currentNode returns the VM's Node as it is now, since the caller's copy goes out of date
// during a wait, or a stand-in if the Node has been deleted or is another VM's.
func (nv *nodeVolumes) currentNode() *corev1.Node {
	switch node := nv.cluster.nodes.get(nv.node.Name); {
	case node != nil && vmOf(node) == nv.id:
		return node
	case node == nil && !nv.registered:
		return nv.node
	default:
		return standIn(nv.node.Name, nv.id)
	}
}

// recheckDeleteWithNode asks whether the VM's deletion would really destroy the disks that
// will be on it, once that is all that matters. A bulk read assumes that it would where
// checking costs a call for each disk.
func (nv *nodeVolumes) recheckDeleteWithNode(ctx context.Context, vm volumes.NodeResult) {
	mayKeepDisks := nv.deletedAsItIs || len(nv.daemonSetVolumes()) > 0
	if nv.only != nil || !mayKeepDisks {
		return
	}
	status := nv.status(vm)
	query := volumes.Query{Node: nv.id, CheckDeleteWithNode: true}
	for _, v := range status.doomed() {
		if v.Cloud.DeleteWithNode {
			query.Volumes = append(query.Volumes, v.ID)
		}
	}
	if decides := nv.deletedAsItIs || status.Drained(); !decides || len(query.Volumes) == 0 {
		return
	}
	report, _ := nv.client.Verify(ctx, []volumes.Query{query}) // A disk that is not read stays at risk.
	for _, id := range query.Volumes {
		if result := report.Volume(nv.id, id); result.State == vm.Volumes[id].State {
			vm.Volumes[id] = result
		}
	}
}

// readWithIgnoreList answers for the cluster's volumes, and for the entries of the
// ignore list that may be the same disks or others on the VM.
func (nv *nodeVolumes) readWithIgnoreList(ctx context.Context, maxAge time.Duration) volumes.NodeResult {
	query := nv.query()
	if len(nv.ignored) > 0 {
		query.AllVolumes = true // Entries are matched with the VM's disks.
	}
	query.MaxAge = maxAge
	vm := nv.verify(ctx, query)
	var entries []volumes.VolumeID
	for id := range vm.Volumes {
		if nv.ignored[id] {
			entries = append(entries, id)
		}
	}
	slices.Sort(entries)
	if vm.Err = cmp.Or(vm.Err, invalidEntry(entries, vm)); vm.Err != nil || nv.only != nil {
		return vm
	}
	query.Volumes = append(query.Volumes, entries...)
	report := volumes.Report{Nodes: map[volumes.NodeID]volumes.NodeResult{nv.id: vm}}
	respell(ctx, nv.client, report, []volumes.Query{query}, nv.volumesWithName)
	return report.Nodes[nv.id]
}

func (d *Drainer) awaitSyncBriefly(ctx context.Context) error {
	if d.cluster.synced() {
		return nil
	}
	brief, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	if awaitSync(brief, d.cluster.synced) == nil {
		return nil
	}
	if ctx.Err() != nil {
		return fmt.Errorf("%w: %w", errNotSynced, ctx.Err())
	}
	return errNotSynced
}

// awaitSync returns nil as soon as synced is true, or ctx's error.
func awaitSync(ctx context.Context, synced func() bool) error {
	for !synced() {
		if err := backoff.Sleep(ctx, syncPollInterval); err != nil {
			return err
		}
	}
	return nil
}

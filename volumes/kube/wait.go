package kube

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// A wait that is cut short matches one of these, for the phase that it was in,
// and also [context.DeadlineExceeded] or [context.Canceled]. Both are Conflict.
var (
	// ErrNotDetached means that volumes may still be on the node.
	ErrNotDetached = backoff.Mark(errors.New("volumes are not detached"), backoff.Conflict)
	// ErrNotReattached means that the volumes are off the node, and that not all of
	// them are on another.
	ErrNotReattached = backoff.Mark(errors.New("volumes are not attached elsewhere"), backoff.Conflict)
)

// minRound keeps a cloud whose answers alternate from being asked in a loop.
const minRound = time.Second

// WaitOptions tune [Drainer.Wait].
type WaitOptions struct {
	_ struct{}
	// PersistentVolumes, unless nil, narrows the wait to the volumes with these
	// names, such as those of one wave of evictions. The status then speaks of them
	// alone, and is never SafeToDelete.
	PersistentVolumes []string
	// DetachTimeout bounds the wait for the volumes to be off the node. Zero
	// leaves that to the context.
	DetachTimeout time.Duration
	// Settle requires the cloud to show them off for this long, as a guard against
	// reads that lag. It counts towards DetachTimeout.
	Settle time.Duration
	// ReattachTimeout, unless zero, adds a second wait of up to this long, until
	// [Drainer.CheckReattached] has nothing left. It covers PersistentVolumes, or
	// else those that were on the node when Wait was called.
	ReattachTimeout time.Duration
}

// Wait blocks until the node is drained, and returns the last status. Concurrent
// waits share one poll of the cloud, and failed reads are waited out unless they
// are permanent. opts may be nil.
//
// A wait that runs out of time, or is cancelled, names the volumes that are left;
// see [ErrNotDetached].
func (d *Drainer) Wait(ctx context.Context, node *corev1.Node, opts *WaitOptions) (DrainStatus, error) {
	var o WaitOptions
	if opts != nil {
		o = *opts
	}
	id, err := NodeID(node)
	err = errors.Join(err,
		notNegative("DetachTimeout", o.DetachTimeout), notNegative("Settle", o.Settle),
		notNegative("ReattachTimeout", o.ReattachTimeout))
	if err != nil {
		return DrainStatus{}, err
	}

	detachCtx := ctx
	if o.DetachTimeout > 0 {
		var cancel context.CancelFunc
		detachCtx, cancel = context.WithTimeout(ctx, o.DetachTimeout)
		defer cancel()
	}
	if err := poll(detachCtx, d.cluster.synced); err != nil {
		return DrainStatus{}, fmt.Errorf("%w: %w: %w", ErrNotDetached, errNotSynced, err)
	}
	w := detachWait{Drainer: d, target: target{node: node, id: id}, settle: o.Settle}
	if o.PersistentVolumes != nil {
		w.only = d.sourcesOf(o.PersistentVolumes)
	}
	status, err := w.run(detachCtx)
	if err != nil || o.ReattachTimeout == 0 {
		return status, err
	}

	moving := w.found
	for name, s := range w.only {
		if d.drivers.owns(s) {
			moving = append(moving, name)
		}
	}
	for _, v := range status.Ignored {
		moving = slices.DeleteFunc(moving, func(name string) bool { return name == v.PersistentVolume })
	}
	ctx, cancel := context.WithTimeout(ctx, o.ReattachTimeout)
	defer cancel()
	return status, d.waitReattached(ctx, node.Name, moving)
}

// sourcesOf leaves the source empty for a PersistentVolume that does not exist.
// Kubernetes deletes one only after its VolumeAttachments.
func (d *Drainer) sourcesOf(names []string) map[string]source {
	sources := make(map[string]source, len(names))
	for _, name := range names {
		if pv := d.cluster.volumes.get(name); pv != nil {
			sources[name] = sourceOf(&pv.Spec.PersistentVolumeSource)
		} else if name != "" {
			sources[name] = source{}
		}
	}
	return sources
}

// detachWait is the first phase of one Wait.
type detachWait struct {
	*Drainer
	target
	settle time.Duration

	seen    volumes.NodeResult // the cloud's last word
	readErr error              // why the last read failed, if it did
	found   []string           // the PersistentVolumes that the cluster had on the node
}

// run goes round: read both sides, wait for the cloud, wait for the cluster. It
// ends on a fresh read that follows a clear ledger.
func (w *detachWait) run(ctx context.Context) (DrainStatus, error) {
	settled := w.settle == 0
	for first := true; ; first = false {
		l, began := w.ledgerOf(w.target), time.Now()
		if result := l.read(ctx, 0); first || ctx.Err() == nil {
			w.seen, w.readErr = result, result.Err
		}
		status := l.judge(w.seen)
		if first {
			w.noteFound(status)
		}

		var err error
		switch {
		case ctx.Err() != nil:
		case status.Drained() && settled:
			return status, nil
		case status.Drained():
			err = w.awaitSettled(ctx, l, status)
			settled = err == nil
		case isFinal(w.seen.Err):
			err = w.seen.Err
		default:
			settled = w.settle == 0
			if err = w.awaitChange(ctx, l, status); err == nil && !first {
				err = backoff.Sleep(ctx, minRound-time.Since(began))
			}
		}
		if ctx.Err() != nil {
			return w.interrupted(ctx.Err())
		}
		if err != nil {
			return w.unfinished(), err
		}
	}
}

func (w *detachWait) noteFound(status DrainStatus) {
	for _, v := range status.Remaining {
		if v.PersistentVolume != "" && v.clusterHolds() {
			w.found = append(w.found, v.PersistentVolume)
		}
	}
}

func isFinal(err error) bool {
	return backoff.ClassOf(err) == backoff.Permanent || errors.Is(err, volumes.ErrClosed)
}

// awaitChange waits for what the status shows in the way to clear.
func (w *detachWait) awaitChange(ctx context.Context, l *ledger, status DrainStatus) error {
	query := volumes.Query{Node: w.id}
	for _, v := range status.Remaining {
		// One that the cloud can never tell matters only once the cluster lets go of it.
		if v.cloudHolds() && (!isFinal(v.Cloud.Err) || !v.clusterHolds()) {
			query.Volumes = append(query.Volumes, v.ID)
		}
	}
	if len(query.Volumes) > 0 || !status.Verified {
		if err := w.awaitCloud(ctx, l, query); err != nil {
			return err
		}
	}
	if !status.Verified {
		return nil
	}
	daemonSets := l.daemonSetVolumes()
	return poll(ctx, func() bool {
		now := w.ledgerOf(w.target)
		return !now.clusterHolds(w.seen) || !slices.Equal(now.daemonSetVolumes(), daemonSets)
	})
}

func (w *detachWait) awaitSettled(ctx context.Context, l *ledger, status DrainStatus) error {
	opts := &volumes.WaitOptions{Settle: w.settle}
	for _, v := range status.Ignored {
		if v.cloudHolds() && v.Cloud.Err == nil {
			opts.Ignore = append(opts.Ignore, v.ID)
		}
	}
	query := volumes.Query{Node: w.id, AllVolumes: w.only == nil}
	for _, e := range l.entries {
		if !slices.ContainsFunc(status.Ignored, func(v Volume) bool { return v.ID == e.ID }) {
			query.Volumes = append(query.Volumes, e.ID)
		}
	}
	return w.watchCloud(ctx, query, opts)
}

// awaitCloud is watchCloud, given up without an error if the DaemonSets' volumes
// change: one that it waits for may now be there to stay.
func (w *detachWait) awaitCloud(ctx context.Context, l *ledger, query volumes.Query) error {
	ctx, cancel := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	defer watcher.Wait()
	defer cancel()
	daemonSets := l.daemonSetVolumes()
	watcher.Go(func() {
		defer cancel()
		_ = poll(ctx, func() bool { return !slices.Equal(w.ledgerOf(w.target).daemonSetVolumes(), daemonSets) })
	})
	if err := w.watchCloud(ctx, query, nil); ctx.Err() == nil {
		return err
	}
	return nil
}

// watchCloud is the client's WaitDetached. It keeps what that last saw.
func (w *detachWait) watchCloud(ctx context.Context, query volumes.Query, opts *volumes.WaitOptions) error {
	report, err := w.client.WaitDetached(ctx, []volumes.Query{query}, opts)
	node := report.Nodes[w.id]
	if w.readErr = node.Err; node.Err == nil && w.seen.Err == nil {
		w.seen.State = node.State
		for id, result := range node.Volumes {
			if result.State != volumes.Unknown {
				result.Err = nil // It says only that the wait ended.
				w.seen.Volumes[id] = result
			}
		}
	}
	return err
}

func (l *ledger) daemonSetVolumes() []volumes.VolumeID {
	var ids []volumes.VolumeID
	for _, e := range l.entries {
		if e.daemonSet {
			ids = append(ids, e.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// unfinished is the status of a wait that failed. It is never drained, since the
// read that would confirm that was not made.
func (w *detachWait) unfinished() DrainStatus {
	status := w.ledgerOf(w.target).judge(w.seen)
	status.Verified = status.Verified && len(status.Remaining) > 0
	return status
}

func (w *detachWait) interrupted(ended error) (DrainStatus, error) {
	status := w.unfinished()
	left := status.String()
	if w.seen.Err == nil && !status.Verified {
		left = "none was left, but that was not confirmed"
	}
	// After a failed read, the client's error has both causes.
	if errors.Is(w.readErr, ended) {
		ended = w.readErr
	}
	return status, fmt.Errorf("%w: %s: %w", ErrNotDetached, left, ended)
}

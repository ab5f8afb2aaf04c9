package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// maxFinalizerHold is how long a deleted Node is kept. Kubernetes takes up to 20 s to
	// collect the pods, and then allows a detach 2 minutes before it tries again.
	maxFinalizerHold = 2 * time.Minute
	// renewalWindow is the gatherWindow of reads that are renewed in their writes' turns.
	// Those come one by one, so it is longer.
	renewalWindow = time.Second
)

var errPaused = errors.New("failover is paused")

// nodeFailover is Failover's work on one Node name, for as long as there is any.
type nodeFailover struct {
	*Failover
	name    string
	changed <-chan struct{}

	// pace is the interval at which the VM is polled, or zero before its first read.
	pace time.Duration
	// triedEarlyFinalizer keeps a withheld failover from adding the finalizer at every poll.
	triedEarlyFinalizer bool
}

// task is what a Node needs next.
type task int

const (
	noTask task = iota
	taintIfOff
	removeFinalizer
	removeFinalizerIfBack
	removeAnnotation
	untaintIfBack
	deleteAttachmentsIfFree
)

// occasion is what makes a task worth doing before its next poll, when it changes.
type occasion struct {
	task  task
	uid   types.UID
	ready corev1.ConditionStatus
}

func (w *nodeFailover) run(ctx context.Context) {
	var last occasion
	var due time.Time
	for ctx.Err() == nil {
		node := w.node()
		now := occasion{task: w.taskFor(ctx, node)}
		if now.task == noTask {
			return
		}
		if node != nil {
			now.uid, now.ready = node.UID, readyCondition(node).Status
		}
		if now != last {
			w.pace = 0
		} else if wait := time.Until(due); wait > 0 {
			if node != nil && node.DeletionTimestamp != nil {
				wait = min(wait, time.Second) // The finalizer's time runs out with no event.
			}
			awaitChange(ctx, w.changed, wait)
			continue
		}
		w.do(ctx, now.task, node)
		last, due = now, time.Now().Add(untilNext(cmp.Or(w.pace, w.paceFor(1))))
	}
}

func (w *nodeFailover) node() *corev1.Node { return w.drainer.cluster.nodes.get(w.name) }

// paceFor rounds up, so that Nodes whose reads were of about the same size come to share one.
func (w *nodeFailover) paceFor(sharedBy int) time.Duration {
	return cmp.Or(w.opts.Interval, (readInterval(sharedBy) + minPollInterval - 1).Truncate(minPollInterval), minPollInterval)
}

// taskFor looks only at the cluster. Where there is no task, it sets the Node's state.
func (w *nodeFailover) taskFor(ctx context.Context, node *corev1.Node) task {
	if node == nil {
		if _, orphans := w.orphans(); len(orphans) > 0 {
			return deleteAttachmentsIfFree
		}
		w.events.clearState(w.name)
		return noTask
	}
	have, covered := marksOf(node), w.drainer.Covers(node)
	if w.opts.DryRun {
		have.finalizer = false // It would not be removed.
	}
	switch {
	case have.finalizer && w.hasFinalizerServed(node):
		return removeFinalizer
	case covered && needsTaint(node):
		return taintIfOff
	case have.finalizer && node.DeletionTimestamp != nil:
		return removeFinalizerIfBack
	case have.stamp != "" && !have.tainted && !w.opts.DryRun:
		return removeAnnotation // Someone else has removed or replaced the taint.
	case have.tainted && isReady(node):
		// A Node that has left the scope is not abandoned. Another client's VM reads as gone.
		left := w.volumesOf(node).untaintBlocker(volumes.NodeResult{})
		if left == "" {
			return untaintIfBack
		}
		w.stillOutOfService(ctx, node, left)
	case have.tainted && covered:
		since, _ := time.Parse(time.RFC3339, have.stamp) // It is a taint's own time.
		w.events.setState(w.name, Event{Node: w.name, Reason: ReasonOutOfService, Message: "The Node is tainted out-of-service", Since: since})
	case covered && w.drainer.evidence.sightingOf(node).hidden:
		w.report(ctx, node, ReasonVMHidden, "The Node is alive and cannot fail over, since the cloud does not show its VM; "+checkAccountHint)
	default:
		w.events.clearState(w.name)
	}
	return noTask
}

func (w *nodeFailover) do(ctx context.Context, t task, node *corev1.Node) {
	switch t {
	case taintIfOff:
		w.taintIfOff(ctx, node)
	case removeFinalizer:
		w.removeFinalizer(ctx, node)
	case removeFinalizerIfBack:
		// A VM that is made again under its name must not register on a Node that is about to go.
		vm := w.read(ctx, node, volumes.Query{Node: vmOf(node)})
		if vm.Err == nil && !isStoppedOrGone(vm.State) {
			w.removeFinalizer(ctx, node)
		}
	case removeAnnotation:
		w.edit(ctx, cleanUp, node, func(_ *corev1.Node, m *marks) {
			if !m.tainted {
				m.stamp = ""
			}
		})
	case untaintIfBack:
		w.untaintIfBack(ctx, node)
	case deleteAttachmentsIfFree:
		w.deleteAttachmentsIfFree(ctx)
	}
}

// needsTaint reports whether the Node should be tainted if its VM is stopped or
// gone. A Node that has the taint already, whoever set it, needs no read.
func needsTaint(node *corev1.Node) bool {
	return !isReady(node) && !slices.ContainsFunc(node.Spec.Taints, isOutOfService)
}

func (w *nodeFailover) volumesOf(node *corev1.Node) *nodeVolumes {
	return w.drainer.volumesOf(w.drainer.targetOf(node))
}

func (w *nodeFailover) hasFinalizerServed(node *corev1.Node) bool {
	heldLongEnough := node.DeletionTimestamp != nil && time.Since(node.DeletionTimestamp.Time) >= maxFinalizerHold
	if heldLongEnough || isReady(node) || hasOptedOut(node) {
		return true
	}
	if !w.drainer.Covers(node) { // Another client's finalizer may be for another cloud's volumes.
		return len(w.drainer.cluster.attachments.by(byNode, node.Name)) == 0
	}
	return !w.volumesOf(node).hasDiskToMove()
}

// wantsFinalizer reports whether to keep a Node that is to be tainted. None can be added to one that is deleted.
func (w *nodeFailover) wantsFinalizer(node *corev1.Node) bool {
	return node.DeletionTimestamp == nil && !w.hasFinalizerServed(node)
}

func (w *nodeFailover) removeFinalizer(ctx context.Context, node *corev1.Node) {
	u := cleanUp
	if node.DeletionTimestamp != nil {
		u = ordinary
	}
	w.edit(ctx, u, node, func(_ *corev1.Node, m *marks) { m.finalizer = false })
}

func (w *nodeFailover) isPaused() bool { return w.opts.Paused != nil && w.opts.Paused() }

// read polls the VM along with its cohort, and sets the pace of the next poll.
func (w *nodeFailover) read(ctx context.Context, node *corev1.Node, query volumes.Query) reading {
	vm := w.readIn(ctx, cohort{pace: w.pace, window: gatherWindow}, node, query)
	w.pace = w.paceFor(vm.sharedBy)
	return vm
}

func (w *nodeFailover) readIn(ctx context.Context, c cohort, node *corev1.Node, query volumes.Query) reading {
	c.shard = w.drainer.scope.refOf(node).Shard
	vm := w.reads.read(ctx, c, query)
	w.drainer.evidence.record(node, vm.NodeResult, vm.sent, 0)
	return vm
}

// report sets the Node's state, and records it.
func (w *nodeFailover) report(ctx context.Context, node *corev1.Node, reason Reason, message string) {
	w.events.record(ctx, w.name, node, w.events.setState(w.name, Event{Node: w.name, Reason: reason, Message: message}))
}

// announce records something that was done, after which the Node has no state of its own.
func (w *nodeFailover) announce(ctx context.Context, node *corev1.Node, reason Reason, message string) {
	w.events.clearState(w.name)
	w.events.record(ctx, w.name, node, Event{Node: w.name, Reason: reason, Message: message})
}

// confirm reads a VM a second time, and reports whether failover may act on what both reads
// show. If not, it has set the Node's state.
func (w *nodeFailover) confirm(ctx context.Context, node *corev1.Node, query volumes.Query, first reading) (second reading, ok bool) {
	withhold := func(why error) (reading, bool) {
		w.report(ctx, node, ReasonFailoverWithheld, "The Node does not fail over: "+why.Error())
		return second, false
	}
	gone := first.State == volumes.NodeGone
	if err := w.drainer.evidence.sightingOf(node).doubt(node, w.limits); gone && err != nil {
		return withhold(err)
	}
	if w.isPaused() {
		return withhold(errPaused)
	}
	if backoff.Sleep(ctx, confirmDelay) != nil {
		return second, false
	}
	if second = w.read(ctx, node, query); !w.isReadable(ctx, node, second) {
		return second, false
	}
	if second.State != first.State {
		w.events.clearState(w.name)
		return second, false
	}
	if gone {
		if err := w.doubtGone(ctx, node); err != nil {
			return withhold(err)
		}
	}
	if err := w.doubtHolders(ctx, node); err != nil {
		return withhold(err)
	}
	return second, true
}

func (w *nodeFailover) isReadable(ctx context.Context, node *corev1.Node, vm reading) bool {
	if vm.Err != nil {
		w.report(ctx, node, ReasonVMUnreadable, "The Node is not ready, and its VM could not be read: "+vm.Err.Error())
	}
	return vm.Err == nil
}

// writeWhile sends an urgent write for as long as reads of the VM satisfy holds.
func (w *nodeFailover) writeWhile(
	ctx context.Context, node *corev1.Node, query volumes.Query, vm reading, holds func(reading) bool, send func(context.Context) error,
) error {
	return w.drainer.writes.writeWhileTrue(ctx, urgent, vm.sent, func() (time.Time, bool) {
		vm := w.readIn(ctx, cohort{window: renewalWindow}, node, query)
		return vm.sent, vm.Err == nil && holds(vm)
	}, send)
}

func (w *nodeFailover) taintIfOff(ctx context.Context, node *corev1.Node) {
	query := volumes.Query{Node: vmOf(node)}
	vm := w.read(ctx, node, query)
	off := w.isReadable(ctx, node, vm) && isStoppedOrGone(vm.State)
	if off {
		w.keepEarly(ctx, node, vm)
		vm, off = w.confirm(ctx, node, query, vm)
	} else if vm.Err == nil {
		w.events.clearState(w.name)
	}
	switch {
	case !off:
		if now := w.node(); now != nil && marksOf(now).finalizer && vm.Err == nil {
			w.removeFinalizer(ctx, now)
		}
	case w.opts.DryRun:
		w.report(ctx, node, ReasonWouldTaint, fmt.Sprintf("Dry run: the VM is %v, so the Node would be tainted out-of-service", vm.State))
	default:
		w.taint(ctx, node, vm)
	}
}

// keepEarly adds the finalizer on the first read that shows the VM gone, since a
// cloud-controller-manager deletes the Node within 5 s, and the taint needs a second read.
func (w *nodeFailover) keepEarly(ctx context.Context, node *corev1.Node, vm reading) {
	s := w.drainer.evidence.sightingOf(node)
	likelyDeleted := vm.State == volumes.NodeGone && s.wasShown() && s.doubt(node, w.limits) == nil
	if !likelyDeleted || w.triedEarlyFinalizer || w.isPaused() || !w.wantsFinalizer(node) {
		return
	}
	w.triedEarlyFinalizer = true
	w.edit(ctx, urgent, node, func(now *corev1.Node, m *marks) {
		// After a long wait for its turn, this would only delay the taints.
		if time.Since(vm.sent) < confirmDelay && w.wantsFinalizer(now) {
			m.finalizer = true
		}
	})
}

func (w *nodeFailover) taint(ctx context.Context, before *corev1.Node, vm reading) {
	var wrote *marks
	stillOff := func(again reading) bool { return again.State == vm.State }
	err := w.writeWhile(ctx, before, volumes.Query{Node: vmOf(before)}, vm, stillOff, func(ctx context.Context) (err error) {
		wrote, err = w.patch(ctx, before, func(now *corev1.Node, m *marks) {
			heardFromKubelet := !readyCondition(now).LastHeartbeatTime.Time.Equal(readyCondition(before).LastHeartbeatTime.Time)
			if needsTaint(now) && !heardFromKubelet && w.drainer.Covers(now) && !w.isPaused() {
				*m = marks{stamp: taintStamp(time.Now()), tainted: true, finalizer: m.finalizer || w.wantsFinalizer(now)}
			}
		})
		return err
	})
	if w.finishPatch(ctx, before, wrote, err) {
		w.report(ctx, before, ReasonOutOfService, fmt.Sprintf("The VM is %v, so the Node is tainted out-of-service and its volumes can move", vm.State))
	} else {
		w.pace = 0 // It is tried again soon, whatever the size of its cohort.
	}
}

func (w *nodeFailover) untaintIfBack(ctx context.Context, node *corev1.Node) {
	nv := w.volumesOf(node)
	vm := w.read(ctx, node, nv.query())
	left := nv.untaintBlocker(vm.NodeResult)
	if vm.Err != nil {
		left = "a failed read: " + vm.Err.Error()
	} else if vm.State != volumes.NodeRunning {
		left = fmt.Sprintf("its VM, which is %v", vm.State)
	}
	untaint := func(now *corev1.Node, m *marks) {
		if isReady(now) && m.stamp == marksOf(node).stamp {
			*m = marks{}
		}
	}
	switch {
	case left != "":
		w.stillOutOfService(ctx, node, left)
	case w.opts.DryRun:
		w.announce(ctx, node, ReasonWouldUntaint, "Dry run: the Node is back, so its out-of-service taint would be removed")
	case w.edit(ctx, cleanUp, node, untaint):
		w.announce(ctx, node, ReasonBackInService, "The Node is back and its old pods and volumes have left, so the taint is removed")
	}
}

func (w *nodeFailover) stillOutOfService(ctx context.Context, node *corev1.Node, left string) {
	if w.drainer.Covers(node) {
		w.report(ctx, node, ReasonStillOutOfService, "The Node is back, and keeps the taint because of "+left)
	} else {
		w.events.clearState(w.name)
	}
}

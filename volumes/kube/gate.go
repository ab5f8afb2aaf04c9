package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"

	"github.com/attachkit/attachkit/volumes"
)

const (
	// The cloud sends no events, so a gate that waits only for the cloud polls it: quickly for
	// the 2 minutes in which a detach usually ends, and then slowly.
	fastRecheck, slowRecheck = 2 * time.Second, 15 * time.Second
	fastRechecks             = 60
	// checkTimeout is the client's own limit on one request.
	checkTimeout = time.Minute
	// maxDetachWait is how long a detach or an attach that is under way holds a VM whose disks survive it.
	// It is what the attach-detach controller allows one attempt.
	maxDetachWait = 2 * time.Minute
	// abandonedAfter leaves another client's gate the time to let go of a VM by itself.
	abandonedAfter = 2 * maxDetachWait

	// gateOwner is the value of a gate's annotation.
	gateOwner = "attachkit"
)

// ScaleDownGateOptions tune a [ScaleDownGate].
type ScaleDownGateOptions struct {
	_ struct{}
	// Timeout lets a VM be deleted this long after its removal began, whatever is
	// still attached. Zero means no timeout, though the cluster autoscaler has a
	// timeout of its own.
	Timeout time.Duration
	// OnEvent is called, concurrently, with each Event that is recorded. It must not block.
	OnEvent func(Event)
}

// ScaleDownGate keeps an autoscaler from deleting a VM until it is
// [DrainStatus.SafeToDelete] or gone. It adds the annotation that the autoscaler
// waits for to every Node or Machine of its drainer's scope in advance. Once one is
// being removed and a fresh read shows its disks detached, the gate removes the
// annotation. The autoscaler evicts the pods and the CSI driver detaches.
//
// Make one with [NewAutoscalerGate] or [NewMachineGate]. It records Events on the
// Nodes, so it needs to create and patch those in the default namespace.
type ScaleDownGate struct {
	drainer *Drainer
	api     kubernetes.Interface
	hook    hook
	writes  *writeTurns // of the API server that the hook writes to
	opts    ScaleDownGateOptions
	events  events
}

// hook is one autoscaler's way of delaying a deletion. It names objects by key.
type hook interface {
	// watch calls enqueue for each object, and again whenever its gate may have to
	// change, until ctx ends. Every other method may be called after the first enqueue.
	watch(ctx context.Context, enqueue func(key string))
	// lookup reports false if there is no such object, or it is not this gate's concern.
	lookup(key string) (gated, bool)
	// annotate adds or removes the annotation.
	annotate(ctx context.Context, key string, held bool) error
}

// gated is a snapshot of a Node or a Machine.
type gated struct {
	// node stands for the VM. It has no name if the VM has no Node.
	node *corev1.Node
	// held reports that the object has the annotation.
	held  bool
	phase gatePhase
	// since is when the removal began, if that is known.
	since time.Time
	// why explains phaseExempt.
	why string
	// detachDeadline, unless zero, is when the object's owner wants the wait for volumes to end.
	detachDeadline time.Time
	// outOfScope marks one that is being removed, and may be another client's.
	outOfScope bool
}

type gatePhase int

const (
	// phaseStaying is an object that is not being removed. It gets the annotation.
	phaseStaying gatePhase = iota
	// phasePending is one that is being drained, and could not get the annotation back for a
	// pod that comes late. It keeps it, and what the drain waits for is reported.
	phasePending
	// phaseLeaving is one that is being removed. It keeps the annotation until the VM
	// is safe to delete.
	phaseLeaving
	// phaseLastStep is one whose autoscaler has stopped evicting, and waits for the gate alone
	// and for ever. It keeps the annotation only for a disk that would be destroyed.
	phaseLastStep
	// phaseExempt is one that loses the annotation, whatever is attached.
	phaseExempt
)

func newGate(drainer *Drainer, cluster kubernetes.Interface, opts *ScaleDownGateOptions) (*ScaleDownGate, error) {
	g := &ScaleDownGate{drainer: drainer, api: cluster}
	if opts != nil {
		g.opts = *opts
	}
	if err := errors.Join(checkController(drainer, cluster), notNegative("Timeout", g.opts.Timeout)); err != nil {
		return nil, err
	}
	g.events.onEvent = g.opts.OnEvent
	return g, nil
}

// Current returns an Event for each deletion that the gate is holding, and each annotation
// that it cannot write. It suits gauges, and is empty while Run is not running.
func (g *ScaleDownGate) Current() []Event { return g.events.current() }

// Run works until ctx ends, and then returns nil. Failures are recorded as Events
// and tried again. The annotations stay when it returns, so that a restart or a
// new leader leaves no gap. Run it in one process at a time, such as the leader.
func (g *ScaleDownGate) Run(ctx context.Context) error {
	if awaitSync(ctx, g.drainer.cluster.synced) != nil {
		return nil
	}
	defer g.events.start(g.api, "attachkit-gate", g.drainer.client.Logger())()
	objects := newWorkers(func(ctx context.Context, key string, changed <-chan struct{}) {
		(&objectGate{ScaleDownGate: g, key: key}).run(ctx, changed)
	})
	defer objects.all.Wait()
	g.hook.watch(ctx, func(key string) { objects.add(ctx, key) })
	return nil
}

// objectGate is a gate's work on one Node or Machine, for as long as there is any.
type objectGate struct {
	*ScaleDownGate
	key    string
	object gated

	polls int
	// lastStepSince is when this process found the object in phaseLastStep.
	lastStepSince time.Time
}

// untilChanged is the wait of an object that needs nothing until the cluster changes.
const untilChanged time.Duration = 0

func (w *objectGate) run(ctx context.Context, changed <-chan struct{}) {
	defer w.events.clearState(w.key)
	for ctx.Err() == nil {
		var ok bool
		if w.object, ok = w.hook.lookup(w.key); !ok {
			return
		}
		wait := w.sync(ctx)
		if wait == untilChanged {
			return
		}
		if left, limited := w.timeLeft(); limited && left > 0 {
			wait = min(wait, left)
		}
		awaitChange(ctx, changed, wait)
	}
}

// timeLeft returns what is left of the options' Timeout.
func (w *objectGate) timeLeft() (left time.Duration, limited bool) {
	return w.opts.Timeout - time.Since(w.object.since), w.opts.Timeout > 0 && !w.object.since.IsZero()
}

// nextPoll returns the wait for something that only polling can show.
func (w *objectGate) nextPoll() time.Duration {
	if w.polls++; w.polls > fastRechecks {
		return untilNext(slowRecheck)
	}
	return untilNext(fastRecheck)
}

// sync makes the annotation right, and returns how long that will do.
func (w *objectGate) sync(ctx context.Context) time.Duration {
	if w.object.phase == phaseLastStep && w.lastStepSince.IsZero() {
		w.lastStepSince = time.Now()
	}
	if w.object.outOfScope && !w.reachesVM(ctx) {
		// It may be another client's, and then goes soon. If it is nobody's, only a person can tell.
		if w.object.phase == phaseLastStep && time.Since(w.lastStepSince) >= abandonedAfter {
			w.report(ctx, ReasonVMUnreadable, "The VM's deletion is still held, and the VM is outside this gate's scope and reach; "+
				"if no other gate covers it, check its disks and remove the hook")
		}
		return untilNext(slowRecheck)
	}
	if left, limited := w.timeLeft(); limited && left <= 0 && w.object.phase != phaseExempt {
		w.object.phase, w.object.why = phaseExempt, fmt.Sprintf("the gate's timeout of %v has passed", w.opts.Timeout)
	}
	switch w.object.phase {
	case phaseStaying:
		if !w.object.held && !w.setHeld(ctx, ordinary, true) {
			return w.nextPoll()
		}
		return untilChanged
	case phaseExempt:
		if !w.object.held {
			return untilChanged
		}
		if !w.setHeld(ctx, ordinary, false) {
			return w.nextPoll()
		}
		w.announce(ctx, ReasonDeletionNotGated, "The VM may be deleted without a check of its disks: "+w.object.why)
		return untilChanged
	default:
		return w.holdOrRelease(ctx)
	}
}

// reachesVM is for an object that has left the scope, because the selector was changed, or the
// Node's labels. If these credentials show the VM they can judge it, and no other gate may be left to.
func (w *objectGate) reachesVM(ctx context.Context) bool {
	id := vmOf(w.object.node)
	vm := readInBulk(ctx, w.drainer.client, []volumes.Query{{Node: id}}).Nodes[id]
	if vm.State == volumes.NodeGone {
		return w.drainer.evidence.sightingOf(w.object.node).wasShown()
	}
	return vm.Err == nil
}

// holdOrRelease goes on checking after a release, until the object has gone or is no longer
// the gate's: a pod may arrive late, or a VM that was gone may be registered again.
func (w *objectGate) holdOrRelease(ctx context.Context) time.Duration {
	v := w.check(ctx)
	switch {
	case ctx.Err() != nil:
	case v.reason == ReasonDeletionAllowed && w.object.phase == phasePending:
		w.events.clearState(w.key)
		v.waitsForCluster = true
	case v.reason == ReasonDeletionAllowed && w.object.held:
		err := w.writes.writeWhileTrue(ctx, ordinary, time.Now(), func() (time.Time, bool) {
			v = w.check(ctx)
			return time.Now(), v.reason == ReasonDeletionAllowed
		}, func(ctx context.Context) error { return w.hook.annotate(ctx, w.key, false) })
		if w.succeeded(ctx, err) {
			w.announce(ctx, v.reason, v.message)
		}
	case v.reason == ReasonDeletionAllowed:
		w.events.clearState(w.key)
	case v.vanishing && !w.object.held:
		// A VM that is being deleted reads as gone while its Node is still ready.
	default:
		if w.object.held || w.setHeld(ctx, urgent, true) {
			w.report(ctx, v.reason, v.message)
		}
	}
	if v.waitsForCluster {
		w.polls = 0
		return untilNext(slowRecheck)
	}
	return w.nextPoll()
}

// verdict says whether a VM may be deleted, and why.
type verdict struct {
	reason  Reason
	message string
	// waitsForCluster reports that an event will come before the verdict can change.
	waitsForCluster bool
	// vanishing reports a VM that is gone in doubt, and has no pod's volume left to wait for.
	vanishing bool
}

func (w *objectGate) check(ctx context.Context) verdict {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	lastStep := w.object.phase == phaseLastStep
	t := w.drainer.targetOf(w.object.node)
	t.deletedAsItIs = lastStep
	status, err := w.drainer.check(ctx, t)
	switch {
	case err != nil:
		return verdict{
			reason: ReasonVMUnreadable, message: "The VM's disks could not be checked before its deletion: " + err.Error(),
			vanishing: errors.Is(err, errGoneInDoubt) && !status.heldInCluster(),
		}
	case status.SafeToDelete() || status.NodeState == volumes.NodeGone:
		return verdict{reason: ReasonDeletionAllowed, message: "The VM may be deleted: " + status.String()}
	case !lastStep && status.Drained():
		return verdict{reason: ReasonDeletionBlocked, message: "The VM's deletion is blocked: " + status.String()}
	case !lastStep:
		return verdict{reason: ReasonDeletionHeld, message: "The VM's deletion waits: " + status.String(), waitsForCluster: status.heldInCluster()}
	}

	// Nothing more will be evicted. A frozen VM's pods cannot end until it is deleted, so
	// waiting for them would block its repair.
	doomed := status.doomed()
	switch {
	case status.isSettling() && time.Now().Before(w.detachDeadline()):
		return verdict{reason: ReasonDeletionHeld, message: "The VM's deletion waits for a detach or an attach: " + status.String()}
	case len(doomed) > 0:
		return verdict{reason: ReasonDeletionBlocked, message: "The VM's deletion is blocked: it would destroy " + describe(doomed)}
	default:
		return verdict{reason: ReasonDeletionAllowed, message: "The VM may be deleted, since its disks outlive it: " + status.String()}
	}
}

func (w *objectGate) detachDeadline() time.Time {
	deadline := w.lastStepSince.Add(maxDetachWait)
	if owners := w.object.detachDeadline; !owners.IsZero() && owners.Before(deadline) {
		return owners
	}
	return deadline
}

// setHeld reports whether it changed the object.
func (w *objectGate) setHeld(ctx context.Context, u urgency, held bool) bool {
	return w.succeeded(ctx, w.writes.write(ctx, u, func(ctx context.Context) error { return w.hook.annotate(ctx, w.key, held) }))
}

func (w *objectGate) succeeded(ctx context.Context, err error) bool {
	if isFailure(err) {
		w.report(ctx, ReasonGateFailed, fmt.Sprintf("The annotation of %s could not be changed: %s", w.key, brief(err.Error())))
	}
	return err == nil
}

func (w *objectGate) event(reason Reason, message string) Event {
	return Event{Node: cmp.Or(w.object.node.Name, w.key), Reason: reason, Message: message, Since: w.object.since}
}

// report sets the object's state, and records it.
func (w *objectGate) report(ctx context.Context, reason Reason, message string) {
	w.events.record(ctx, w.key, w.object.node, w.events.setState(w.key, w.event(reason, message)))
}

// announce records a release.
func (w *objectGate) announce(ctx context.Context, reason Reason, message string) {
	w.events.clearState(w.key)
	w.events.record(ctx, w.key, w.object.node, w.event(reason, message))
}

// annotationPatch returns the JSON merge patch that adds or removes a gate's annotation.
func annotationPatch(annotation, owner string, held bool) []byte {
	var value *string
	if held {
		value = &owner
	}
	patch := map[string]metadataPatch{"metadata": {Annotations: map[string]*string{annotation: value}}}
	body, _ := json.Marshal(patch) // It has nothing that cannot be marshalled.
	return body
}

// removeFromAll calls remove for each object, and goes on past a failure.
func removeFromAll(keys []string, what string, remove func(key string) error) error {
	var first error
	failed := 0
	for _, key := range keys {
		if err := remove(key); err != nil && !apierrors.IsNotFound(err) {
			if failed++; first == nil {
				first = fmt.Errorf("%s: %w", key, err)
			}
		}
	}
	if first != nil {
		return fmt.Errorf("kube: %d of %d objects still have %s, such as %w", failed, len(keys), what, first)
	}
	return nil
}

func releaseAll(ctx context.Context, h hook, keys []string) error {
	return removeFromAll(keys, "the gate's annotation", func(key string) error { return h.annotate(ctx, key, false) })
}

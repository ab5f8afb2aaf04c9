package kube

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/attachkit/attachkit/volumes"
)

// hasDiskToMove reports whether a taint would free one of the cloud's disks: one with a
// VolumeAttachment, unless a pod that tolerates the taint uses it.
func (nv *nodeVolumes) hasDiskToMove() bool {
	for _, e := range nv.entries {
		if e.inCloud && e.attachment != nil && !e.toleratesTaint {
			return true
		}
	}
	return false
}

// doubtGone adds to the rule in gone.go, since failover takes a VM's volumes away.
func (w *nodeFailover) doubtGone(ctx context.Context, node *corev1.Node) error {
	evidence := w.drainer.evidence
	if err := evidence.doubt(ctx, node, w.limits); err != nil {
		return err
	}
	// Even a VM that was shown may only have moved out of sight, with its disks. If they died
	// with it instead, there is nothing to move.
	if err := evidence.findDisk(ctx, node); err != nil {
		return err
	}
	if !evidence.sightingOf(node).isVouchedFor() && w.drainer.usesOtherStorage(node) {
		return errNoDiskToLookUp
	}
	return nil
}

// doubtHolders requires any other VM that the Node's VolumeAttachments name to be off too. A
// providerID cannot be changed, so it goes out of date when a new VM takes the Node over.
func (w *nodeFailover) doubtHolders(ctx context.Context, node *corev1.Node) error {
	scope := w.drainer.scope
	checked := map[volumes.NodeKey]bool{scope.refOf(node).Key: true}
	for _, e := range w.volumesOf(node).entries {
		if !e.inCloud || e.attachment == nil {
			continue
		}
		holder := w.holderOf(e.attachment, node)
		key := scope.refOf(holder).Key
		if checked[key] {
			continue
		}
		checked[key] = true
		switch vm := w.readIn(ctx, cohort{window: gatherWindow}, holder, volumes.Query{Node: vmOf(holder)}); {
		case vm.Err != nil:
			return fmt.Errorf("%s was attached to %s, which could not be read: %w", e.name(), vmOf(holder), vm.Err)
		case !isStoppedOrGone(vm.State):
			return fmt.Errorf("%s was attached to %s, which is %v; the Node's providerID may be out of date", e.name(), vmOf(holder), vm.State)
		}
	}
	return nil
}

// untaintBlocker describes the pod or volumes that must leave before the taint is
// removed, or returns "". Pods that tolerate the taint stay, and so do their
// volumes and the VM's own disks.
func (nv *nodeVolumes) untaintBlocker(vm volumes.NodeResult) string {
	for _, pod := range nv.cluster.pods.by(byNode, nv.node.Name) {
		if !isFinished(pod) && !staysWhenOutOfService(pod) {
			return "pod " + pod.Namespace + "/" + pod.Name
		}
	}
	left := slices.DeleteFunc(nv.status(vm).Remaining, func(v Volume) bool {
		vmsOwnDisk := v.PersistentVolume == "" && v.VolumeAttachment == ""
		return len(v.Pods) > 0 || vmsOwnDisk
	})
	if len(left) > 0 {
		return describe(left)
	}
	return ""
}

func staysWhenOutOfService(pod *corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Spec.Tolerations, toleratesOutOfService)
}

// toleratesOutOfService reports whether t lets a pod stay for good. Toleration's
// own method has different signatures in the versions of Kubernetes that we
// support.
func toleratesOutOfService(t corev1.Toleration) bool {
	effect := t.Effect == "" || t.Effect == corev1.TaintEffectNoExecute
	key := t.Key == "" || t.Key == corev1.TaintNodeOutOfService
	value := t.Operator == corev1.TolerationOpExists || t.Value == outOfServiceValue
	return t.TolerationSeconds == nil && effect && key && value
}

// A deleted Node cannot be tainted, and the attach-detach controller keeps its volumes for 6
// minutes after their pods have been collected. If a VolumeAttachment is deleted, the CSI
// driver unpublishes it as usual, and the controller notices at its next sync, within a minute.

// orphans returns the VolumeAttachments of a deleted Node that could be deleted, all of one
// VM, and a stand-in for that VM. One whose pod is still there is left out, since the
// controller would make it again and then wait for its attach.
func (w *nodeFailover) orphans() (vm *corev1.Node, orphans []*entry) {
	scope, departed := w.drainer.scope, w.drainer.cluster.departedNode(w.name)
	if w.node() != nil {
		return nil, nil
	}
	if departed != nil && !scope.covers(departed) {
		return nil, nil
	}
	var unused []*entry
	for _, e := range w.volumesOf(standIn(w.name, "")).entries {
		inUse := len(e.Pods) > 0 || e.daemonSet
		if e.inCloud && e.attachment != nil && e.attachment.DeletionTimestamp == nil && !inUse {
			unused = append(unused, e)
		}
	}
	slices.SortFunc(unused, func(a, b *entry) int { return strings.Compare(a.VolumeAttachment, b.VolumeAttachment) })
	for _, e := range unused {
		holder := w.holderOf(e.attachment, departed)
		if vm == nil {
			vm = holder
		}
		if holder != nil && vmOf(holder) == vmOf(vm) {
			orphans = append(orphans, e)
		}
	}
	return vm, orphans
}

// holderOf returns a stand-in for an attachment's VM, or else node, which may be nil. The ID that
// was saved on the attachment comes first, since the name may have passed to another VM since.
func (w *nodeFailover) holderOf(attachment *storagev1.VolumeAttachment, node *corev1.Node) *corev1.Node {
	saved, _ := AttachmentNodeID(attachment)
	if holder := standIn(w.name, saved); w.drainer.scope.checkProviderID(holder) == nil {
		return holder
	}
	return node
}

func (w *nodeFailover) deleteAttachmentsIfFree(ctx context.Context) {
	node, orphans := w.orphans()
	if len(orphans) == 0 {
		return
	}
	query := volumes.Query{Node: vmOf(node)}
	for _, e := range orphans {
		query.Volumes = append(query.Volumes, e.ID)
	}
	vm := w.read(ctx, node, query)
	if !w.isReadable(ctx, node, vm) {
		return
	}
	// EC2 can show a disk on an instance for a while after its termination.
	isFree := func(vm reading, disk volumes.VolumeID) bool {
		return vm.State == volumes.NodeGone && vm.Volumes[disk].State == volumes.Detached
	}
	if orphans = slices.DeleteFunc(orphans, func(e *entry) bool { return !isFree(vm, e.ID) }); len(orphans) == 0 {
		w.events.clearState(w.name)
		return
	}
	allFree := func(vm reading) bool {
		return !slices.ContainsFunc(orphans, func(e *entry) bool { return !isFree(vm, e.ID) })
	}
	vm, ok := w.confirm(ctx, node, query, vm)
	switch {
	case !ok || !allFree(vm):
	case w.opts.DryRun:
		w.report(ctx, node, ReasonWouldTaint, "Dry run: the Node is deleted and its VM is gone, so its VolumeAttachments would be deleted")
	default:
		err := w.writeWhile(ctx, node, query, vm, allFree, func(ctx context.Context) error { return w.deleteAttachments(ctx, node, orphans) })
		if isFailure(err) {
			w.report(ctx, node, ReasonFailoverFailed, "A VolumeAttachment of the deleted Node could not be deleted: "+brief(err.Error()))
		}
	}
}

// deleteAttachments deletes those of the checked attachments that are still orphans.
func (w *nodeFailover) deleteAttachments(ctx context.Context, node *corev1.Node, checked []*entry) error {
	for _, e := range checked {
		_, orphans := w.orphans()
		if w.isPaused() || !slices.ContainsFunc(orphans, func(now *entry) bool { return now.VolumeAttachment == e.VolumeAttachment }) {
			continue
		}
		// The name is made from the volume and the Node's name, so a new VM's attachment has the
		// same, and may even be the same object.
		opts := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &e.attachment.UID, ResourceVersion: &e.attachment.ResourceVersion}}
		if err := w.api.StorageV1().VolumeAttachments().Delete(ctx, e.VolumeAttachment, opts); err != nil {
			return err
		}
		w.announce(ctx, node, ReasonAttachmentDeleted,
			fmt.Sprintf("The Node is deleted, its VM is gone and %s is free, so VolumeAttachment %s is deleted", e.name(), e.VolumeAttachment))
	}
	return nil
}
